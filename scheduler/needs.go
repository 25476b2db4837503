package scheduler

import (
	"errors"
	"fmt"
	"maps"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
)

// Needs is what one pod wants of berth, worked out once for all nodes.
type Needs struct {
	// Existing are its bound berth volumes. They take no space, and tie it to their node.
	Existing []*corev1.PersistentVolume
	// Unbound is what it has yet to get.
	Unbound *Claims
}

// Claims are a pod's unbound PersistentVolumeClaims of berth's classes, and the
// whole disks that it asks for by limit. They never change.
type Claims struct {
	parts [2]part
}

// The parts of Claims, one for each VolumeScheduler.
const (
	resizable = iota
	whole
)

// part is what a pod wants of the pools of one kind.
type part struct {
	pod types.UID
	// claims may be read only under the book's lock.
	claims []*claim
	// placed are those claims that already have space on a node.
	placed []placedClaim
	// request is the rest.
	request placement.Request
	query   placement.Query
	// deviceClaims are its ResourceClaims that are not allocated yet.
	deviceClaims []types.NamespacedName
	// freed counts, by pool, the disks by limit that a preemption would give back.
	freed map[string]int
}

type placedClaim struct{ claim, node string }

// Needs returns what a pod wants. It fails if a claim is missing, or could not
// be provisioned on any node.
func (b *Book) Needs(pod *corev1.Pod) (Needs, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.needs(pod)
}

func (b *Book) needs(pod *corev1.Pod) (Needs, error) {
	needs := Needs{Unbound: &Claims{}}
	parts := &needs.Unbound.parts
	request, err := podspec.StorageRequest(pod, func(name string) (podspec.Claim, error) {
		c := b.claims[types.NamespacedName{Namespace: pod.Namespace, Name: name}]
		switch {
		case c == nil:
			return podspec.Claim{}, fmt.Errorf("there is no claim %q yet", name)
		case c.bound():
			if pv := b.persisted[c.object.Spec.VolumeName]; pv != nil {
				needs.Existing = append(needs.Existing, pv)
			}
		case c.problem != "":
			return podspec.Claim{}, errors.New(c.problem)
		case b.whole[c.demand.Pool]:
			parts[whole].claims = append(parts[whole].claims, c)
		case c.demand.Name != "":
			parts[resizable].claims = append(parts[resizable].claims, c)
		}
		return podspec.Claim{Object: c.object, Demand: c.demand, Settled: c.bound()}, nil
	})
	if err != nil {
		return Needs{}, err
	}
	parts[resizable].request.Apart = request.Apart
	parts[whole].request.Disks, parts[whole].deviceClaims = request.Disks, b.devices.unallocated(pod)
	for i := range parts {
		parts[i].pod = pod.UID
		parts[i] = parts[i].current()
	}
	return needs, nil
}

// current returns the part as the book has its claims now.
func (p part) current() part {
	p.placed, p.request.Claims = nil, nil
	for _, c := range p.claims {
		if c.node != "" {
			p.placed = append(p.placed, placedClaim{c.object.Name, c.node})
		} else if !c.bound() {
			p.request.Claims = append(p.request.Claims, c.demand)
		}
	}
	p.query = p.request.Query()
	return p
}

func (p *part) empty() bool { return len(p.claims)+len(p.request.Disks)+len(p.deviceClaims) == 0 }

func (p *part) wantsCapacity() bool { return len(p.request.Claims) > 0 || len(p.request.Disks) > 0 }

func (c *Claims) empty() bool { return c.parts[resizable].empty() && c.parts[whole].empty() }

// freeing returns the claims as they stand once another pod has left the node,
// for a sign of 1, or come back to it, for -1.
func (c *Claims) freeing(other *corev1.Pod, sign int) *Claims {
	if len(c.parts[whole].request.Disks) == 0 {
		return c
	}
	changed, freed := *c, map[string]int{}
	maps.Copy(freed, c.parts[whole].freed)
	for pool, n := range placement.DisksByLimit(other) {
		freed[pool] += sign * n
	}
	changed.parts[whole].freed = freed
	return &changed
}

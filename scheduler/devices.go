package scheduler

import (
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
)

var errDevicesUnsettled = errors.New("waits until the disks that ResourceClaims were promised on the node have been taken")

// deviceBook is what a Book knows of ResourceClaims. Kubernetes' own plugin
// allocates them: the book only keeps the other doors out of its way.
type deviceBook struct {
	// claims has every ResourceClaim, with nil for one that is not allocated.
	claims map[types.NamespacedName]*allocation
	// allocated has, by node, the allocations of berth's devices.
	allocated map[string]map[types.NamespacedName]*allocation
	// claimants are the pods that were reserved while a claim of theirs was not allocated.
	claimants map[types.UID]claimant
}

// allocation is berth's part of one. Its node is empty if it has none.
type allocation struct {
	node    string
	devices []string
}

type claimant struct {
	node   string
	claims []types.NamespacedName
}

func newDeviceBook() deviceBook {
	return deviceBook{map[types.NamespacedName]*allocation{}, map[string]map[types.NamespacedName]*allocation{}, map[types.UID]claimant{}}
}

func allocationOf(claim *resourceapi.ResourceClaim) *allocation {
	if claim.Status.Allocation == nil {
		return nil
	}
	a := new(allocation)
	for _, result := range claim.Status.Allocation.Devices.Results {
		if result.Driver == v1alpha1.DRADriverName {
			a.node, a.devices = result.Pool, append(a.devices, result.Device)
		}
	}
	return a
}

func (b *Book) recordResourceClaim(claim *resourceapi.ResourceClaim, exists bool) {
	d, key := &b.devices, types.NamespacedName{Namespace: claim.Namespace, Name: claim.Name}
	old, now := d.claims[key], allocationOf(claim)
	keep(d.claims, key, now, exists)
	var touched []string
	if old != nil && old.node != "" {
		delete(d.allocated[old.node], key)
		keep(d.allocated, old.node, d.allocated[old.node], len(d.allocated[old.node]) > 0)
		touched = append(touched, old.node)
	}
	if exists && now != nil && now.node != "" {
		if d.allocated[now.node] == nil {
			d.allocated[now.node] = map[types.NamespacedName]*allocation{}
		}
		d.allocated[now.node][key], touched = now, append(touched, now.node)
	}
	for pod, c := range d.claimants {
		if !slices.ContainsFunc(c.claims, d.pending) {
			delete(d.claimants, pod)
			touched = append(touched, c.node)
		}
	}
	for _, node := range touched {
		b.refresh(node)
	}
}

func (d *deviceBook) pending(key types.NamespacedName) bool {
	a, exists := d.claims[key]
	return exists && a == nil
}

// unallocated returns the pod's ResourceClaims that may yet be given a disk.
func (d *deviceBook) unallocated(pod *corev1.Pod) (keys []types.NamespacedName) {
	for name := range resourceclaim.PodClaims(pod) {
		if key := (types.NamespacedName{Namespace: pod.Namespace, Name: name}); d.claims[key] == nil {
			keys = append(keys, key)
		}
	}
	return keys
}

// addClaimant notes that a pod's claims are about to be allocated on a node.
func (b *Book) addClaimant(pod types.UID, node string, claims []types.NamespacedName) {
	if len(claims) > 0 && b.view(node).sharesDisks && slices.ContainsFunc(claims, func(key types.NamespacedName) bool { return b.devices.claims[key] == nil }) {
		b.devices.claimants[pod] = claimant{node, claims}
		b.refresh(node)
	}
}

func (b *Book) removeClaimant(pod types.UID) {
	if c, expected := b.devices.claimants[pod]; expected {
		delete(b.devices.claimants, pod)
		b.refresh(c.node)
	}
}

// mark says in a node's new view whether DRA shares disks with another door there,
// and whether it has been promised some that the agent still reports as free.
func (d *deviceBook) mark(v *view, node string, storage *v1alpha1.NodeStorage) {
	free := map[string]bool{}
	for _, pool := range storage.Status.Pools {
		if pool.Kind != string(placement.Whole) || len(pool.Via) < 2 || !slices.Contains(pool.Via, v1alpha1.DoorDRA) {
			continue
		}
		if v.sharesDisks = true; len(d.allocated[node]) > 0 {
			for _, disk := range pool.Disks {
				free[model.DiskID(disk.ID).Short()] = true
			}
		}
	}
	if !v.sharesDisks {
		return
	}
	for _, disk := range storage.Status.Disks {
		if disk.Door != "" && disk.Door != v1alpha1.DoorDRA {
			v.withdrawn = append(v.withdrawn, model.DiskID(disk.ID).Short())
		}
		// A disk that is being wiped is offered by limit too, until its agent is told of the allocation.
		if disk.Door == "" && disk.State == string(model.DiskWiping) {
			name := model.DiskID(disk.ID).Short()
			if free[name] = !slices.Contains(storage.Spec.Allocated, name); !free[name] {
				v.addReturning(disk.Pool, -1)
			}
		}
	}
	for _, c := range d.claimants {
		v.devicesUnsettled = v.devicesUnsettled || c.node == node
	}
	for _, a := range d.allocated[node] {
		v.devicesUnsettled = v.devicesUnsettled || slices.ContainsFunc(a.devices, func(name string) bool { return free[name] })
	}
}

// checkAllocation refuses one that was made from a ResourceSlice which lags the
// node's report, and still lists a disk that another door has taken.
func (b *Book) checkAllocation(allocation *resourceapi.AllocationResult) error {
	if allocation == nil {
		return nil
	}
	for _, result := range allocation.Devices.Results {
		if result.Driver == v1alpha1.DRADriverName && slices.Contains(b.view(result.Pool).withdrawn, result.Device) {
			return fmt.Errorf("disk %s of node %q has just been taken, and its ResourceSlice has yet to say so", result.Device, result.Pool)
		}
	}
	return nil
}

// awaitOtherDoors keeps a pod's ResourceClaims from a node while another door has unsettled disks there.
func (p *part) awaitOtherDoors(v *view) error {
	switch {
	case len(p.deviceClaims) == 0 || !v.sharesDisks:
	case v.claimsUnsettled:
		return errClaimsUnsettled
	case v.limitsUnsettled:
		return errLimitsUnsettled
	}
	return nil
}

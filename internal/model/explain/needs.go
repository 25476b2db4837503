package explain

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
)

// namedThings is how many claims or disks one note names.
const namedThings = 3

// errNoSuchObject is a fault that may be no concern of berth's.
var errNoSuchObject = errors.New("does not exist")

// needs is what a pod asks of berth.
type needs struct {
	request placement.Request
	// volumes are those that exist, and tie the pod to their node.
	volumes []*v1alpha1.Volume
}

func needsOf(pod *corev1.Pod, cluster Cluster) (n needs, err error) {
	n.request, err = podspec.StorageRequest(pod, func(name string) (podspec.Claim, error) {
		claim := cluster.Claim(pod.Namespace + "/" + name)
		if claim == nil {
			return podspec.Claim{}, fmt.Errorf("claim %q %w", name, errNoSuchObject)
		}
		if v := cluster.Volume(cmp.Or(claim.Spec.VolumeName, nodecapacity.VolumeName(claim))); v != nil && (claim.Spec.VolumeName != "" || nodecapacity.Holds(v)) {
			n.volumes = append(n.volumes, v)
			return podspec.SettledClaim(claim, v.Spec.Pool), nil
		}
		return cluster.unbound(claim)
	})
	return n, err
}

// unbound returns what a claim that has no Volume asks of berth.
func (c Cluster) unbound(claim *corev1.PersistentVolumeClaim) (podspec.Claim, error) {
	name := ptr.Deref(claim.Spec.StorageClassName, "")
	if claim.Spec.VolumeName != "" || name == "" {
		return podspec.Claim{}, nil
	}
	class := c.Class(name)
	if class == nil {
		return podspec.Claim{}, fmt.Errorf("claim %q: StorageClass %q %w", claim.Name, name, errNoSuchObject)
	} else if class.Provisioner != v1alpha1.CSIDriverName {
		return podspec.Claim{}, nil
	}
	var sources []*v1alpha1.Volume
	if nodecapacity.IsCopy(claim) {
		sources = c.Volumes()
	}
	demand, err := nodecapacity.Sources(slices.Values(sources)).Demand(claim, class)
	return podspec.Claim{Object: claim, Demand: demand}, err
}

func (n needs) empty() bool { return len(n.volumes)+len(n.pools()) == 0 }

func (n needs) pools() []string {
	pools := slices.Collect(maps.Keys(n.request.Disks))
	for _, d := range n.request.Claims {
		pools = append(pools, d.Pool)
	}
	slices.Sort(pools)
	return slices.Compact(pools)
}

func (n needs) String() string {
	var parts []string
	for _, pool := range n.pools() {
		var total int64
		var claims []string
		for _, d := range n.request.Claims {
			if d.Pool == pool {
				total, claims = min(total+d.Size(), 1<<62), append(claims, d.ClaimName+" "+units.Bytes(d.Size()))
			}
		}
		if total > 0 {
			parts = append(parts, fmt.Sprintf("%s of pool %q (%s)", units.Bytes(total), pool, strings.Join(claims, ", ")))
		}
		if disks := n.request.Disks[pool]; disks > 0 {
			parts = append(parts, fmt.Sprintf("%s of pool %q", units.Count(disks, "disk"), pool))
		}
	}
	for _, v := range n.volumes {
		parts = append(parts, fmt.Sprintf("the volume of claim %s on %s", v.Spec.ClaimName, v.Spec.Node))
	}
	return strings.Join(parts, " and ")
}

// notes says where a pool's space has gone, and what would make more.
func notes(misfit *placement.Misfit, storage *v1alpha1.NodeStorage, volumes []*v1alpha1.Volume) []string {
	var reserved, idle, refused []string
	for _, v := range volumes {
		if v.Spec.Pool == misfit.Pool && nodecapacity.Holds(v) && !v.Spec.Published {
			reserved = append(reserved, fmt.Sprintf("%s is reserved for %s", units.Bytes(model.DemandOf(v).Size()), cmp.Or(v.Spec.ClaimName, v.Name)))
		}
	}
	for _, d := range storage.Status.Disks {
		if d.State == string(model.DiskUnselected) {
			idle = append(idle, Disk{d.Path, d.SizeBytes}.note())
		}
	}
	if c := meta.FindStatusCondition(storage.Status.Conditions, v1alpha1.ConditionPoolsAccepted); misfit.Unknown && c != nil && c.Status == metav1.ConditionFalse {
		refused = append(refused, c.Message)
	}
	return slices.Concat(refused, few(reserved), few(idle))
}

func few(notes []string) []string {
	slices.Sort(notes)
	if more := len(notes) - namedThings; more > 0 {
		return append(notes[:namedThings], fmt.Sprintf("and %d more", more))
	}
	return notes
}

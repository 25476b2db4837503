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

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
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

func needsOf(pod *corev1.Pod, cluster Cluster) (n needs, _ error) {
	n.request.Disks = placement.DisksByLimit(pod)
	for _, name := range nodecapacity.ClaimNames(pod) {
		claim := cluster.Claim(pod.Namespace + "/" + name)
		if claim == nil {
			return n, fmt.Errorf("claim %q %w", name, errNoSuchObject)
		}
		if v := cluster.Volume(cmp.Or(claim.Spec.VolumeName, nodecapacity.VolumeName(claim))); v != nil && (claim.Spec.VolumeName != "" || nodecapacity.Holds(v)) {
			n.volumes = append(n.volumes, v)
			n.request.Apart = append(n.request.Apart, placement.ApartIn(pod, claim, v.Spec.Pool)...)
			continue
		}
		if claim.Spec.VolumeName != "" || claim.Spec.StorageClassName == nil || *claim.Spec.StorageClassName == "" {
			continue
		}
		class := cluster.Class(*claim.Spec.StorageClassName)
		if class == nil {
			return n, fmt.Errorf("claim %q: StorageClass %q %w", name, *claim.Spec.StorageClassName, errNoSuchObject)
		}
		if class.Provisioner == v1alpha1.CSIDriverName {
			var sources []*v1alpha1.Volume
			if nodecapacity.IsCopy(claim) {
				sources = cluster.Volumes()
			}
			demand, err := nodecapacity.Sources(slices.Values(sources)).Demand(claim, class)
			if err != nil {
				return n, err
			}
			n.request.Claims = append(n.request.Claims, demand)
			n.request.Apart = append(n.request.Apart, placement.ApartIn(pod, claim, demand.Pool)...)
		}
	}
	return n, nil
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
			parts = append(parts, fmt.Sprintf("%s of pool %q", count(disks, "disk"), pool))
		}
	}
	for _, v := range n.volumes {
		parts = append(parts, fmt.Sprintf("the volume of claim %s on %s", v.Spec.ClaimName, v.Spec.Node))
	}
	return strings.Join(parts, " and ")
}

// notes says where a pool's space has gone, and what would make more.
func notes(misfit *placement.Misfit, storage *v1alpha1.NodeStorage, volumes []*v1alpha1.Volume) []string {
	var reserved, blank, refused []string
	for _, v := range volumes {
		if v.Spec.Pool == misfit.Pool && nodecapacity.Holds(v) && !v.Spec.Published {
			reserved = append(reserved, fmt.Sprintf("%s is reserved for %s", units.Bytes(nodecapacity.Demand(v).Size()), cmp.Or(v.Spec.ClaimName, v.Name)))
		}
	}
	for _, d := range storage.Status.Disks {
		if d.State == "Free" && d.Pool == "" {
			blank = append(blank, Disk{d.Path, d.SizeBytes}.note())
		}
	}
	if c := meta.FindStatusCondition(storage.Status.Conditions, v1alpha1.ConditionPoolsAccepted); misfit.Unknown && c != nil && c.Status == metav1.ConditionFalse {
		refused = append(refused, c.Message)
	}
	return slices.Concat(refused, few(reserved), few(blank))
}

func few(notes []string) []string {
	slices.Sort(notes)
	if more := len(notes) - namedThings; more > 0 {
		return append(notes[:namedThings], fmt.Sprintf("and %d more", more))
	}
	return notes
}

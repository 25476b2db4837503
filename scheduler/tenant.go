package scheduler

import (
	"cmp"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
)

// tenant is a pod that asks for whole disks by limit, and has a node.
type tenant struct {
	node string
	// holder is its UID as the kubelet has it, which differs for a static pod.
	holder types.UID
	disks  map[string]int
	// assigned means that the API has its node, so Unreserve no longer applies.
	assigned bool
}

func (b *Book) recordPod(pod *corev1.Pod, exists bool) {
	switch {
	case !exists || podspec.Ended(pod):
		b.waiting.leave(pod.UID)
		b.removeTenant(pod.UID)
		b.removeClaimant(pod.UID)
	case pod.Spec.NodeName != "":
		b.waiting.leave(pod.UID)
		if t := b.tenants[pod.UID]; t == nil || !t.assigned {
			holder := cmp.Or(types.UID(pod.Annotations[corev1.MirrorPodAnnotationKey]), pod.UID)
			b.addTenant(pod.UID, &tenant{node: pod.Spec.NodeName, holder: holder, disks: placement.DisksByLimit(pod), assigned: true})
		}
	}
}

func (b *Book) addTenant(pod types.UID, t *tenant) {
	if len(t.disks) == 0 {
		return
	}
	if old := b.tenants[pod]; old != nil && old.node != t.node {
		b.removeTenant(pod)
	}
	b.tenants[pod], b.node(t.node).tenants[pod] = t, t
	b.refresh(t.node)
}

func (b *Book) removeTenant(pod types.UID) {
	if t := b.tenants[pod]; t != nil {
		delete(b.tenants, pod)
		delete(b.node(t.node).tenants, pod)
		b.refresh(t.node)
	}
}

// chargeTenants takes from a whole pool the disks that its tenants have yet to
// get from the kubelet, and finds how many more the kubelet could give.
func (v *view) chargeTenants(pool *placement.Pool, disks []v1alpha1.DiskStatus, tenants map[types.UID]*tenant) {
	held, offered := map[types.UID]int{}, 0
	for _, d := range disks {
		switch {
		case d.Pool != pool.Name:
		case d.Door == v1alpha1.DoorDevicePlugin:
			held[d.HolderUID]++
			offered++
		case d.Door == "" && d.State == string(model.DiskWiping):
			offered++
		}
	}
	// The kubelet does not say whom it allocates for, so such a disk has no holder at first.
	wanted, owed := 0, -held[""]
	for _, t := range tenants {
		wanted += t.disks[pool.Name]
		owed += max(0, t.disks[pool.Name]-held[t.holder])
	}
	taken := min(max(0, owed), len(pool.Disks))
	if owed > 0 {
		v.limitsUnsettled = true
		// The kubelet chooses, so assume the largest.
		smallestFirst := slices.SortedFunc(slices.Values(pool.Disks), func(a, b placement.Disk) int { return cmp.Compare(a.Bytes, b.Bytes) })
		pool.Disks = smallestFirst[:len(smallestFirst)-taken]
	}
	v.addReturning(pool.Name, offered+taken-wanted)
}

func (v *view) addReturning(pool string, disks int) {
	if disks == 0 {
		return
	}
	if v.returning == nil {
		v.returning = map[string]int{}
	}
	v.returning[pool] += disks
}

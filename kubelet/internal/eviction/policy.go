package eviction

import (
	"cmp"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/lifecycle"
)

// Stage is how far a pod has come.
type Stage int

// The stages of a Pod.
const (
	Active Stage = iota
	// Leaving has been evicted or has ended, and is still stopping.
	Leaving
	// Finished has ended by itself, and has only its containers' layers and logs.
	Finished
	// Evicted is Finished for one that was evicted.
	Evicted
	// Discarded has nothing left on the node.
	Discarded
)

// Pod is a pod of the node.
type Pod struct {
	*corev1.Pod
	Stage  Stage
	Static bool
	// Ran says that it ran under an earlier kubelet, so what it holds may be old.
	Ran bool
}

func (p Pod) priority() int32 { return ptr.Deref(p.Spec.Priority, 0) }

// exempt pods are never evicted or refused.
func (p Pod) exempt() bool { return p.Static || podspec.Critical(p.Pod) }

func (p Pod) request(r resource) int64 {
	requests := resourcehelper.PodRequests(p.Pod, resourcehelper.PodResourcesOptions{})
	switch r {
	case memory:
		return requests.Memory().Value()
	case space:
		return requests.StorageEphemeral().Value()
	}
	return 0
}

// toleratesMemoryPressure is whether the pod is above BestEffort, or tolerates the taint.
func (p Pod) toleratesMemoryPressure() bool {
	return lifecycle.QOSClass(p.Pod) != corev1.PodQOSBestEffort || slices.ContainsFunc(p.Spec.Tolerations, func(t corev1.Toleration) bool {
		return (t.Key == "" || t.Key == corev1.TaintNodeMemoryPressure) && (t.Effect == "" || t.Effect == corev1.TaintEffectNoSchedule) &&
			(t.Operator == corev1.TolerationOpExists || t.Value == "")
	})
}

// holder is a pod with what it has of one resource.
type holder struct {
	Pod
	amount int64
}

// minReclaim returns the least that a pod must have for its eviction to matter.
func (s signal) minReclaim() int64 {
	most := 100 * units.Mi
	if s.resource == inodes {
		most = 10_000
	}
	return max(1, min(s.minimum/10, most))
}

// victim chooses whose share to take: a pod that has finished, and otherwise as
// upstream kubelet does. Those over their requests go first, then the lower
// priority, then the one further over.
func victim(s signal, holders []holder) (holder, bool) {
	holders = slices.DeleteFunc(slices.Clone(holders), func(h holder) bool {
		return h.amount < s.minReclaim() || h.Stage != Finished && (h.Stage != Active || h.exempt())
	})
	if len(holders) == 0 {
		return holder{}, false
	}
	return slices.MinFunc(holders, func(a, b holder) int {
		overA, overB := a.amount-a.request(s.resource), b.amount-b.request(s.resource)
		return cmp.Or(
			trueFirst(a.Stage == Finished, b.Stage == Finished), trueFirst(overA > 0, overB > 0),
			cmp.Compare(a.priority(), b.priority()), cmp.Compare(overB, overA))
	}), true
}

func trueFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

func (h holder) message(s signal) string {
	if s.resource == inodes {
		return fmt.Sprintf("%s; the pod was using %d", s, h.amount)
	}
	return fmt.Sprintf("%s; the pod was using %s, and requests %s", s, units.Bytes(h.amount), units.Bytes(h.request(s.resource)))
}

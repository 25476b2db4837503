// Package allocatable says how much CPU, memory and huge pages a machine has for pods,
// and whether a pod fits beside others. It does no I/O, and knows nothing of devices or disks.
package allocatable

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	resourcehelper "k8s.io/component-helpers/resource"

	"berth.io/berth/internal/base/units"
)

// PageSize returns the bytes in one page of a resource such as hugepages-2Mi, or 0 for any other.
func PageSize(name corev1.ResourceName) int64 {
	text, huge := strings.CutPrefix(string(name), corev1.ResourceHugePagesPrefix)
	size, err := resource.ParseQuantity(text)
	if !huge || err != nil || size.Sign() <= 0 || size.MilliValue()%1000 != 0 {
		return 0
	}
	return size.Value()
}

// Allocatable returns what pods may ask for: all but what is reserved, and with
// huge pages no longer counted as memory.
func Allocatable(machine corev1.ResourceList, reservedCPU, reservedMemory resource.Quantity) (corev1.ResourceList, error) {
	left := maps.Clone(machine)
	take := func(name corev1.ResourceName, amount resource.Quantity) {
		rest := left[name].DeepCopy()
		rest.Sub(amount)
		left[name] = rest
	}
	for name, amount := range machine {
		if PageSize(name) > 0 {
			take(corev1.ResourceMemory, amount)
		}
	}
	for name, amount := range (corev1.ResourceList{corev1.ResourceCPU: reservedCPU, corev1.ResourceMemory: reservedMemory}) {
		if all := left[name]; amount.Sign() < 0 || amount.Cmp(all) >= 0 {
			return nil, fmt.Errorf("the reserved %s must be from 0 to less than the machine's %s, not %s", name, show(name, all), &amount)
		}
		take(name, amount)
	}
	return left, nil
}

// Requests returns what a pod counts for, as Kubernetes' scheduler reckons it: with
// its init containers, sidecars, overhead and own resources, and as one of the node's pods.
func Requests(pod *corev1.Pod) corev1.ResourceList {
	requests := resourcehelper.PodRequests(pod, resourcehelper.PodResourcesOptions{})
	requests[corev1.ResourcePods] = *resource.NewQuantity(1, resource.DecimalSI)
	return requests
}

// Capacity is a node's allocatable resources, and what its pods have asked of them.
type Capacity struct {
	allocatable, used corev1.ResourceList
}

// NewCapacity returns that of a node with no pods.
func NewCapacity(allocatable corev1.ResourceList) Capacity {
	return Capacity{allocatable, corev1.ResourceList{}}
}

// Take counts requests, whether or not they fit.
func (r Capacity) Take(requests corev1.ResourceList) {
	for name, amount := range requests {
		sum := r.used[name].DeepCopy()
		sum.Add(amount)
		r.used[name] = sum
	}
}

// Lacks returns what keeps requests from fitting, or nil. A size of huge pages that the
// node does not list is short. Any other resource that it does not list is not its to judge.
func (r Capacity) Lacks(requests corev1.ResourceList) Shortage {
	names := []corev1.ResourceName{corev1.ResourcePods, corev1.ResourceCPU, corev1.ResourceMemory}
	for _, name := range slices.Sorted(maps.Keys(requests)) {
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
	}
	var shortage Shortage
	for _, name := range names {
		all, listed := r.allocatable[name]
		wanted, sum := requests[name], r.used[name].DeepCopy()
		sum.Add(wanted)
		if (listed || PageSize(name) > 0) && wanted.Sign() > 0 && sum.Cmp(all) > 0 {
			shortage = append(shortage, lack{name, wanted, r.used[name], all})
		}
	}
	return shortage
}

// Shortage is the resources of which a node has too little for a pod.
type Shortage []lack

type lack struct {
	name              corev1.ResourceName
	wanted, used, all resource.Quantity
}

// Reason is upstream kubelet's, such as OutOfcpu.
func (s Shortage) Reason() string { return "OutOf" + string(s[0].name) }

func (s Shortage) Error() string {
	var parts []string
	for _, l := range s {
		wanted, used, all := show(l.name, l.wanted), show(l.name, l.used), show(l.name, l.all)
		switch {
		case l.name == corev1.ResourcePods:
			parts = append(parts, fmt.Sprintf("the node runs at most %s pods, and has %s", all, used))
		case l.wanted.Cmp(l.all) > 0:
			parts = append(parts, fmt.Sprintf("the pod requests %s of %s, and the node has only %s for pods", wanted, l.name, all))
		default:
			parts = append(parts, fmt.Sprintf("the pod requests %s of %s, and other pods have %s of the node's %s", wanted, l.name, used, all))
		}
	}
	return strings.Join(parts, "; ")
}

func show(name corev1.ResourceName, amount resource.Quantity) string {
	if bytes, exact := amount.AsInt64(); exact && bytes > 0 && name != corev1.ResourceCPU && name != corev1.ResourcePods {
		return units.Bytes(bytes)
	}
	return amount.String()
}

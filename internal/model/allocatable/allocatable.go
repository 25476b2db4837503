// Package allocatable says how much CPU, memory and huge pages a machine has for pods,
// and whether a pod fits beside others. It does no I/O, and knows nothing of devices or disks.
package allocatable

import (
	"fmt"
	"maps"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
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

package numa

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourcehelper "k8s.io/component-helpers/resource"

	"berth.io/berth/internal/model/allocatable"
	"berth.io/berth/internal/model/podspec"
)

// Need is what one Guaranteed pod is to have to itself.
type Need struct {
	// CPUs is the most that its containers have at one time.
	CPUs   int
	Memory Memory
	// Containers are those with CPUs of their own, in the order in which they start.
	Containers []Container
	// Pooled says that the CPUs are the pod's, and that its other containers share what is left of them.
	Pooled bool
	Near   []Hardware
}

// Container is one container's need of whole CPUs.
type Container struct {
	Name string
	CPUs int
	// Init marks an init container, whose CPUs go to those that start after it.
	Init bool
}

// Hardware is a disk, or some devices of one kind, that a pod should be near.
type Hardware struct {
	// Name is as a message shows it.
	Name  string
	Count int
	// Places has the NUMA nodes of each that the pod has or could get. One with none is near them all.
	Places [][]int
}

func (h Hardware) isNear(node int) bool {
	near := 0
	for _, nodes := range h.Places {
		if len(nodes) == 0 || slices.Contains(nodes, node) {
			near++
		}
	}
	return near >= h.Count
}

// NeedOf returns the need of a Guaranteed pod, but for its hardware.
func NeedOf(pod *corev1.Pod) Need {
	need := Need{Memory: MemoryOf(allocatable.Requests(pod))}
	lasting, sharers := 0, false
	for i, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		count := wholeCPUs(c.Resources)
		if sharers = sharers || count == 0; count == 0 {
			continue
		}
		isInit := i < len(pod.Spec.InitContainers) && !podspec.IsSidecar(&c)
		need.Containers, need.CPUs = append(need.Containers, Container{c.Name, count, isInit}), max(need.CPUs, lasting+count)
		if !isInit {
			lasting += count
		}
	}
	if resourcehelper.IsPodLevelResourcesSet(pod) {
		if pool := wholeCPUs(*pod.Spec.Resources); pool > 0 {
			if need.CPUs > pool || sharers && lasting == pool {
				need.Containers = nil // Some would be left with no CPU, so all share.
			}
			need.CPUs, need.Pooled = pool, true
		}
	}
	return need
}

// wholeCPUs is 0 unless both CPU and memory are guaranteed, and the CPUs are a whole number.
func wholeCPUs(r corev1.ResourceRequirements) int {
	cpus, memory := r.Limits.Cpu(), r.Limits.Memory()
	if !cpus.Equal(*r.Requests.Cpu()) || memory.IsZero() || !memory.Equal(*r.Requests.Memory()) || cpus.MilliValue()%1000 != 0 {
		return 0
	}
	return int(cpus.Value())
}

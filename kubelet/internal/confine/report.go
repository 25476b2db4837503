package confine

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"berth.io/berth/kubelet/internal/lifecycle"
	"berth.io/berth/kubelet/internal/numa"
)

// Report adds to what PodResources says of a pod its CPUs and memory, if they are in force.
func (m *Manager) Report(pod *corev1.Pod, held *podresourcesapi.PodResources) {
	m.mu.Lock()
	pin, inForce := m.pins[pod.UID], m.inForce[pod.UID]
	m.mu.Unlock()
	if !inForce {
		return
	}
	nodes := pin.MemoryNodes().List()
	if pod.Spec.Resources != nil {
		held.Memory = blocks(numa.MemoryOf(pod.Spec.Resources.Requests), nodes...)
	}
	if pin.Pooled {
		held.CpuIds = int64s(pin.CPUs)
	}
	for _, entry := range held.Containers {
		entry.CpuIds = int64s(pin.Containers[entry.Name])
		entry.Memory = blocks(numa.MemoryOf(lifecycle.Container(pod, entry.Name).Resources.Requests), nodes...)
	}
}

// Offer returns the CPUs and memory that pods can have to themselves, held or not.
func (m *Manager) Offer() (cpus []int64, memory []*podresourcesapi.ContainerMemory) {
	for _, node := range m.offer.Nodes {
		memory = append(memory, blocks(node.Memory, node.ID)...)
	}
	return int64s(m.offer.CPUs().List()), memory
}

func blocks(memory numa.Memory, nodes ...int) (all []*podresourcesapi.ContainerMemory) {
	topology := new(podresourcesapi.TopologyInfo)
	for _, id := range int64s(nodes) {
		topology.Nodes = append(topology.Nodes, &podresourcesapi.NUMANode{ID: id})
	}
	for _, name := range slices.Sorted(maps.Keys(memory)) {
		if memory[name] > 0 {
			all = append(all, &podresourcesapi.ContainerMemory{MemoryType: string(name), Size: uint64(memory[name]), Topology: topology})
		}
	}
	return all
}

func int64s(ids []int) (all []int64) {
	for _, id := range ids {
		all = append(all, int64(id))
	}
	return all
}

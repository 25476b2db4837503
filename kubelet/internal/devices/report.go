package devices

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"
)

// Capacity counts the devices of every resource that has been registered: all
// of them, and the healthy ones, held or not. Both are zero while its plugin is away.
func (m *Manager) Capacity() (capacity, allocatable corev1.ResourceList) {
	capacity, allocatable = corev1.ResourceList{}, corev1.ResourceList{}
	m.mu.Lock()
	defer m.mu.Unlock()
	for name, p := range m.plugins {
		capacity[corev1.ResourceName(name)] = *resource.NewQuantity(int64(p.total), resource.DecimalSI)
		allocatable[corev1.ResourceName(name)] = *resource.NewQuantity(int64(len(p.healthy)), resource.DecimalSI)
	}
	return capacity, allocatable
}

// Allocatable lists the healthy devices, held or not, for PodResources.
func (m *Manager) Allocatable() []*podresourcesapi.ContainerDevices {
	m.mu.Lock()
	defer m.mu.Unlock()
	var all []*podresourcesapi.ContainerDevices
	for _, name := range slices.Sorted(maps.Keys(m.plugins)) {
		all = append(all, byTopology(name, m.plugins[name].healthy)...)
	}
	return all
}

// ContainerDevices lists what one container holds, for PodResources.
func (m *Manager) ContainerDevices(pod types.UID, container string) []*podresourcesapi.ContainerDevices {
	var all []*podresourcesapi.ContainerDevices
	for _, g := range m.grantsOf(pod) {
		if g.Container == container {
			all = append(all, byTopology(g.Resource, devicesOf(g))...)
		}
	}
	return all
}

// byTopology returns one entry for each set of NUMA nodes.
func byTopology(resourceName string, devices []device) []*podresourcesapi.ContainerDevices {
	var entries []*podresourcesapi.ContainerDevices
	var sets [][]int64
	for _, d := range devices {
		i := slices.IndexFunc(sets, func(nodes []int64) bool { return slices.Equal(nodes, d.nodes) })
		if i < 0 {
			i, sets = len(sets), append(sets, d.nodes)
			entries = append(entries, &podresourcesapi.ContainerDevices{ResourceName: resourceName, Topology: topology(d.nodes)})
		}
		entries[i].DeviceIds = append(entries[i].DeviceIds, d.id)
	}
	return entries
}

func topology(nodes []int64) *podresourcesapi.TopologyInfo {
	if len(nodes) == 0 {
		return nil
	}
	info := new(podresourcesapi.TopologyInfo)
	for _, id := range nodes {
		info.Nodes = append(info.Nodes, &podresourcesapi.NUMANode{ID: id})
	}
	return info
}

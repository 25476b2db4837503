package kubelet

import (
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"berth.io/berth/internal/model/podspec"
)

// holdings tells PodResources who holds what.
type holdings struct{ *Kubelet }

func (h holdings) PodResources() (pods []*podresourcesapi.PodResources) {
	for _, w := range h.snapshot() {
		pod := w.Pod()
		if w.Vacated() || pod.Name == "" {
			continue
		}
		held := &podresourcesapi.PodResources{Name: pod.Name, Namespace: pod.Namespace}
		for _, c := range podspec.LongRunning(pod) {
			held.Containers = append(held.Containers, &podresourcesapi.ContainerResources{
				Name: c.Name, Devices: h.node.Devices.ContainerDevices(pod.UID, c.Name), DynamicResources: h.node.Claims.ContainerClaims(pod.UID, &c),
			})
		}
		h.node.Confines.Report(pod, held)
		pods = append(pods, held)
	}
	return pods
}

func (h holdings) AllocatableResources() *podresourcesapi.AllocatableResourcesResponse {
	cpus, memory := h.node.Confines.Offer()
	return &podresourcesapi.AllocatableResourcesResponse{Devices: h.node.Devices.Allocatable(), CpuIds: cpus, Memory: memory}
}

package dra

import (
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	healthapi "k8s.io/kubelet/pkg/apis/dra-health/v1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"

	"berth.io/berth/internal/model/podspec"
)

// given returns the pod's use of a claim, with only the devices that the container asks for.
func (m *Manager) given(pod types.UID, wanted corev1.ResourceClaim) use {
	for _, u := range slices.Backward(m.usesOf(pod)) {
		if u.Alias == wanted.Name {
			u.Devices = slices.DeleteFunc(slices.Clone(u.Devices), func(d device) bool { return wanted.Request != "" && !d.serves(wanted.Request) })
			return u
		}
	}
	return use{}
}

// serves says whether the device is for a request, or one of its alternatives. One that names none is for all.
func (d device) serves(request string) bool {
	return len(d.requests) == 0 || slices.ContainsFunc(d.requests, func(name string) bool {
		parent, _, _ := strings.Cut(name, "/")
		return parent == request
	})
}

// CDIDevices returns those of one container. Call it after Prepare.
func (m *Manager) CDIDevices(pod types.UID, c *corev1.Container) (all []*runtimeapi.CDIDevice) {
	for _, claim := range m.ContainerClaims(pod, c) {
		for _, resource := range claim.ClaimResources {
			for _, d := range resource.CdiDevices {
				all = append(all, &runtimeapi.CDIDevice{Name: d.Name})
			}
		}
	}
	return all
}

// ContainerClaims lists what one container holds, for PodResources.
func (m *Manager) ContainerClaims(pod types.UID, c *corev1.Container) (all []*podresourcesapi.DynamicResource) {
	var uses []use
	for _, wanted := range c.Resources.Claims {
		uses = append(uses, m.given(pod, wanted))
	}
	for _, u := range append(uses, m.extended(pod, c.Name, "")) {
		claim := &podresourcesapi.DynamicResource{ClaimName: u.Name, ClaimNamespace: u.Namespace}
		for _, d := range u.Devices {
			resource := &podresourcesapi.ClaimResource{DriverName: d.driver, PoolName: d.pool, DeviceName: d.name, ShareId: d.share}
			for _, name := range d.cdi {
				resource.CdiDevices = append(resource.CdiDevices, &podresourcesapi.CDIDevice{Name: name})
			}
			claim.ClaimResources = append(claim.ClaimResources, resource)
		}
		if len(u.Devices) > 0 {
			all = append(all, claim)
		}
	}
	return all
}

// AddHealth puts the health of their claims' devices in the statuses of a pod's containers.
func (m *Manager) AddHealth(pod *corev1.Pod) {
	for i := range pod.Status.ContainerStatuses {
		status := &pod.Status.ContainerStatuses[i]
		for _, c := range pod.Spec.Containers {
			if c.Name == status.Name && podspec.HasResourceClaims(pod) {
				status.AllocatedResourcesStatus = m.health(pod.UID, &c)
			}
		}
	}
}

func (m *Manager) health(pod types.UID, c *corev1.Container) (all []corev1.ResourceStatus) {
	add := func(name corev1.ResourceName, u use) {
		status := corev1.ResourceStatus{Name: name}
		for _, d := range u.Devices {
			status.Resources = append(status.Resources, m.healthOf(d))
		}
		if len(status.Resources) > 0 {
			all = append(all, status)
		}
	}
	for _, wanted := range c.Resources.Claims {
		add(corev1.ResourceName(strings.TrimSuffix("claim:"+wanted.Name+"/"+wanted.Request, "/")), m.given(pod, wanted))
	}
	for _, name := range slices.Sorted(maps.Keys(c.Resources.Requests)) {
		add(name, m.extended(pod, c.Name, name))
	}
	return all
}

func (m *Manager) healthOf(d device) corev1.ResourceHealth {
	health := corev1.ResourceHealth{ResourceID: corev1.ResourceID(d.driver + "/" + d.pool + "/" + d.name), Health: corev1.ResourceHealthStatusUnknown}
	if len(d.cdi) > 0 {
		health.ResourceID = corev1.ResourceID(d.cdi[0])
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	var reported condition
	if driver := m.named(d.driver); driver != nil {
		reported = driver.health[[2]string{d.pool, d.name}]
	}
	switch reported.status {
	case healthapi.HealthStatus_HEALTHY:
		health.Health = corev1.ResourceHealthStatusHealthy
	case healthapi.HealthStatus_UNHEALTHY:
		health.Health = corev1.ResourceHealthStatusUnhealthy
	}
	if text := reported.message; text != "" {
		health.Message = new(strings.ToValidUTF8(text[:min(len(text), corev1.ResourceHealthMessageMaxLength)], ""))
	}
	return health
}

// extended returns the pod's use of that claim, with only the devices of one of a
// container's extended resources, or with those of them all for an empty name.
func (m *Manager) extended(pod types.UID, container string, resource corev1.ResourceName) use {
	u := m.given(pod, corev1.ResourceClaim{Name: extendedAlias})
	u.Devices = slices.DeleteFunc(u.Devices, func(d device) bool {
		return !slices.ContainsFunc(u.Mappings, func(mapping corev1.ContainerExtendedResourceRequest) bool {
			return mapping.ContainerName == container && (resource == "" || mapping.ResourceName == string(resource)) && d.serves(mapping.RequestName)
		})
	})
	return u
}

package podspec

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
)

// DeviceClassOf returns the DeviceClass that a resource such as deviceclass.resource.kubernetes.io/CLASS names.
func DeviceClassOf(resource corev1.ResourceName) (class string, ok bool) {
	return strings.CutPrefix(string(resource), resourceapi.ResourceDeviceClassPrefix)
}

// ServedByClaim says whether a container gets an extended resource through the
// ResourceClaim that was made for its pod, and so not from a device plugin.
func ServedByClaim(pod *corev1.Pod, container string, resource corev1.ResourceName) bool {
	status := pod.Status.ExtendedResourceClaimStatus
	return status != nil && slices.ContainsFunc(status.RequestMappings, func(m corev1.ContainerExtendedResourceRequest) bool {
		return m.ContainerName == container && m.ResourceName == string(resource)
	})
}

// HasResourceClaims says whether a pod names a ResourceClaim, or has one for its extended resources.
func HasResourceClaims(pod *corev1.Pod) bool {
	return len(pod.Spec.ResourceClaims) > 0 || pod.Status.ExtendedResourceClaimStatus != nil
}

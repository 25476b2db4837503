package dra

import (
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/model/podspec"
)

// extendedAlias stands for the claim behind a pod's extended resources. No claim in a pod's spec can have this name.
const extendedAlias = "extended resources"

// prepareExtended prepares the claim that a scheduler made for the pod's extended
// resources. It fails for a DeviceClass that the pod asks for and has no claim for.
func (m *Manager) prepareExtended(ctx context.Context, pod *corev1.Pod) error {
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for _, amounts := range []corev1.ResourceList{c.Resources.Limits, c.Resources.Requests} {
			for _, name := range slices.Sorted(maps.Keys(amounts)) {
				amount := amounts[name]
				if _, ofClass := podspec.DeviceClassOf(name); ofClass && !amount.IsZero() && !podspec.ServedByClaim(pod, c.Name, name) {
					return fmt.Errorf("container %s asks for %s, and no scheduler has allocated that: make the pod again without nodeName, or use a ResourceClaim", c.Name, name)
				}
			}
		}
	}
	status := pod.Status.ExtendedResourceClaimStatus
	if status == nil {
		return nil
	}
	if err := m.prepare(ctx, pod, corev1.PodResourceClaim{Name: extendedAlias, ResourceClaimName: &status.ResourceClaimName}); err != nil {
		return fmt.Errorf("ResourceClaim %q, for the pod's extended resources: %w", status.ResourceClaimName, err)
	}
	return nil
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

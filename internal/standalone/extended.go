package standalone

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/standalone/store"
)

// extendedRequest is some devices of one extended resource, which the same containers get.
type extendedRequest struct {
	name       string
	resource   corev1.ResourceName
	count      int64
	containers []string
}

// extendedRequests divides all of a pod's limits into requests. As with a device plugin,
// an init container that ends before the next one starts shares the devices of later containers.
func extendedRequests(pod *corev1.Pod) (requests []extendedRequest) {
	containers, limits := slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers), corev1.ResourceList{}
	for _, c := range containers {
		maps.Copy(limits, c.Resources.Limits)
	}
	for i, resource := range slices.Sorted(maps.Keys(limits)) {
		// The pod's devices are numbered, and each container has a range of them.
		var next int64
		var bounds []int64
		ranges := make([][2]int64, len(containers))
		for j, c := range containers {
			ranges[j] = [2]int64{next, next + min(placement.Quantity(c.Resources.Limits[resource]), 1<<20)}
			if bounds = append(bounds, ranges[j][:]...); j >= len(pod.Spec.InitContainers) || c.RestartPolicy != nil && *c.RestartPolicy == corev1.ContainerRestartPolicyAlways {
				next = ranges[j][1]
			}
		}
		bounds = slices.Compact(slices.Sorted(slices.Values(bounds)))
		for k := range len(bounds) - 1 {
			request := extendedRequest{name: fmt.Sprintf("resource-%d-request-%d", i, k), resource: resource, count: bounds[k+1] - bounds[k]}
			for j, c := range containers {
				if ranges[j][0] <= bounds[k] && bounds[k] < ranges[j][1] {
					request.containers = append(request.containers, c.Name)
				}
			}
			requests = append(requests, request)
		}
	}
	return requests
}

// extendedClaimName has a dot, so that no claim from a template can have it.
func extendedClaimName(pod *corev1.Pod) string {
	return resourceClaimName(pod, corev1.PodResourceClaim{Name: "extended.resources"})
}

// classBehind returns the DeviceClass that serves a resource, or "". Of several, that is the newest, as in a cluster.
func classBehind(resource corev1.ResourceName, objects store.Objects) string {
	if class, ok := podspec.DeviceClassOf(resource); ok {
		return class
	}
	classes := slices.DeleteFunc(store.List[*resourceapi.DeviceClass](objects), func(class *resourceapi.DeviceClass) bool {
		return class.Spec.ExtendedResourceName == nil || *class.Spec.ExtendedResourceName != string(resource)
	})
	if len(classes) == 0 {
		return ""
	}
	return slices.MinFunc(classes, func(a, b *resourceapi.DeviceClass) int {
		return cmp.Or(b.CreationTimestamp.Compare(a.CreationTimestamp.Time), cmp.Compare(a.Name, b.Name))
	}).Name
}

// extendedClaimOf returns a copy of the claim for those of a pod's limits that
// DeviceClasses serve, or makes it. It returns nil if the pod has no such limit.
func extendedClaimOf(pod *corev1.Pod, objects store.Objects) (*resourceapi.ResourceClaim, error) {
	name := extendedClaimName(pod)
	if claim, exists := store.Get[*resourceapi.ResourceClaim](objects, pod.Namespace, name); exists && metav1.IsControlledBy(claim, pod) {
		return claim.DeepCopy(), nil
	}
	var requests []resourceapi.DeviceRequest
	for _, r := range extendedRequests(pod) {
		if class := classBehind(r.resource, objects); class != "" {
			requests = append(requests, resourceapi.DeviceRequest{Name: r.name, Exactly: &resourceapi.ExactDeviceRequest{
				DeviceClassName: class, AllocationMode: resourceapi.DeviceAllocationModeExactCount, Count: r.count,
			}})
		}
	}
	if len(requests) == 0 {
		return nil, nil
	}
	if _, taken := store.Get[*resourceapi.ResourceClaim](objects, pod.Namespace, name); taken {
		return nil, fmt.Errorf("ResourceClaim %q was not made for this pod", name)
	}
	return newResourceClaim(pod, name, nil, resourceapi.ResourceClaimSpec{Devices: resourceapi.DeviceClaim{Requests: requests}}), nil
}

// withExtendedClaim returns the pod with the status from which a kubelet learns of that claim.
// It goes by the stored claim, since the classes may have changed since that was made.
func withExtendedClaim(pod *corev1.Pod, objects store.Objects) *corev1.Pod {
	claim, exists := store.Get[*resourceapi.ResourceClaim](objects, pod.Namespace, extendedClaimName(pod))
	if !exists || !metav1.IsControlledBy(claim, pod) {
		return pod
	}
	status := &corev1.PodExtendedResourceClaimStatus{ResourceClaimName: claim.Name}
	for _, r := range extendedRequests(pod) {
		if slices.ContainsFunc(claim.Spec.Devices.Requests, func(made resourceapi.DeviceRequest) bool { return made.Name == r.name }) {
			for _, container := range r.containers {
				status.RequestMappings = append(status.RequestMappings,
					corev1.ContainerExtendedResourceRequest{ContainerName: container, ResourceName: string(r.resource), RequestName: r.name})
			}
		}
	}
	named := *pod
	named.Status.ExtendedResourceClaimStatus = status
	return &named
}

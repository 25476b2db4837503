// Package downward evaluates the downward API's field and resource selectors.
// It reads nothing but its arguments.
package downward

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"berth.io/berth/kubelet/internal/lifecycle"
)

// Field returns the text of the pod's field at path, such as metadata.name.
func Field(pod *corev1.Pod, path string) (string, error) {
	if key, ok := subscript(path, "metadata.labels"); ok {
		return pod.Labels[key], nil
	}
	if key, ok := subscript(path, "metadata.annotations"); ok {
		return pod.Annotations[key], nil
	}
	switch path {
	case "metadata.name":
		return pod.Name, nil
	case "metadata.namespace":
		return pod.Namespace, nil
	case "metadata.uid":
		return string(pod.UID), nil
	case "metadata.labels":
		return lines(pod.Labels), nil
	case "metadata.annotations":
		return lines(pod.Annotations), nil
	case "spec.nodeName", "spec.host":
		return pod.Spec.NodeName, nil
	case "spec.serviceAccountName":
		return pod.Spec.ServiceAccountName, nil
	case "status.podIP":
		return addresses(pod.Status.PodIPs, pod.Status.PodIP)[0], nil
	case "status.podIPs":
		return strings.Join(addresses(pod.Status.PodIPs, pod.Status.PodIP), ","), nil
	case "status.hostIP":
		return addresses(pod.Status.HostIPs, pod.Status.HostIP)[0], nil
	case "status.hostIPs":
		return strings.Join(addresses(pod.Status.HostIPs, pod.Status.HostIP), ","), nil
	}
	return "", fmt.Errorf("fieldPath %q is not supported", path)
}

func subscript(path, field string) (string, bool) {
	rest, ok := strings.CutPrefix(path, field+"['")
	if !ok {
		return "", false
	}
	return strings.CutSuffix(rest, "']")
}

func lines(pairs map[string]string) string {
	var out []string
	for _, key := range slices.Sorted(maps.Keys(pairs)) {
		out = append(out, key+"="+strconv.Quote(pairs[key]))
	}
	return strings.Join(out, "\n")
}

// addresses returns at least one element: if the list is empty, primary, which may be too.
func addresses[T corev1.PodIP | corev1.HostIP](list []T, primary string) (ips []string) {
	for _, ip := range list {
		ips = append(ips, corev1.PodIP(ip).IP)
	}
	if ips == nil {
		return []string{primary}
	}
	return ips
}

// Resource returns a request or limit in units of the selector's divisor,
// rounded up. It is that of the container that the selector names, or else of
// own, which may be nil. A missing limit is the pod's, or else the node's
// allocatable amount.
func Resource(pod *corev1.Pod, own *corev1.Container, selector *corev1.ResourceFieldSelector, allocatable corev1.ResourceList) (string, error) {
	container := own
	if selector.ContainerName != "" {
		container = lifecycle.Container(pod, selector.ContainerName)
	}
	if container == nil {
		return "", fmt.Errorf("resourceFieldRef: the pod has no container %q", selector.ContainerName)
	}
	side, suffix, _ := strings.Cut(selector.Resource, ".")
	name := corev1.ResourceName(suffix)
	known := name == corev1.ResourceCPU || name == corev1.ResourceMemory || name == corev1.ResourceEphemeralStorage ||
		strings.HasPrefix(suffix, corev1.ResourceHugePagesPrefix)

	var amount resource.Quantity
	switch {
	case known && side == "requests":
		amount = container.Resources.Requests[name]
	case known && side == "limits":
		amount = container.Resources.Limits[name]
		if amount.IsZero() && pod.Spec.Resources != nil {
			amount = pod.Spec.Resources.Limits[name]
		}
		if amount.IsZero() {
			amount = allocatable[name]
		}
	default:
		return "", fmt.Errorf("resourceFieldRef: resource %q is not supported", selector.Resource)
	}

	divisor := selector.Divisor
	if divisor.Sign() <= 0 {
		divisor = *resource.NewQuantity(1, resource.DecimalSI)
	}
	have, unit := amount.Value(), divisor.Value()
	if name == corev1.ResourceCPU {
		have, unit = amount.MilliValue(), divisor.MilliValue()
	}
	if unit <= 0 {
		return "", fmt.Errorf("resourceFieldRef: divisor %s is too large", &divisor)
	}
	units := have / unit
	if have%unit > 0 {
		units++
	}
	return strconv.FormatInt(units, 10), nil
}

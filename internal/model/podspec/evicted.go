package podspec

import corev1 "k8s.io/api/core/v1"

// ReasonEvicted is in the status of a pod that its kubelet ended for want of space.
const ReasonEvicted = "Evicted"

// Evicted reports whether the pod has ended in that way.
func Evicted(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodFailed && pod.Status.Reason == ReasonEvicted
}

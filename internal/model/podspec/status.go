package podspec

import (
	"slices"

	corev1 "k8s.io/api/core/v1"
)

// Ended reports whether none of the pod's containers will run again.
func Ended(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// Ready reports whether the pod's status says that it can serve.
func Ready(pod *corev1.Pod) bool {
	return slices.ContainsFunc(pod.Status.Conditions, func(c corev1.PodCondition) bool {
		return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue
	})
}

// ContainerStatuses returns the statuses of the init containers, and then of the rest.
func ContainerStatuses(pod *corev1.Pod) []corev1.ContainerStatus {
	return slices.Concat(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses)
}

// ReasonEvicted is in the status of a pod that its kubelet ended for want of space.
const ReasonEvicted = "Evicted"

// Evicted reports whether the pod has ended in that way.
func Evicted(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodFailed && pod.Status.Reason == ReasonEvicted
}

// ReasonInterrupted is in the status of a container that exited with 0 after its kubelet began to stop it.
const ReasonInterrupted = "Interrupted"

// The reasons of the events that say what holds up a pod's teardown.
const (
	ReasonFailedKill      = "FailedKillPod"
	ReasonFailedUnmount   = "FailedUnmount"
	ReasonFailedUnprepare = "FailedUnprepareDynamicResources"
	// ReasonUnblocked follows any of them, once that has passed.
	ReasonUnblocked = "TeardownResumed"
)

// BlocksTeardown says whether an event's reason is that a pod cannot stop, or let go of what it holds.
func BlocksTeardown(reason string) bool {
	return reason == ReasonFailedKill || reason == ReasonFailedUnmount || reason == ReasonFailedUnprepare
}

package member

import (
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/kube"
)

// RecordEvent implements kubelet.Cluster.
func (m *Member) RecordEvent(pod *corev1.Pod, kind, reason, message string) {
	if kind == corev1.EventTypeWarning {
		m.Log.Warn(message, "pod", kube.Key(pod), "reason", reason)
	}
	if pod.Name != "" {
		m.events.Event(pod, kind, eventReason(reason), message)
	}
}

// eventReason returns the reason under which Kubernetes files why a container waits.
func eventReason(reason string) string {
	switch reason {
	case "CreateContainerConfigError", "CreateContainerError", "RunContainerError", "ErrImagePull":
		return "Failed"
	case "CrashLoopBackOff", "ImagePullBackOff":
		return "BackOff"
	case "ImageInspectError":
		return "InspectFailed"
	}
	return reason
}

package podspec

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
)

// ReasonPaused is the reason of a pod that is stopped for a while, and will start again.
const ReasonPaused = "Paused"

// Resumable says whether a pod can be stopped and started again without failing it, or counting against its Job.
func Resumable(pod *corev1.Pod) bool {
	if owner := metav1.GetControllerOfNoCopy(pod); owner != nil && owner.Kind == "Job" || pod.Spec.RestartPolicy == corev1.RestartPolicyNever {
		return false
	}
	for c := range Containers(&pod.Spec, nil) {
		if ptr.Deref(c.RestartPolicy, "") == corev1.ContainerRestartPolicyNever {
			return false
		}
	}
	return true
}

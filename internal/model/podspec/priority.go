package podspec

import (
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
)

// criticalPriority is that of the class system-cluster-critical, the lower of Kubernetes' two.
const criticalPriority = 2_000_000_000

// Critical reports whether other pods may depend on this one. It also goes by the
// class's name, which nothing resolves on one machine.
func Critical(pod *corev1.Pod) bool {
	name := pod.Spec.PriorityClassName
	return name == "system-node-critical" || name == "system-cluster-critical" || ptr.Deref(pod.Spec.Priority, 0) >= criticalPriority
}

package podspec

import (
	"iter"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"
)

// Containers yields the init containers and then the app containers of a spec
// that lies at path, each with its own path.
func Containers(spec *corev1.PodSpec, path *field.Path) iter.Seq2[*corev1.Container, *field.Path] {
	return func(yield func(*corev1.Container, *field.Path) bool) {
		for i := range spec.InitContainers {
			if !yield(&spec.InitContainers[i], path.Child("initContainers").Index(i)) {
				return
			}
		}
		for i := range spec.Containers {
			if !yield(&spec.Containers[i], path.Child("containers").Index(i)) {
				return
			}
		}
	}
}

// IsSidecar reports whether an init container runs for the pod's whole life.
func IsSidecar(c *corev1.Container) bool {
	return c.RestartPolicy != nil && *c.RestartPolicy == corev1.ContainerRestartPolicyAlways
}

// LongRunning returns a pod's sidecars, and then its app containers.
func LongRunning(pod *corev1.Pod) []corev1.Container {
	sidecars := slices.DeleteFunc(slices.Clone(pod.Spec.InitContainers), func(c corev1.Container) bool { return !IsSidecar(&c) })
	return append(sidecars, pod.Spec.Containers...)
}

// criticalPriority is that of the class system-cluster-critical, the lower of Kubernetes' two.
const criticalPriority = 2_000_000_000

// Critical reports whether other pods may depend on this one. It also goes by the
// class's name, which nothing resolves on one machine.
func Critical(pod *corev1.Pod) bool {
	name := pod.Spec.PriorityClassName
	return name == "system-node-critical" || name == "system-cluster-critical" || ptr.Deref(pod.Spec.Priority, 0) >= criticalPriority
}

// ReplacedWithoutLimit reports whether a controller makes another pod each time that this one fails. A Job gives up.
func ReplacedWithoutLimit(pod *corev1.Pod) bool {
	owner := metav1.GetControllerOfNoCopy(pod)
	return owner != nil && owner.Kind != "Job"
}

// WantsClusterDNS reports whether the pod asks for the resolvers that know Services.
func WantsClusterDNS(pod *corev1.Pod) bool {
	policy := pod.Spec.DNSPolicy
	return policy == corev1.DNSClusterFirstWithHostNet || policy == corev1.DNSClusterFirst && !pod.Spec.HostNetwork
}

// HostPorts returns the ports that a pod's containers take on the node.
func HostPorts(pod *corev1.Pod) (ports []corev1.ContainerPort) {
	for c := range Containers(&pod.Spec, nil) {
		ports = append(ports, c.Ports...)
	}
	return slices.DeleteFunc(ports, func(port corev1.ContainerPort) bool { return port.HostPort == 0 })
}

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

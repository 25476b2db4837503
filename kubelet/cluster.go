package kubelet

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	resourceapi "k8s.io/api/resource/v1"
	storagev1 "k8s.io/api/storage/v1"
)

// Cluster is all that a kubelet knows of the world beyond its node. Its methods
// are called concurrently. A missing object is a NotFound error, and neither side
// changes an object that it has given or been given.
type Cluster interface {
	ConfigMap(ctx context.Context, namespace, name string) (*corev1.ConfigMap, error)
	Secret(ctx context.Context, namespace, name string) (*corev1.Secret, error)
	PersistentVolumeClaim(ctx context.Context, namespace, name string) (*corev1.PersistentVolumeClaim, error)
	PersistentVolume(ctx context.Context, name string) (*corev1.PersistentVolume, error)
	CSIDriver(ctx context.Context, name string) (*storagev1.CSIDriver, error)
	ResourceClaim(ctx context.Context, namespace, name string) (*resourceapi.ResourceClaim, error)
	// Services returns those whose addresses the pod's containers get as variables.
	Services(ctx context.Context, pod *corev1.Pod) ([]*corev1.Service, error)
	// Token returns a current token of the pod's service account. It is called
	// about once a minute for each projection.
	Token(ctx context.Context, pod *corev1.Pod, projection *corev1.ServiceAccountTokenProjection) (string, error)

	// UpdatePodStatus records pod.Status. It is called again after an error.
	UpdatePodStatus(ctx context.Context, pod *corev1.Pod) error
	// PodRemoved says that the node holds nothing more of a pod that was deleted.
	PodRemoved(pod *corev1.Pod)
	// RecordEvent notes something that happened to a pod. The kind is
	// corev1.EventTypeNormal or corev1.EventTypeWarning. It must not block.
	RecordEvent(pod *corev1.Pod, kind, reason, message string)
}

// RuntimeClasses is implemented by a Cluster whose pods may have a runtimeClassName. Under any other,
// such a pod does not start. The kubelet takes only the handler: the pod must have the overhead already.
type RuntimeClasses interface {
	RuntimeClass(ctx context.Context, name string) (*nodev1.RuntimeClass, error)
}

// Pauses is implemented by a Cluster that stops pods for a while. A paused pod is stopped gracefully and its volumes
// are unmounted, but it keeps its files and devices. A pod that has begun is never paused if that would fail it or its Job.
type Pauses interface {
	// Paused says why a pod is to be stopped, or returns "". Send RECONCILE when the answer changes.
	Paused(pod *corev1.Pod) (why string)
}

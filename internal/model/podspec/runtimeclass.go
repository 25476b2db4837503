package podspec

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/labels"
)

// WithRuntimeClass returns the pod with its class's overhead and node selector, as an API server would store it.
func WithRuntimeClass(pod *corev1.Pod, class *nodev1.RuntimeClass) (*corev1.Pod, error) {
	changed := *pod
	if overhead := class.Overhead; overhead != nil {
		if len(pod.Spec.Overhead) > 0 && !equality.Semantic.DeepEqual(pod.Spec.Overhead, overhead.PodFixed) {
			return nil, fmt.Errorf("the pod's overhead differs from that of RuntimeClass %s; remove it", class.Name)
		}
		changed.Spec.Overhead = overhead.PodFixed
	}
	if scheduling := class.Scheduling; scheduling != nil {
		if labels.Conflicts(pod.Spec.NodeSelector, scheduling.NodeSelector) {
			return nil, fmt.Errorf("the pod's nodeSelector conflicts with that of RuntimeClass %s; change one", class.Name)
		}
		changed.Spec.NodeSelector = labels.Merge(pod.Spec.NodeSelector, scheduling.NodeSelector)
	}
	return &changed, nil
}

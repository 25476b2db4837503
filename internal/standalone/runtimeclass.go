package standalone

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/kubelet"
)

var _ kubelet.RuntimeClasses = (*cluster)(nil)

func (c *cluster) RuntimeClass(_ context.Context, name string) (*nodev1.RuntimeClass, error) {
	return get[*nodev1.RuntimeClass](c, "", name)
}

// withRuntimeClass returns the pod with what its RuntimeClass adds. With an error, it returns the pod as it is.
func withRuntimeClass(pod *corev1.Pod, objects store.Objects) (*corev1.Pod, error) {
	if pod.Spec.RuntimeClassName == nil {
		return pod, nil
	}
	class, ok := store.Get[*nodev1.RuntimeClass](objects, "", *pod.Spec.RuntimeClassName)
	if !ok {
		return pod, fmt.Errorf("RuntimeClass %q does not exist", *pod.Spec.RuntimeClassName)
	}
	changed, err := podspec.WithRuntimeClass(pod, class)
	if err != nil {
		return pod, err
	}
	return changed, nil
}

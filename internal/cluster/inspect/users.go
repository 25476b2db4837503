package inspect

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/moveplan"
	"berth.io/berth/internal/model/podspec"
)

// PodsOf returns the pods that use a claim, have a node, and have not ended.
func PodsOf(ctx context.Context, client *kube.Client, claim *corev1.PersistentVolumeClaim) ([]*corev1.Pod, error) {
	pods, err := client.Pods.In(claim.Namespace).List(ctx)
	return slices.DeleteFunc(pods, func(pod *corev1.Pod) bool {
		return pod.Spec.NodeName == "" || !moveplan.Active(pod) || !slices.Contains(podspec.ClaimNames(pod), claim.Name)
	}), err
}

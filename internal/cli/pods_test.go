package cli

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestReadyCountsSidecarsAndNoOtherInitContainer(t *testing.T) {
	pod := &corev1.Pod{
		Spec: corev1.PodSpec{
			InitContainers: []corev1.Container{{Name: "init"}, {Name: "sidecar", RestartPolicy: new(corev1.ContainerRestartPolicyAlways)}},
			Containers:     []corev1.Container{{Name: "app"}},
		},
		Status: corev1.PodStatus{
			InitContainerStatuses: []corev1.ContainerStatus{{Name: "init", Ready: true}, {Name: "sidecar"}},
			ContainerStatuses:     []corev1.ContainerStatus{{Name: "app", Ready: true}},
		},
	}
	if got := readyCount(pod); got != "1/2" {
		t.Errorf("got %s, want 1/2", got)
	}
}

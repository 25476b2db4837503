package downward_test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/kubelet/internal/downward"
)

func TestFields(t *testing.T) {
	pod := &corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Name: "db", Namespace: "shop", UID: "u",
			Labels: map[string]string{"b": "2", "a": "1"}, Annotations: map[string]string{"x/y": "two\n\"lines\""},
		},
		Spec:   corev1.PodSpec{NodeName: "node", ServiceAccountName: "robot"},
		Status: corev1.PodStatus{HostIP: "10.0.0.1", PodIPs: []corev1.PodIP{{IP: "10.0.0.2"}, {IP: "fd00::2"}}},
	}
	for path, want := range map[string]string{
		"metadata.name": "db", "metadata.namespace": "shop", "metadata.uid": "u",
		"metadata.labels": "a=\"1\"\nb=\"2\"", "metadata.labels['b']": "2", "metadata.labels['c']": "",
		"metadata.annotations": `x/y="two\n\"lines\""`, "metadata.annotations['x/y']": "two\n\"lines\"",
		"spec.nodeName": "node", "spec.serviceAccountName": "robot",
		"status.podIP": "10.0.0.2", "status.podIPs": "10.0.0.2,fd00::2", "status.hostIP": "10.0.0.1", "status.hostIPs": "10.0.0.1",
	} {
		if got, err := downward.Field(pod, path); got != want || err != nil {
			t.Errorf("%s: got %q, %v; want %q", path, got, err, want)
		}
	}
	for _, path := range []string{"", "status.phase", "metadata.labels['b"} {
		if got, err := downward.Field(pod, path); err == nil {
			t.Errorf("%s: got %q, want an error", path, got)
		}
	}
}

func TestResourcesRoundUpAndFallBackToThePodThenTheNode(t *testing.T) {
	own := &corev1.Container{Resources: corev1.ResourceRequirements{Requests: corev1.ResourceList{"cpu": resource.MustParse("250m")}}}
	pod := &corev1.Pod{Spec: corev1.PodSpec{
		InitContainers: []corev1.Container{{Name: "init", Resources: corev1.ResourceRequirements{Limits: corev1.ResourceList{"memory": resource.MustParse("1500Ki")}}}},
		Resources:      &corev1.ResourceRequirements{Limits: corev1.ResourceList{"memory": resource.MustParse("1Gi")}},
	}}
	for _, c := range []struct{ container, resource, divisor, want string }{
		{"", "requests.cpu", "0", "1"},
		{"", "requests.cpu", "1m", "250"},
		{"", "requests.memory", "1", "0"},
		{"init", "limits.memory", "1Mi", "2"},
		{"", "limits.memory", "1Mi", "1024"},
		{"", "limits.cpu", "1", "8"},
		{"other", "limits.cpu", "1", ""},
		{"", "limits.berth.io/fuse", "1", ""},
	} {
		selector := &corev1.ResourceFieldSelector{ContainerName: c.container, Resource: c.resource, Divisor: resource.MustParse(c.divisor)}
		got, err := downward.Resource(pod, own, selector, corev1.ResourceList{"cpu": resource.MustParse("8")})
		if got != c.want || (err != nil) != (c.want == "") {
			t.Errorf("%+v: got %q, %v", c, got, err)
		}
	}
}

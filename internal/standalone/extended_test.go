package standalone

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
)

func TestAnInitContainerSharesDevicesAndASidecarDoesNot(t *testing.T) {
	container := func(name string, count int, fields string) string {
		return fmt.Sprintf("{name: %s, image: i, resources: {limits: {example.com/gpu: %d}}%s}", name, count, fields)
	}
	for fields, want := range map[string]string{
		"":                        "1 [init a]; 1 [init b]; 1 [b]; ",
		", restartPolicy: Always": "2 [init]; 1 [a]; 2 [b]; ",
	} {
		spec := fmt.Sprintf("spec: {initContainers: [%s], containers: [%s, %s]}", container("init", 2, fields), container("a", 1, ""), container("b", 2, ""))
		got := ""
		for _, r := range extendedRequests(one[*corev1.Pod](t, document("v1", "Pod", "p", spec))) {
			got += fmt.Sprintf("%d %v; ", r.count, r.containers)
		}
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

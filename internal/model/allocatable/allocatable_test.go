package allocatable_test

import (
	"fmt"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/yaml"

	"berth.io/berth/internal/model/allocatable"
)

func parse[T any](t *testing.T, fields string) (value T) {
	t.Helper()
	if err := yaml.UnmarshalStrict([]byte("{"+fields+"}"), &value); err != nil {
		t.Fatal(err)
	}
	return value
}

func TestWhatIsReservedAndHugePagesAreNotAllocatable(t *testing.T) {
	machine := parse[corev1.ResourceList](t, "cpu: 4, memory: 8Gi, hugepages-2Mi: 1Gi, hugepages-1Gi: 2Gi")
	left, err := allocatable.Allocatable(machine, resource.MustParse("500m"), resource.MustParse("1Gi"))
	if got := fmt.Sprint(left.Cpu(), left.Memory(), machine.Memory(), err); got != "3500m 4Gi 8Gi <nil>" {
		t.Error(got)
	}
	if _, err := allocatable.Allocatable(machine, resource.Quantity{}, resource.MustParse("5Gi")); err == nil {
		t.Error("all the memory could be reserved")
	}
}

func TestAPodIsCountedAsTheSchedulerCountsIt(t *testing.T) {
	cpu := func(amount string) string { return "resources: {requests: {cpu: " + amount + "}}" }
	for spec, want := range map[string]string{
		"containers: [{" + cpu("1") + "}, {" + cpu("1") + "}]":                            "",
		"containers: [{" + cpu("1") + "}, {" + cpu("1001m") + "}]":                        "OutOfcpu: the pod requests 2001m of cpu, and other pods have 2 of the node's 4",
		"initContainers: [{" + cpu("2") + "}], containers: [{" + cpu("2") + "}]":          "",
		"initContainers: [{restartPolicy: Always, " + cpu("1") + "}, {" + cpu("2") + "}]": "OutOfcpu: the pod requests 3 of cpu, and other pods have 2 of the node's 4",
		"initContainers: [{" + cpu("2") + "}, {restartPolicy: Always, " + cpu("1") + "}]": "",
		"overhead: {cpu: 1}, containers: [{" + cpu("2") + "}]":                            "OutOfcpu: the pod requests 3 of cpu, and other pods have 2 of the node's 4",
		cpu("5") + ", containers: [{" + cpu("1") + "}]":                                   "OutOfcpu: the pod requests 5 of cpu, and the node has only 4 for pods",
		"containers: [{resources: {requests: {memory: 1}}}]":                              "OutOfmemory: the pod requests 1 of memory, and other pods have 2Gi of the node's 1Gi",
		"containers: [{resources: {requests: {hugepages-1Gi: 1Gi}}}]":                     "OutOfhugepages-1Gi: the pod requests 1Gi of hugepages-1Gi, and the node has only 0 for pods",
		"containers: [{resources: {requests: {example.com/card: 1, memory: 0}}}]":         "",
	} {
		capacity := allocatable.NewCapacity(parse[corev1.ResourceList](t, "cpu: 4, memory: 1Gi, pods: 2"))
		capacity.Take(parse[corev1.ResourceList](t, "cpu: 2, memory: 2Gi, pods: 1"))
		requests := allocatable.Requests(&corev1.Pod{Spec: parse[corev1.PodSpec](t, spec)})
		got := ""
		if shortage := capacity.Lacks(requests); shortage != nil {
			got = shortage.Reason() + ": " + shortage.Error()
		}
		if got != want {
			t.Errorf("%s:\n got %s\nwant %s", spec, got, want)
		}
		capacity.Take(requests)
		if reason := capacity.Lacks(requests).Reason(); reason != "OutOfpods" {
			t.Errorf("%s: a third pod gets %s", spec, reason)
		}
	}
}

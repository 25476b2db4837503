package confine

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"sigs.k8s.io/yaml"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/lifecycle"
)

func TestLimits(t *testing.T) {
	machine := corev1.ResourceList{corev1.ResourceMemory: resource.MustParse("1000"), "hugepages-2Mi": resource.MustParse("1Gi")}
	// Each is "shares quota memory pages": the pod's, and then each container's with its score.
	for spec, want := range map[string]string{
		`containers: [{}]`: "2 0 0 0, 2 0 0 0 1000",
		`containers: [{resources: {limits: {cpu: 1, memory: 100, hugepages-2Mi: 2Mi}}}]`:                                      "1024 100000 100 2097152, 1024 100000 100 2097152 -997",
		`containers: [{resources: {limits: {cpu: 1m}}}]`:                                                                      "2 1000 0 0, 2 1000 0 0 999",
		`containers: [{resources: {requests: {memory: 1000}}}]`:                                                               "2 0 0 0, 2 0 0 0 3",
		`containers: [{resources: {requests: {cpu: 0}, limits: {cpu: 1e18, memory: 1e30}}}]`:                                  "2 104857600000 9223372036854775807 0, 2 104857600000 9223372036854775807 0 3",
		`priority: 2000001000, containers: [{}]`:                                                                              "2 0 0 0, 2 0 0 0 -997",
		`overhead: {cpu: 1, memory: 5}, containers: [{resources: {limits: {memory: 100}}}]`:                                   "1024 0 105 0, 2 0 100 0 900",
		`containers: [{name: a, resources: {limits: {cpu: 1, memory: 100}}}, {resources: {limits: {memory: 50}}}]`:            "1024 0 150 0, 1024 100000 100 0 900, 2 0 50 0 950",
		`initContainers: [{name: s, restartPolicy: Always}], containers: [{resources: {limits: {memory: 200}}}]`:              "2 0 0 0, 2 0 0 0 800, 2 0 200 0 800",
		`resources: {requests: {memory: 300}, limits: {memory: 400}}, containers: [{resources: {limits: {memory: 100}}}, {}]`: "2 0 400 0, 2 0 100 0 800, 2 0 400 0 900",
	} {
		pod := new(corev1.Pod)
		if err := yaml.UnmarshalStrict([]byte("{"+spec+"}"), &pod.Spec); err != nil {
			t.Fatal(err)
		}
		podspec.Default(pod)
		whole := podLimits(pod, machine)
		all := []string{fmt.Sprint(whole.Shares, whole.Quota, whole.Memory, whole.HugePages[2<<20])}
		for c := range lifecycle.Containers(pod) {
			r := containerLimits(pod, c, machine)
			all = append(all, fmt.Sprint(r.CpuShares, r.CpuQuota, r.MemoryLimitInBytes, r.HugepageLimits[0].Limit, r.OomScoreAdj))
		}
		if got := strings.Join(all, ", "); got != want {
			t.Errorf("%s:\n got %s\nwant %s", spec, got, want)
		}
	}
}

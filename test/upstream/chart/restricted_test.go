package chart_test

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/fusepod"
)

// restrictDefault has the default namespace enforce Pod Security's "restricted".
func (c *cluster) restrictDefault(t *testing.T) {
	c.apply(t, "---\n{apiVersion: v1, kind: Namespace, metadata: {name: default, labels: {pod-security.kubernetes.io/enforce: restricted}}}")
	var admin corev1.Pod
	check(t, yaml.Unmarshal([]byte(fusepod.Pod("admin", fusepod.Containers(fusepod.Container("main", "true", fusepod.Limit,
		"securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL], add: [SYS_ADMIN]}}")))), &admin))
	testbed.Eventually(t, func() error {
		_, err := c.CoreV1().Pods("default").Create(t.Context(), &admin, metav1.CreateOptions{DryRun: []string{metav1.DryRunAll}})
		if err == nil {
			return lacking("it was admitted", "violates PodSecurity")
		}
		return lacking(err.Error(), "violates PodSecurity", "SYS_ADMIN")
	})
}

func TestRestrictedAdmitsThePodsThatMountFUSE(t *testing.T) {
	c := startCluster(t)
	c.apply(t, "---\n{apiVersion: v1, kind: ServiceAccount, metadata: {name: default}}")
	c.restrictDefault(t)
	pods := []string{readExample("fuse/s3.yaml")}
	for _, program := range fusepod.Programs {
		pods = append(pods, program.Pod())
	}
	c.apply(t, strings.Join(pods, ""))
	testbed.WantEqual(t, "the pods", len(must(c.CoreV1().Pods("default").List(t.Context(), metav1.ListOptions{})).Items), len(pods))
}

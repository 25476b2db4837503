// Package resources_test runs the berth binary with pods that ask for CPU and memory.
// Admission needs no cgroups. All that does is tested in the guest.
package resources_test

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// idle is a script that runs until it is told to stop.
const idle = `trap 'exit 0' TERM; sleep 9999 & wait`

// container returns one that runs a script with those resources, in YAML's flow style.
func container(name, script, resources string, fields ...string) string {
	own := fmt.Sprintf("name: %s, image: %q, command: [sh, -ec, %q], resources: {%s}", name, berthnode.Image, script, resources)
	return "{" + strings.Join(append([]string{own}, fields...), ", ") + "}"
}

// pod returns a document for a pod with those fields in its spec.
func pod(name string, spec ...string) string {
	return fmt.Sprintf("---\n{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {%s}}\n", name, strings.Join(spec, ", "))
}

// only returns the field for a pod's one container, which idles and is called main.
func only(resources string, fields ...string) string {
	return "containers: [" + container("main", idle, resources, fields...) + "]"
}

func submit(b *berthnode.Berth, manifests string) { b.MustWith(manifests, "apply", "-f", "-") }

func running(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodRunning && pod.Status.Reason == "" && pod.Status.ContainerStatuses[0].Ready
}

func waitingFor(reason string) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool {
		return pod.Status.Phase == corev1.PodPending && pod.Status.Reason == reason
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s:\n got %#v\nwant %#v", what, got, want)
	}
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is not in:\n%s", part, text)
		}
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

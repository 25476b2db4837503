// Package fuse_test runs real FUSE programs in pods that have no privilege, on a standalone node.
package fuse_test

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/usage"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/internal/testbed/fusepod"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func start(t *testing.T, flags ...string) *berthnode.Berth {
	return berthnode.New(t).Start(append(flags, "--image-archive", testbed.Built(t, "fuse.tar"))...)
}

// beside runs a subtest beside others, on a node that they share.
func beside(t *testing.T, node *berthnode.Berth, name string, test func(*testing.T, *berthnode.Berth)) {
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		test(t, node.For(t))
	})
}

// idlePod has one container, main, with the limit and those fields.
func idlePod(name string, fields ...string) string {
	return fusepod.Pod(name, fusepod.Containers(fusepod.Container("main", fusepod.Idle, append(fields, fusepod.Limit)...)))
}

// run returns all that a script prints in a container, and its exit status.
func run(b *berthnode.Berth, pod, container, script string) string {
	result := b.Run("", "exec", pod, "-c", container, "--", "sh", "-ec", script)
	return fmt.Sprintf("%s%sstatus %d", result.Stdout, result.Stderr, result.Status)
}

func lacking(text string, parts ...string) error {
	for _, part := range parts {
		if !strings.Contains(text, part) {
			return fmt.Errorf("%q is not in:\n%s", part, text)
		}
	}
	return nil
}

func contains(t *testing.T, text string, parts ...string) {
	t.Helper()
	if err := lacking(text, parts...); err != nil {
		t.Error(err)
	}
}

func ended(pod *corev1.Pod) bool {
	return pod.Status.Phase == corev1.PodSucceeded || pod.Status.Phase == corev1.PodFailed
}

// awaitMounts waits until berth who lists exactly those mounts for a pod, each as "container path daemon".
func awaitMounts(t *testing.T, b *berthnode.Berth, pod string, want ...string) {
	t.Helper()
	testbed.Eventually(t, func() error {
		var got []string
		for _, h := range berthnode.Items[usage.Holding](b, "who") {
			if h.Kind == usage.FUSE && h.Pod == pod {
				got = append(got, fmt.Sprint(h.Container, " ", h.Path, " ", h.Daemon))
			}
		}
		if fmt.Sprint(got) != fmt.Sprint(want) {
			return fmt.Errorf("the mounts are %q, want %q", got, want)
		}
		return nil
	})
}

// Package node_test runs the berth binary on one machine, with real containers,
// loop devices and FUSE.
package node_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/procfs"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestMain(m *testing.M) { testbed.Main(m) }

// idle is a script that runs until it is told to stop.
const idle = `trap 'exit 0' TERM; sleep 9999 & wait`

// container returns a container that runs a script, in YAML's flow style.
func container(name, script string, fields ...string) string {
	own := fmt.Sprintf("name: %s, image: %q, command: [sh, -ec, %q]", name, berthnode.Image, script)
	return "{" + strings.Join(append([]string{own}, fields...), ", ") + "}"
}

// pod returns a document for a pod with those fields in its spec.
func pod(name string, spec ...string) string {
	return fmt.Sprintf("---\n{apiVersion: v1, kind: Pod, metadata: {name: %s}, spec: {%s}}\n", name, strings.Join(spec, ", "))
}

// only returns the field for a pod's one container, which is called main.
func only(script string, fields ...string) string {
	return "containers: [" + container("main", script, fields...) + "]"
}

// claim returns a document for a claim, with those further fields in its spec.
func claim(name, size string, spec ...string) string {
	spec = append(spec, "accessModes: [ReadWriteOnce], resources: {requests: {storage: "+size+"}}")
	return fmt.Sprintf("---\n{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: %s}, spec: {%s}}\n", name, strings.Join(spec, ", "))
}

// usingClaim returns a document for a pod that runs a script with the claim at /data.
func usingClaim(name, claim, script string, spec ...string) string {
	volumes := "volumes: [{name: data, persistentVolumeClaim: {claimName: " + claim + "}}]"
	return pod(name, append(spec, volumes, only(script, "volumeMounts: [{name: data, mountPath: /data}]"))...)
}

const (
	once = "restartPolicy: Never"
	fuse = "resources: {limits: {berth.io/fuse: 1}}"
)

func example(name string) string { return filepath.Join(testbed.Checkout(), "examples", name) }

// run returns the arguments of a berth run that needs no network.
func run(t *testing.T, args ...string) []string {
	return append([]string{"run", "--network", "none", "--image-archive", testbed.Built(t, "example.tar")}, args...)
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, path, content string) string {
	t.Helper()
	check(t, os.WriteFile(path, []byte(content), 0o644))
	return path
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s:\n got %#v\nwant %#v", what, got, want)
	}
}

// lacking returns an error unless text has each of the parts.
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

// fails checks a command's status, and what it said on standard error.
func fails(t *testing.T, result berthnode.Result, status int, parts ...string) {
	t.Helper()
	if result.Status != status {
		t.Errorf("exit status %d, want %d:\n%s%s", result.Status, status, result.Stdout, result.Stderr)
	}
	contains(t, result.Stderr, parts...)
}

// eventuallyPrints repeats a command until its output has each of the parts.
func eventuallyPrints(t *testing.T, b *berthnode.Berth, args []string, parts ...string) {
	t.Helper()
	testbed.Eventually(t, func() error {
		result := b.Run("", args...)
		return lacking(result.Stdout+result.Stderr, parts...)
	})
}

// shared runs a subtest beside others, on a node that they share.
func shared(t *testing.T, node *berthnode.Berth, name string, test func(*testing.T, *berthnode.Berth)) {
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		test(t, node.For(t))
	})
}

func status(pod *corev1.Pod) corev1.ContainerStatus {
	if len(pod.Status.ContainerStatuses) == 0 {
		return corev1.ContainerStatus{}
	}
	return pod.Status.ContainerStatuses[0]
}

func waitingFor(reason string) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool {
		waiting := status(pod).State.Waiting
		return pod.Status.Reason == reason || waiting != nil && waiting.Reason == reason
	}
}

func inPhase(phase corev1.PodPhase) func(*corev1.Pod) bool {
	return func(pod *corev1.Pod) bool { return pod.Status.Phase == phase }
}

// processes returns those of the test bed whose arguments include word.
func processes(t *testing.T, word string) (pids []int) {
	t.Helper()
	all, err := procfs.AllProcs()
	check(t, err)
	for _, p := range all {
		if argv, _ := p.CmdLine(); slices.Contains(argv, word) {
			pids = append(pids, p.PID)
		}
	}
	return pids
}

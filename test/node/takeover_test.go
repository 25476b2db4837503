package node_test

import (
	"bytes"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/testbed/berthnode"
)

// leaveUpstreamPod runs a pod in the runtime as upstream's kubelet would from that directory.
func leaveUpstreamPod(t *testing.T, endpoint, kubeletDir, uid string) (remove func()) {
	conn, err := socket.GRPC(endpoint)
	check(t, err)
	t.Cleanup(func() { conn.Close() })
	runtime, dir := runtimeapi.NewRuntimeServiceClient(conn), filepath.Join(kubeletDir, "pods", uid)
	check(t, os.MkdirAll(dir, 0o750))
	labels := map[string]string{"io.kubernetes.pod.name": "db", "io.kubernetes.pod.namespace": "shop", "io.kubernetes.pod.uid": uid}
	namespaces := &runtimeapi.NamespaceOption{Pid: runtimeapi.NamespaceMode_CONTAINER}
	config := &runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Name: "db", Namespace: "shop", Uid: uid}, Labels: labels,
		Linux: &runtimeapi.LinuxPodSandboxConfig{SecurityContext: &runtimeapi.LinuxSandboxSecurityContext{NamespaceOptions: namespaces}},
	}
	sandbox, err := runtime.RunPodSandbox(t.Context(), &runtimeapi.RunPodSandboxRequest{Config: config})
	check(t, err)
	made, err := runtime.CreateContainer(t.Context(), &runtimeapi.CreateContainerRequest{PodSandboxId: sandbox.PodSandboxId, SandboxConfig: config, Config: &runtimeapi.ContainerConfig{
		Metadata: &runtimeapi.ContainerMetadata{Name: "main"}, Labels: labels, Image: &runtimeapi.ImageSpec{Image: berthnode.Image}, Command: []string{"sleep", "1d"},
		Mounts: []*runtimeapi.Mount{{ContainerPath: "/etc/hosts", HostPath: write(t, filepath.Join(dir, "etc-hosts"), "")}},
		Linux:  &runtimeapi.LinuxContainerConfig{SecurityContext: &runtimeapi.LinuxContainerSecurityContext{NamespaceOptions: namespaces}},
	}})
	check(t, err)
	_, err = runtime.StartContainer(t.Context(), &runtimeapi.StartContainerRequest{ContainerId: made.ContainerId})
	check(t, err)
	return func() {
		_, err := runtime.RemovePodSandbox(t.Context(), &runtimeapi.RemovePodSandboxRequest{PodSandboxId: sandbox.PodSandboxId})
		check(t, err)
	}
}

// tryJoining starts a node, and stops it if it gets as far as calling the API server.
func tryJoining(t *testing.T, b *berthnode.Berth, flags ...string) (called bool, stderr string) {
	calls := make(chan struct{}, 1)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		select {
		case calls <- struct{}{}:
		default:
		}
		w.WriteHeader(http.StatusServiceUnavailable)
	}))
	defer server.Close()
	kubeconfig := write(t, filepath.Join(t.TempDir(), "kubeconfig"), fmt.Sprintf(`{apiVersion: v1, kind: Config, current-context: c,
  clusters: [{name: c, cluster: {server: %q}}], users: [{name: c, user: {token: t}}], contexts: [{name: c, context: {cluster: c, user: c}}]}`, server.URL))
	var output bytes.Buffer
	node := b.Command(append([]string{"node", "--root=" + t.TempDir(), "--kubeconfig=" + kubeconfig}, flags...)...)
	node.Stderr = &output
	check(t, node.Start())
	ended := make(chan struct{})
	go func() { _ = node.Wait(); close(ended) }() // Its output says how it ended.
	select {
	case <-ended:
		return len(calls) > 0, output.String()
	case <-calls:
		check(t, node.Process.Signal(syscall.SIGKILL))
		<-ended
		return true, output.String()
	}
}

func TestANodeRefusesToStartOverTheRunningPodsOfAnotherKubelet(t *testing.T) {
	const uid = "0b9c6f52-3f0e-4c57-9a51-5f2c7f0d1e11"
	b, dir := berthnode.New(t).Start(), t.TempDir() // This node only supplies the runtime.
	endpoint := filepath.Join(b.Root, "containerd", "containerd.sock")
	remove := leaveUpstreamPod(t, endpoint, dir, uid)
	ownRuntime, thatRuntime := []string{"--kubelet-dir=" + dir, "--network=none"}, []string{"--kubelet-dir=" + t.TempDir(), "--cri-socket=" + endpoint}
	for pod, flags := range map[string][]string{uid: ownRuntime, "shop/db": thatRuntime} {
		called, stderr := tryJoining(t, b, flags...)
		equal(t, "whether it called the API server", called, false)
		contains(t, stderr, "another kubelet's pods are still running", pod, "drain the node")
	}
	if !t.Failed() { // One that does not refuse would run for ever.
		fails(t, b.Run("", append([]string{"node", "--root=" + t.TempDir()}, ownRuntime...)...), 1, "another kubelet's pods are still running")
	}
	_, err := os.Stat(filepath.Join(dir, "pods", uid, "etc-hosts"))
	check(t, err)

	remove()
	for _, flags := range [][]string{ownRuntime, thatRuntime} {
		if called, stderr := tryJoining(t, b, flags...); !called {
			t.Errorf("with the pod stopped, berth says: %s", stderr)
		}
	}
}

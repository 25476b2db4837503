//go:build root

package containerd_test

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/containerd"
	"berth.io/berth/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestAStopRemovesWhatContainerdLost(t *testing.T) {
	top := t.TempDir()
	daemon := must(containerd.Start(t.Context(), containerd.Config{Dir: filepath.Join(top, "c"), Network: containerd.None, Log: slog.Default()}))
	pid := strings.TrimSpace(testbed.Command(t, "pgrep", "--exact", "containerd"))
	shim := exec.Command("nsenter", "--mount", "--target", pid, "bash", "-c", "exec -a containerd-shim-runc-v2 sleep 1d")
	unstarted := exec.Command("bash", "-c", "exec -a /run/containerd/bin/crun.real sleep 1d")
	unstarted.Env = strings.Split(string(must(os.ReadFile("/proc/"+pid+"/environ"))), "\x00")
	network := filepath.Join(daemon.Dir, "state", "lost-netns")
	if err := errors.Join(shim.Start(), unstarted.Start(), os.WriteFile(network, nil, 0o600), unix.Mount("/proc/self/ns/net", network, "", unix.MS_BIND, "")); err != nil {
		t.Fatal(err)
	}
	for _, name := range []string{"^containerd-shim", "^/run/containerd/bin"} {
		testbed.Eventually(t, func() error { return exec.Command("pgrep", "--full", name).Run() })
	}
	if err := daemon.Stop(); err != nil {
		t.Error(err)
	}
	testbed.AssertNoLeaks(t, top)
	for _, lost := range []*exec.Cmd{shim, unstarted} {
		_ = lost.Process.Kill() // It has ended, unless the test failed.
		_ = lost.Wait()
	}
}

func TestAStopLeavesRunningPodsTheirBridge(t *testing.T) {
	ctx, top := t.Context(), t.TempDir()
	// Under systemd every mount is shared, so the directory gets none of its own.
	if err := errors.Join(unix.Mount(top, top, "", unix.MS_BIND, ""), unix.Mount("", top, "", unix.MS_SHARED, "")); err != nil {
		t.Fatal(err)
	}
	config := containerd.Config{Dir: filepath.Join(top, "c"), Network: containerd.Bridge, Log: slog.Default()}
	daemon := must(containerd.Start(ctx, config))
	conn := must(socket.GRPC(daemon.Socket()))
	defer conn.Close()
	cri := runtimeapi.NewRuntimeServiceClient(conn)
	sandbox := must(cri.RunPodSandbox(ctx, &runtimeapi.RunPodSandboxRequest{Config: &runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Name: "p", Namespace: "n", Uid: "u"},
	}})).PodSandboxId

	if daemon.Stop() == nil {
		t.Error("the stop succeeded while a pod ran")
	}
	bridge, _ := config.Bridge()
	if _, err := net.InterfaceByName(bridge); err != nil {
		t.Errorf("the pod has lost %s: %v", bridge, err)
	}

	daemon = must(containerd.Start(ctx, config))
	must(cri.RemovePodSandbox(ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: sandbox}, grpc.WaitForReady(true)))
	if err := errors.Join(daemon.Stop(), unix.Unmount(top, unix.MNT_DETACH)); err != nil {
		t.Error(err)
	}
	testbed.AssertNoLeaks(t, top)
}

func TestAContainerRunsInOurOwnCgroups(t *testing.T) {
	for _, network := range []containerd.Network{containerd.None, containerd.Bridge} {
		t.Run(string(network), func(t *testing.T) {
			ctx, top := t.Context(), t.TempDir()
			dir := filepath.Join(top, strings.Repeat("a long, odd: name ", 8))
			daemon := must(containerd.Start(ctx, containerd.Config{Dir: dir, Network: network, Log: slog.Default()}))
			defer func() {
				if err := daemon.Stop(); err != nil {
					t.Error(err)
				}
				testbed.AssertNoLeaks(t, top)
			}()
			if err := daemon.Import(ctx, testbed.Built(t, "example.tar")); err != nil {
				t.Fatal(err)
			}
			conn := must(socket.GRPC(daemon.Socket()))
			defer conn.Close()
			cri := runtimeapi.NewRuntimeServiceClient(conn)

			id, remove := runContainer(t, cri)
			defer remove()
			got := must(cri.ExecSync(ctx, &runtimeapi.ExecSyncRequest{ContainerId: id, Cmd: []string{"cat", "/proc/1/cgroup"}}))
			if want := must(os.ReadFile("/proc/self/cgroup")); string(got.Stdout) != string(want) {
				t.Errorf("the container's cgroups are\n%s%s\nwant ours:\n%s", got.Stdout, got.Stderr, want)
			}
		})
	}
}

func runContainer(t *testing.T, cri runtimeapi.RuntimeServiceClient) (id string, remove func()) {
	ctx := t.Context()
	own := &runtimeapi.NamespaceOption{Pid: runtimeapi.NamespaceMode_CONTAINER}
	pod := &runtimeapi.PodSandboxConfig{
		Metadata:     &runtimeapi.PodSandboxMetadata{Name: "p", Namespace: "n", Uid: "u"},
		PortMappings: []*runtimeapi.PortMapping{{ContainerPort: 80, HostPort: 8080}},
		Linux:        &runtimeapi.LinuxPodSandboxConfig{SecurityContext: &runtimeapi.LinuxSandboxSecurityContext{NamespaceOptions: own}},
	}
	sandbox := must(cri.RunPodSandbox(ctx, &runtimeapi.RunPodSandboxRequest{Config: pod})).PodSandboxId
	id = must(cri.CreateContainer(ctx, &runtimeapi.CreateContainerRequest{
		PodSandboxId: sandbox, SandboxConfig: pod,
		Config: &runtimeapi.ContainerConfig{
			Metadata: &runtimeapi.ContainerMetadata{Name: "c"},
			Image:    &runtimeapi.ImageSpec{Image: "localhost/berth-example:1"},
			Command:  []string{"sleep", "1000"},
			Linux:    &runtimeapi.LinuxContainerConfig{SecurityContext: &runtimeapi.LinuxContainerSecurityContext{NamespaceOptions: own}},
		},
	})).ContainerId
	must(cri.StartContainer(ctx, &runtimeapi.StartContainerRequest{ContainerId: id}))
	return id, func() { must(cri.RemovePodSandbox(ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: sandbox})) }
}

func TestAContainerdThatRestartsOnAFullDiskHidesNoContainer(t *testing.T) {
	ctx, top := t.Context(), t.TempDir()
	disk := testbed.NewDisk(t, 256<<20)
	testbed.Command(t, "mkfs.ext4", "-q", "-m0", disk.Path)
	testbed.Command(t, "mount", disk.Path, top)
	defer testbed.Command(t, "umount", top)
	daemon := must(containerd.Start(ctx, containerd.Config{Dir: filepath.Join(top, "c"), Network: containerd.None, Log: slog.Default()}))
	supervising, stop := context.WithCancel(ctx)
	var supervisor sync.WaitGroup
	supervisor.Go(func() { daemon.Supervise(supervising) })
	defer func() {
		stop()
		supervisor.Wait()
		if err := daemon.Stop(); err != nil {
			t.Error(err)
		}
	}()
	if err := daemon.Import(ctx, testbed.Built(t, "example.tar")); err != nil {
		t.Fatal(err)
	}
	conn := must(socket.GRPC(daemon.Socket()))
	defer conn.Close()
	cri := runtimeapi.NewRuntimeServiceClient(conn)
	_, remove := runContainer(t, cri)
	defer remove()
	list := func() error {
		reply, err := cri.ListContainers(ctx, new(runtimeapi.ListContainersRequest))
		if err == nil && len(reply.Containers) != 1 {
			t.Fatalf("containerd lists %v", reply.Containers)
		}
		return err
	}

	ballast := must(os.Create(filepath.Join(top, "ballast")))
	testbed.Fill(t, ballast, 256<<20)
	testbed.Command(t, "kill", "-KILL", strings.TrimSpace(testbed.Command(t, "pgrep", "--exact", "containerd")))
	for end := time.Now().Add(3 * time.Second); time.Now().Before(end); time.Sleep(10 * time.Millisecond) {
		_ = list() // It may refuse, but must not lie.
	}
	if err := errors.Join(ballast.Close(), os.Remove(ballast.Name())); err != nil {
		t.Fatal(err)
	}
	testbed.Eventually(t, list)
}

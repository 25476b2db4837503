//go:build root

package containerd_test

import (
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/containerd"
	"berth.io/berth/internal/testbed"
)

// node is a containerd that a test starts again and again on one directory.
type node struct {
	*testing.T
	containerd.Config
	daemon *containerd.Daemon
	cri    runtimeapi.RuntimeServiceClient
}

func newNode(t *testing.T, config containerd.Config) *node {
	config.Dir, config.Log = filepath.Join(t.TempDir(), "c"), slog.Default()
	n := &node{T: t, Config: config}
	n.start()
	conn := must(socket.GRPC(n.daemon.Socket()))
	n.cri = runtimeapi.NewRuntimeServiceClient(conn)
	t.Cleanup(func() { testbed.Check(t, conn.Close(), n.daemon.Stop()) })
	return n
}

// start returns containerd's process id.
func (n *node) start() string {
	n.daemon = must(containerd.Start(n.Context(), n.Config))
	return strings.TrimSpace(testbed.Command(n.T, "pgrep", "--newest", "--exact", "containerd"))
}

func (n *node) runSandbox(name, handler string) (id string, _ error) {
	reply, err := n.cri.RunPodSandbox(n.Context(), &runtimeapi.RunPodSandboxRequest{RuntimeHandler: handler, Config: &runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Name: name, Namespace: "n", Uid: name},
	}}, grpc.WaitForReady(true))
	return reply.GetPodSandboxId(), err
}

// address is empty unless the sandbox is running.
func (n *node) address(id string) string {
	status := must(n.cri.PodSandboxStatus(n.Context(), &runtimeapi.PodSandboxStatusRequest{PodSandboxId: id}, grpc.WaitForReady(true))).Status
	if status.State != runtimeapi.PodSandboxState_SANDBOX_READY {
		return ""
	}
	return status.GetNetwork().GetIp()
}

func (n *node) remove(ids ...string) {
	for _, id := range ids {
		must(n.cri.RemovePodSandbox(n.Context(), &runtimeapi.RemovePodSandboxRequest{PodSandboxId: id}, grpc.WaitForReady(true)))
	}
}

// cover hides a directory of the machine's from the test.
func cover(t *testing.T, dir string) {
	testbed.Check(t, unix.Mount("tmpfs", dir, "tmpfs", 0, ""))
	t.Cleanup(func() { testbed.Check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
}

func TestMountsUnderRunPropagateBothWays(t *testing.T) {
	cover(t, "/run")
	testbed.Check(t, unix.Mount("", "/run", "", unix.MS_SHARED, ""), os.Mkdir("/run/in", 0o755), os.Mkdir("/run/out", 0o755))
	pid := newNode(t, containerd.Config{Network: containerd.None}).start()

	testbed.Command(t, "sh", "-ec", "mount -t tmpfs x /run/in; touch /run/in/file")
	testbed.Command(t, "nsenter", "--mount", "--target", pid, "sh", "-ec", "mount -t tmpfs x /run/out; cp /run/in/file /run/out")
	testbed.WantEqual(t, "containerd's mount shows on the machine", files.Exists("/run/out/file"), true)
	testbed.WantEqual(t, "the machine's /run/containerd", len(must(files.Names("/run/containerd"))), 0)
}

func TestAnAddOnThatComesLateDelegatesToTheDistributionsPlugins(t *testing.T) {
	for version, dir := range map[string]string{"the machine's": "/usr/bin", "2": filepath.Dir(testbed.Built(t, "tools/containerd2/containerd"))} {
		t.Run(version, func(t *testing.T) {
			t.Setenv("PATH", dir+":"+os.Getenv("PATH"))
			cover(t, "/opt")
			cover(t, "/run")
			n := newNode(t, containerd.Config{Network: containerd.Machine, CNIConfig: "/opt/net.d"})
			supervise := testbed.Background(t, n.daemon.Supervise)
			testbed.Check(t,
				os.MkdirAll("/opt/cni/bin", 0o755),
				os.WriteFile("/opt/cni/bin/add-on", []byte("#!/bin/sh\necho $CNI_NETNS >/opt/netns\nexec \"$CNI_PATH/ptp\"\n"), 0o755),
				os.WriteFile("/opt/net.d/10.conflist", []byte(`{"cniVersion": "1.0.0", "name": "cluster", "plugins": [
					{"type": "add-on", "ipam": {"type": "host-local", "subnet": "10.77.0.0/24", "dataDir": "/opt/addresses"}}, {"type": "portmap"}]}`), 0o644),
			)
			var id string
			testbed.Eventually(t, func() (err error) {
				if !files.Exists(n.Dir, "cni-plugins", "add-on") {
					return os.ErrNotExist
				}
				id, err = n.runSandbox("p", "")
				return err
			})
			supervise()
			netns, address := files.Text("/opt/netns"), n.address(id)
			testbed.WantEqual(t, "the namespace's directory", filepath.Dir(netns), "/var/run/netns")
			if seen := testbed.Command(t, "nsenter", "--net="+netns, "ip", "address"); !strings.Contains(seen, " "+address+"/24") {
				t.Errorf("from the machine, the pod at %q has:\n%s", address, seen)
			}

			n.CNIConfig = "/opt/net.d/."
			n.start()
			testbed.WantEqual(t, "the address under another containerd", n.address(id), address)
			n.remove(id)
			testbed.WantEqual(t, "the namespace outlives its pod", files.Exists(netns), false)

			must(n.runSandbox("lost", ""))
			testbed.Check(t, containerd.Kill(n.Dir))
			testbed.Eventually(t, n.daemon.Stop) // It fails until the sandbox has been reaped.
			testbed.WantEqual(t, "the namespaces after a stop", len(must(files.Names("/var/run/netns"))), 0)
			n.start()
		})
	}
}

func TestAChangeReachesAnAdoptedContainerd(t *testing.T) {
	n := newNode(t, containerd.Config{Network: containerd.Bridge, Subnet: netip.MustParsePrefix("10.88.1.0/24")})
	old, pid := must(n.runSandbox("old", "runc")), n.start()
	testbed.WantEqual(t, "containerd, with no change", n.start(), pid)
	restarts := func(change string) {
		t.Helper()
		last := pid
		if pid = n.start(); pid == last {
			t.Errorf("containerd was not restarted for %s", change)
		}
		testbed.WantEqual(t, "the first pod's address", n.address(old), "10.88.1.2")
	}

	_, err := n.runSandbox("early", "other")
	testbed.WantError(t, err, `no runtime for "other"`)
	program := filepath.Join(t.TempDir(), `a "runtime" $x`)
	testbed.Check(t, os.WriteFile(program, []byte("#!/bin/sh\necho \"$@\" >>\"$0.calls\"\nexec crun \"$@\"\n"), 0o755))
	n.Handlers = map[string]string{"other": program}
	restarts("a handler")
	handled := must(n.runSandbox("handled", "other"))

	n.Handlers, n.Subnet = nil, netip.MustParsePrefix("10.88.2.0/24")
	restarts("a subnet")
	moved := must(n.runSandbox("moved", ""))
	testbed.WantEqual(t, "a new pod's address", n.address(moved), "10.88.2.2")
	if route := testbed.Command(t, "ip", "route", "get", "10.88.1.2"); !strings.Contains(route, "dev berth") {
		t.Errorf("the route to the first pod is %s", route)
	}

	t.Setenv("NO_PROXY", "registry.example")
	restarts("a proxy")
	n.remove(handled, moved)

	n.Network = containerd.None
	restarts("no network")
	n.remove(old)
	n.Network = containerd.Bridge
	n.start()
	if rules := testbed.Command(t, "iptables", "-t", "nat", "-S"); strings.Contains(rules, old) {
		t.Errorf("the first pod has left rules:\n%s", rules)
	}
	if calls := files.Text(program + ".calls"); !strings.Contains(calls, "delete "+handled) || strings.Contains(calls, moved) {
		t.Errorf("the handler's runtime, which ran only %s, was called with:\n%s", handled, calls)
	}
}

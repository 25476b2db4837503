//go:build conformance

package conformance

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/joined"
)

// startCluster joins two nodes, with routes to each other's pods and a registry to pull from.
func startCluster(t *testing.T) suite {
	hideTmp(t)
	cluster := joined.Start(t)
	registry, environment := serveImages(t)
	cluster.Join("node-a")
	cluster.Join("node-b")
	for _, node := range cluster.Nodes {
		pods := node.AwaitReady(t).Spec.PodCIDR
		for _, other := range cluster.Nodes {
			if other != node {
				testbed.Command(t, "ip", "-netns", other.Name, "route", "add", pods, "via", node.IP)
			}
		}
		hosts := filepath.Join(node.Dir, "root", "containerd", "certs.d", registry)
		must(t, os.MkdirAll(hosts, 0o700))
		must(t, os.WriteFile(filepath.Join(hosts, "hosts.toml"), fmt.Appendf(nil, "server = %q\n[host.%[1]q]\n", "http://"+registry), 0o600))
	}
	dummyLinks := exec.Command("ip", "link", "add", "trial", "type", "dummy").Run() == nil
	return suite{cluster, environment, exceptions(dummyLinks)}
}

// hideTmp gives the test bed a /tmp of its own, since the hostPath tests write there.
// What the run needs from the machine's stays in view.
func hideTmp(t *testing.T) {
	machines, err := os.Open("/tmp")
	must(t, err)
	defer machines.Close()
	must(t, unix.Mount("tmpfs", "/tmp", "tmpfs", 0, "mode=1777"))
	t.Cleanup(func() { must(t, unix.Unmount("/tmp", unix.MNT_DETACH)) })
	for _, dir := range []string{os.TempDir(), testbed.Checkout()} {
		if below, ok := strings.CutPrefix(dir, "/tmp/"); ok {
			must(t, os.MkdirAll(dir, 0o755))
			must(t, unix.Mount(fmt.Sprintf("/proc/self/fd/%d/%s", machines.Fd(), below), dir, "", unix.MS_BIND|unix.MS_REC, ""))
		}
	}
}

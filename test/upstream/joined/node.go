package joined

import (
	"fmt"
	"net/url"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/cluster/nodesync"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/test/upstream/controlplane"
)

// Here is each node's own directory, so that one Pool means other files and disks on each.
const Here = "/proc/self/cwd"

// Node is a machine with a network of its own, which runs berth node.
type Node struct {
	Name, IP string
	// Dir is what Here means on this node.
	Dir string
	// Process is the berth that was started last.
	*controlplane.Process

	cluster *Cluster
	flags   []string
	port    string
}

// Join starts a node with a bootstrap token and berthnode.Image, and returns at
// once. Flags are added to berth node's. When the test ends, the node must stop
// cleanly and pass berth check.
func (c *Cluster) Join(name string, flags ...string) *Node {
	c.t.Helper()
	return c.JoinIn(c.t.TempDir(), name, flags...)
}

// JoinIn is Join with a directory that the caller has prepared. berth's root is "root" in it.
func (c *Cluster) JoinIn(dir, name string, flags ...string) *Node {
	t := c.t
	t.Helper()
	config := c.Plane.Bearer(BootstrapToken)
	server, err := url.Parse(config.Host)
	must(t, err)
	config.Host, config.ServerName = "https://"+Gateway+":"+server.Port(), server.Hostname()
	n := &Node{Name: name, IP: fmt.Sprint("10.99.0.", 10+len(c.Nodes)), Dir: dir, cluster: c, port: server.Port()}
	n.flags = append([]string{
		"node", "--node-name=" + name, "--kubeconfig=" + controlplane.Kubeconfig(t, config),
		"--kubelet-dir=" + n.KubeletDir(), "--image-archive=" + testbed.Built(t, "example.tar"),
		"--min-free-disk=64Mi", // The tests' own disk may be more than 90% full.
	}, flags...)
	c.Nodes = append(c.Nodes, n)

	inside := "-netns " + name + " "
	ip(t, "netns add "+name, "link add "+name+" type veth peer name eth0 netns "+name, "link set "+name+" master "+lan+" up",
		inside+"link set lo up", inside+"address add "+n.IP+"/24 dev eth0", inside+"link set eth0 up", inside+"route add default via "+Gateway)
	t.Cleanup(func() {
		if out, err := n.Berth("check").CombinedOutput(); err != nil {
			t.Errorf("berth check on %s: %v\n%s", name, err, out)
		}
		ip(t, "link delete "+name, "netns delete "+name)
	})
	n.Start()
	return n
}

// KubeletDir returns the node's kubelet directory.
func (n *Node) KubeletDir() string { return filepath.Join(n.Dir, "kubelet") }

// Command returns a command that runs on the node.
func (n *Node) Command(program string, args ...string) *exec.Cmd {
	cmd := exec.Command("nsenter", slices.Concat([]string{"--net=/run/netns/" + n.Name, program}, args)...)
	cmd.Dir = n.Dir
	return cmd
}

// Berth returns a command of berth on the node's root.
func (n *Node) Berth(args ...string) *exec.Cmd {
	return n.Command(berthnode.Binary(n.cluster.t), slices.Concat(args, []string{"--root=" + filepath.Join(n.Dir, "root")})...)
}

// Start runs berth again, after Stop or Kill, with those further flags.
func (n *Node) Start(flags ...string) {
	t := n.cluster.t
	process := controlplane.Run(t, n.Berth(slices.Concat(n.cluster.NetworkFlags, n.flags, flags)...))
	n.Process = process
	t.Cleanup(func() {
		if n.Process != process {
			return
		}
		if status := process.Stop(); status != 0 || t.Failed() {
			t.Errorf("berth on %s ended with %d:\n%s", n.Name, status, process.Log())
		}
	})
}

// AwaitReady returns the Node once pods can be scheduled there.
func (n *Node) AwaitReady(t testing.TB) (node *corev1.Node) {
	t.Helper()
	testbed.Eventually(t, func() (err error) {
		if node, err = n.cluster.API.Nodes.Get(t.Context(), n.Name); err != nil {
			return fmt.Errorf("%w; berth logs:\n%s", err, n.Log())
		}
		ready := func(c corev1.NodeCondition) bool {
			return c.Type == corev1.NodeReady && c.Status == corev1.ConditionTrue
		}
		repels := func(taint corev1.Taint) bool { return taint.Effect != corev1.TaintEffectPreferNoSchedule }
		if !slices.ContainsFunc(node.Status.Conditions, ready) || slices.ContainsFunc(node.Spec.Taints, repels) {
			return fmt.Errorf("%s has the conditions %v and the taints %v; berth logs:\n%s", n.Name, node.Status.Conditions, node.Spec.Taints, n.Log())
		}
		return nil
	})
	return node
}

// Cut keeps the node from the API server, until the function that it returns is called.
func (n *Node) Cut(t testing.TB) (repair func()) {
	t.Helper()
	return n.block(t, n.port, "REJECT", "--reject-with", "tcp-reset")
}

// Stall is Cut with no answer, so that the node's calls hang.
func (n *Node) Stall(t testing.TB) (repair func()) {
	t.Helper()
	return n.block(t, n.port, "DROP")
}

// CutMoves keeps the node from sending volumes to others, until the function that it returns is called.
func (n *Node) CutMoves(t testing.TB) (repair func()) {
	t.Helper()
	return n.block(t, strings.TrimPrefix(nodesync.DefaultMoveAddress, ":"), "REJECT", "--reject-with", "tcp-reset")
}

func (n *Node) block(t testing.TB, port string, target ...string) (repair func()) {
	t.Helper()
	rule := func(verb string) {
		// Both ways, or an open watch would bring one more event. The resets themselves get through.
		for chain, match := range map[string]string{"OUTPUT": "--dport", "INPUT": "--sport"} {
			args := append([]string{verb, chain, "-p", "tcp", match, port, "!", "--tcp-flags", "RST", "RST", "-j"}, target...)
			if out, err := n.Command("iptables", args...).CombinedOutput(); err != nil {
				t.Fatalf("iptables: %v\n%s", err, out)
			}
		}
	}
	rule("--append")
	return sync.OnceFunc(func() { rule("--delete") })
}

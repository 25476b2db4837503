package joined_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/test/upstream/joined"
)

const (
	idle          = `containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE']}]`
	clusterPrefix = "10.77.0."
)

// newNetworkScene has one node, and an /etc and /opt whose changes stay in the test's mount namespace.
func newNetworkScene(t *testing.T, networkFlags ...string) *scene {
	mount := func(kind, target, options string) {
		if err := unix.Mount(kind, target, kind, 0, options); err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = unix.Unmount(target, unix.MNT_DETACH) }) // The test bed reports one that stays.
	}
	mount("tmpfs", "/opt", "")
	must(0, os.Mkdir("/opt/upper", 0o755))
	must(0, os.Mkdir("/opt/work", 0o755))
	mount("overlay", "/etc", "lowerdir=/etc,upperdir=/opt/upper,workdir=/opt/work")
	must(0, os.RemoveAll("/etc/cni"))

	c := joined.Start(t)
	c.NetworkFlags = networkFlags
	node := c.Join("node-a")
	return (&stage{Cluster: c, root: t, a: node, b: node}).newScene(t)
}

// installNetwork does what an add-on would. Its plugin needs the distribution's host-local.
func (s *scene) installNetwork() {
	s.check(os.MkdirAll("/opt/cni/bin", 0o755))
	s.check(os.MkdirAll("/etc/cni/net.d", 0o755))
	s.check(os.WriteFile("/opt/cni/bin/add-on", []byte("#!/bin/sh\nexec \"$CNI_PATH/ptp\"\n"), 0o755))
	s.write("/etc/cni/net.d/draft", `{"cniVersion": "1.0.0", "name": "cluster", "plugins": [{"type": "add-on",
  "ipam": {"type": "host-local", "subnet": "`+clusterPrefix+`0/24", "dataDir": "/opt/addresses"}}]}`)
	s.check(os.Rename("/etc/cni/net.d/draft", "/etc/cni/net.d/10-cluster.conflist"))
}

func (s *scene) awaitCondition(kind corev1.NodeConditionType, status corev1.ConditionStatus, words ...string) {
	s.Helper()
	s.eventually(func() error {
		node, err := s.API.Nodes.Get(s.Context(), s.a.Name)
		if err == nil && !slices.ContainsFunc(node.Status.Conditions, func(c corev1.NodeCondition) bool {
			return c.Type == kind && c.Status == status && hasAll(c.Message, words...)
		}) {
			err = fmt.Errorf("the node has the conditions %v", node.Status.Conditions)
		}
		return err
	})
}

func (s *scene) awaitNoNetwork(name string) {
	s.Helper()
	s.await(name, func(pod *corev1.Pod) bool { return pod.Status.Reason == "NetworkNotReady" })
}

func (s *scene) wantNoBridge() {
	s.Helper()
	state := string(must(s.a.Command("sh", "-ec", "ip link; iptables -S; iptables -t nat -S").Output()))
	if strings.Contains(state, "berth") || strings.Contains(state, "8080") {
		s.Errorf("something of berth's bridge is on the node:\n%s", state)
	}
}

// wantKubeletsChains looks for what add-ons expect of a kubelet, each part once.
func (s *scene) wantKubeletsChains() {
	s.Helper()
	state := string(must(s.a.Command("sh", "-ec", "iptables -S; iptables -t mangle -S").Output()))
	for _, line := range []string{
		"-N KUBE-IPTABLES-HINT", "-A INPUT -j KUBE-FIREWALL", "-A OUTPUT -j KUBE-FIREWALL",
		`-A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m comment --comment "block incoming localnet connections" ` +
			"-m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP",
	} {
		if strings.Count(state, line+"\n") != 1 {
			s.Errorf("%q is not there once:\n%s", line, state)
		}
	}
}

func TestANodeWaitsForTheClustersNetwork(t *testing.T) {
	s := newNetworkScene(t)
	s.awaitCondition(corev1.NodeReady, corev1.ConditionFalse, "NetworkReady=false")
	s.pod("host", s.a, "hostNetwork: true, "+idle)
	s.pod("early", s.a, idle)
	s.pod("gone", s.a, idle)
	s.await("host", func(pod *corev1.Pod) bool { return pod.Status.Phase == corev1.PodRunning })
	s.wantKubeletsChains()
	s.awaitNoNetwork("early")
	s.awaitNoNetwork("gone")
	s.kubectl("delete", "pod", "gone", "--timeout=2m")

	s.installNetwork()
	s.a.AwaitReady(s)
	s.want(s.awaitReady("early").Status.PodIP, clusterPrefix)
	s.wantNoBridge()
}

func TestPodsOnTheBridgeOutliveAMoveToTheClustersNetwork(t *testing.T) {
	s := newNetworkScene(t, "--network=bridge")
	s.a.AwaitReady(s)
	s.pod("old", s.a, `containers: [{name: c, IMAGE, ports: [{containerPort: 80, hostPort: 8080}], command: [sh, -c, 'echo old > /tmp/index.html; httpd -h /tmp; IDLE']}]`)
	s.pod("host", s.a, "hostNetwork: true, "+idle)
	old, host := s.awaitReady("old"), s.awaitReady("host")
	restart := func(networkFlags ...string) {
		s.a.Signal(syscall.SIGUSR2)
		s.a.Wait()
		s.NetworkFlags = networkFlags
		s.a.Start()
	}

	s.installNetwork()
	restart()
	s.awaitCondition(corev1.NodeNetworkUnavailable, corev1.ConditionTrue, "still on berth's own bridge")
	s.awaitCondition(corev1.NodeReady, corev1.ConditionTrue)
	s.wantKubeletsChains()
	s.pod("new", s.a, idle)
	s.awaitNoNetwork("new")
	s.want(s.shell("host", "wget -Y off -qO- http://"+s.a.IP+":8080"), "old")
	if now := s.awaitReady("old"); containerOf(now) != containerOf(old) || now.Status.PodIP != old.Status.PodIP {
		s.Errorf("the pod on the bridge went from %+v to %+v", old.Status, now.Status)
	}

	s.kubectl("delete", "pod", "old", "--timeout=2m")
	s.want(s.awaitReady("new").Status.PodIP, clusterPrefix)
	s.a.AwaitReady(s)
	s.wantNoBridge()
	s.kubectl("delete", "pod", "new", "--timeout=2m")

	restart("--network=bridge")
	s.pod("back", s.a, idle)
	s.want(s.awaitReady("back").Status.PodIP, "10.244.")
	if now := s.await("host", podspec.Ready); containerOf(now) != containerOf(host) {
		s.Error("a change of network restarted a pod on the host's")
	}
	s.strike() // The berth that was started last stops before the scene's own clean-up.
}

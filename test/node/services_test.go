package node_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func service(name, spec string) string {
	return "---\n{apiVersion: v1, kind: Service, metadata: {name: " + name + "}, spec: {" + spec + "}}\n"
}

func TestAnAppFindsItsDatabaseByName(t *testing.T) {
	// The machine's resolver is the test's, and its FORWARD policy is Docker's.
	resolvConf, err := filepath.EvalSymlinks("/etc/resolv.conf")
	if err != nil {
		resolvConf, err = os.Readlink("/etc/resolv.conf")
		resolvConf = filepath.Join("/run", strings.SplitN(resolvConf, "run/", 2)[1])
		check(t, os.MkdirAll(filepath.Dir(resolvConf), 0o755))
		write(t, resolvConf, "")
	}
	check(t, err)
	check(t, unix.Mount(write(t, filepath.Join(t.TempDir(), "resolv.conf"), "nameserver 127.0.0.1"), resolvConf, "", unix.MS_BIND, ""))
	defer func() { check(t, unix.Unmount(resolvConf, unix.MNT_DETACH)) }()
	defer serveDNS(t, "127.0.0.1", "outside.test.", [4]byte{192, 0, 2, 9})()
	testbed.Command(t, "iptables", "-P", "FORWARD", "DROP")
	defer testbed.Command(t, "iptables", "-P", "FORWARD", "ACCEPT")

	b := berthnode.New(t).Start("--network", "bridge", "--subnet", "10.99.0.0/24")
	b.Apply(service("db", "selector: {app: db}, ports: [{port: 80, targetPort: web}]") + service("peers", "selector: {app: db}, clusterIP: None") +
		service("empty", "selector: {app: none}, ports: [{port: 80}]") + service("alias", "type: ExternalName, externalName: outside.test") +
		workload("StatefulSet", "db", "serviceName: peers", only("echo served by $(hostname) > /tmp/index.html; httpd -p 8080 -h /tmp; "+idle,
			"ports: [{name: web, containerPort: 8080}], readinessProbe: {tcpSocket: {port: web}, periodSeconds: 1}")) +
		pod("app", only(idle)))
	reaches := func(from, url, want string) {
		t.Helper()
		eventuallyPrints(t, b, []string{"exec", from, "--", "sh", "-c", "wget -Y off -qO- " + url}, want)
	}
	everyName := func() {
		t.Helper()
		for _, url := range []string{"db", "db.default.svc.cluster.local", "peers:8080", "db-0.peers:8080"} {
			reaches("app", "http://"+url, "served by db-0")
		}
	}
	everyName()
	reaches("db-0", "http://db", "served by db-0")
	testbed.Command(t, "ip", "link", "add", "uplink", "up", "type", "bridge")
	defer testbed.Command(t, "ip", "link", "delete", "uplink")
	testbed.Command(t, "ip", "route", "add", "default", "dev", "uplink")
	reaches("app", "http://empty", "refused")
	for _, name := range []string{"outside.test", "alias.default.svc.cluster.local"} {
		eventuallyPrints(t, b, []string{"exec", "app", "--", "nslookup", "-type=a", name}, "192.0.2.9")
	}

	old := b.AwaitPod("db-0", podspec.Ready)
	contains(t, old.Status.PodIP, "10.99.0.")
	b.Must("delete", "pod", "db-0")
	moved := b.AwaitPod("db-0", func(pod *corev1.Pod) bool { return pod.UID != old.UID && podspec.Ready(pod) })
	everyName()

	b.Detach()
	b.Start("--network", "bridge", "--subnet", "10.99.0.0/24")
	equal(t, "ready at once", podspec.Ready(berthnode.Items[*corev1.Pod](b, "pods", "db-0")[0]), true)
	undisturbed(t, b, moved)
	everyName()

	b.Stop()
	if rules := testbed.Command(t, "iptables-save"); strings.Contains(strings.ToLower(rules), "berth") {
		t.Errorf("rules were left:\n%s", rules)
	}
}

func TestANodeCanUseARuntimeThatItIsGiven(t *testing.T) {
	b := berthnode.New(t).Start()
	b.Apply(pod("bystander", only(idle)))
	before := b.AwaitPod("bystander", podspec.Ready)
	// Under the first root's kubelet directory, new mounts show in that runtime.
	result := b.Run("", "run", "--root", filepath.Join(b.Root, "kubelet", "guest"), "--cri-socket", filepath.Join(b.Root, "containerd", "containerd.sock"), example("quickstart.yaml"))
	fails(t, result, 0)
	contains(t, result.Stdout, "run 1 at")
	undisturbed(t, b, before)
}

package chart_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	authenticationv1 "k8s.io/api/authentication/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/internal/testbed/stubkubelet"
	"berth.io/berth/test/upstream/controlplane"
)

func TestTheImage(t *testing.T) {
	node := startNode(t)
	t.Run("runs each of its programs", func(t *testing.T) { runsEachProgram(t, node.For(t)) })
	t.Run("runs the controller's and the scheduler's pods", func(t *testing.T) { runsTheDeployments(t, node.For(t)) })
}

// runsEachProgram has them work on files where they can, and else name themselves.
func runsEachProgram(t *testing.T, node *berthnode.Berth) {
	node.Apply(fmt.Sprintf(`{apiVersion: v1, kind: Pod, metadata: {name: tools}, spec: {terminationGracePeriodSeconds: 0,
  volumes: [{name: tmp, emptyDir: {}}],
  containers: [{name: tools, image: %q, command: [sleep, infinity], workingDir: /tmp,
    securityContext: {readOnlyRootFilesystem: true}, volumeMounts: [{name: tmp, mountPath: /tmp}]}]}}`, image))
	for script, want := range map[string]string{
		"berth --help":           "Give pods",
		"berth-scheduler --help": "berth-scheduler is kube-scheduler",
		"truncate -s 32M e; mkfs.ext4 -q e; truncate -s 64M e; e2fsck -f -p e; resize2fs e; wipefs e":                                               "ext4",
		"truncate -s 300M x; mkfs.xfs -q x; blkid -p x":                                                                                             `TYPE="xfs"`,
		"truncate -s 128M b; mkfs.btrfs -q b; btrfstune -f -m b; btrfs inspect-internal dump-super b":                                               "METADATA_UUID",
		"truncate -s 32M c; echo key >key; cryptsetup -q --disable-locks luksFormat --pbkdf pbkdf2 --pbkdf-force-iterations 1000 c key; blkid -p c": "crypto_LUKS",
		"xfs_growfs -V": "xfs_growfs version",
		"lvm dumpconfig --type default global/thin_check_executable": "/usr/sbin/thin_check",
		"/usr/sbin/thin_check --help":                                "Validates thin provisioning metadata",
		"thin_dump --help":                                           "--dev-id",
		"thin_repair --help":                                         "Repair thin-provisioning metadata",
		"dmsetup --help":                                             "remove",
		"modprobe --version":                                         "kmod",
		"mdadm --version":                                            "mdadm - v",
		"smartctl --json --version":                                  "json_format_version",
		"mount --version":                                            "util-linux",
		"umount --version":                                           "util-linux",
		"flock key fsfreeze --version":                               "util-linux",
		"cat /var/lib/dpkg/status.d/lvm2 /usr/share/doc/lvm2/copyright": "Version: 2.",
	} {
		result := node.Run("", "exec", "tools", "--", "sh", "-ec", "touch key; "+script)
		if err := lacking(result.Stdout+result.Stderr, want); err != nil || result.Status != 0 {
			t.Errorf("%s: exit status %d: %v", script, result.Status, errors.Join(err, errors.New(result.Stderr)))
		}
	}
}

// runsTheDeployments runs them unprivileged, with their own arguments, probes and
// accounts. As in an upgrade, the controller's pod first stands by for another.
func runsTheDeployments(t *testing.T, node *berthnode.Berth) {
	c := startCluster(t)
	c.install(t, "snapshots: {install: true}\nscheduler: {extraArgs: [--emulated-version=1.34]}")
	awaitLease := func(name string) {
		testbed.Eventually(t, func() error {
			_, err := c.CoordinationV1().Leases(installation).Get(t.Context(), name, metav1.GetOptions{})
			return err
		})
	}
	former := controlplane.Run(t, exec.Command(berthnode.Binary(t), "controller", "--namespace="+installation,
		"--kubeconfig="+c.kubeconfig, "--csi-address="+filepath.Join(t.TempDir(), "socket")))
	awaitLease("berth-controller")
	c.runDeployments(t, node)
	awaitLease("berth-scheduler")
	awaitLease("snapshot-controller-leader")

	log := func(pod, container string) string { return node.Must("logs", pod, "--container", container) }
	sidecars := slices.DeleteFunc(c.deployments(t)[0].Spec.Template.Spec.Containers, func(c corev1.Container) bool { return !strings.HasPrefix(c.Command[0], "csi-") })
	if len(sidecars) != 3 {
		t.Fatalf("the sidecars are %s", asJSON(sidecars))
	}
	for _, sidecar := range sidecars {
		testbed.Eventually(t, func() error { return lacking(log("berth-controller", sidecar.Name), "CSI driver is not ready") })
	}
	controller := c.deployments(t)[0].Spec.Template.Spec.Containers[0]
	liveness := fmt.Sprint("http://127.0.0.1:", controller.Ports[0].ContainerPort, controller.LivenessProbe.HTTPGet.Path)
	awaitPage(t, liveness, "ok")
	former.Stop()
	for _, sidecar := range sidecars {
		awaitPage(t, fmt.Sprint("http://127.0.0.1:", sidecar.Ports[0].ContainerPort, "/metrics"), "ControllerGetCapabilities")
	}
	awaitPage(t, liveness, "ok")

	for _, deployment := range c.deployments(t) {
		for _, status := range node.AwaitPod(deployment.Name, podspec.Ready).Status.ContainerStatuses {
			if text := log(deployment.Name, status.Name); status.RestartCount != 0 || strings.Contains(text, "forbidden") {
				t.Errorf("%s has restarted, or lacks a right: %s\n%s", status.Name, asJSON(status), text)
			}
		}
	}
}

// The agent's pod is privileged, so only the guest runs it whole.
func TestTheAgentServesWithTheChartsArgumentsAndDevices(t *testing.T) {
	c, dir, port := startCluster(t), t.TempDir(), controlplane.FreePorts(t, 1)[0]
	c.install(t, fmt.Sprintf(`
kubeletDir: %[1]s/kubelet
devicePluginDir: %[1]s/plugins
agent: {root: %[1]s/root, port: %[2]s}
fuse: 7
deviceDomain: example.com
devices: [{name: zero, groups: [{count: 3, paths: [{path: /dev/zero}]}]}]`, dir, port))
	c.apply(t, "{apiVersion: v1, kind: Node, metadata: {name: node-a}}")
	spec := c.agent(t)
	spec.NodeName = "node-a"
	pod := must(c.CoreV1().Pods(installation).Create(t.Context(), &corev1.Pod{ObjectMeta: metav1.ObjectMeta{Name: "agent"}, Spec: spec}, metav1.CreateOptions{}))
	request := &authenticationv1.TokenRequest{Spec: authenticationv1.TokenRequestSpec{BoundObjectRef: &authenticationv1.BoundObjectReference{Kind: "Pod", Name: pod.Name}}}
	token := must(c.CoreV1().ServiceAccounts(installation).CreateToken(t.Context(), spec.ServiceAccountName, request, metav1.CreateOptions{})).Status.Token
	for name, text := range must(c.CoreV1().ConfigMaps(installation).Get(t.Context(), "berth-devices", metav1.GetOptions{})).Data {
		check(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	check(t, os.Mkdir(filepath.Join(dir, "plugins"), 0o700))
	kubelet := stubkubelet.Start(t, filepath.Join(dir, "plugins"))
	container := spec.Containers[0]
	args := []string{container.Command[1], "--kubeconfig=" + controlplane.Kubeconfig(t, c.plane.Bearer(token))}
	for _, arg := range container.Args {
		args = append(args, strings.NewReplacer("$(NODE_NAME)", spec.NodeName, "$(POD_IP)", "127.0.0.1", "/etc/berth", dir).Replace(arg))
	}
	controlplane.Run(t, exec.Command(berthnode.Binary(t), args...))
	for _, probe := range []*corev1.Probe{container.StartupProbe, container.LivenessProbe, container.ReadinessProbe} {
		awaitPage(t, fmt.Sprint("http://127.0.0.1:", container.Ports[0].ContainerPort, probe.HTTPGet.Path), "ok")
	}
	kubelet.Await("example.com/zero", 3, 0)
	kubelet.Await("berth.io/fuse", 7, 0)
}

func awaitPage(t *testing.T, url, want string) {
	t.Helper()
	testbed.Eventually(t, func() error {
		reply, err := http.Get(url)
		if err != nil {
			return err
		}
		defer reply.Body.Close()
		page, err := io.ReadAll(reply.Body)
		if reply.StatusCode != http.StatusOK {
			return fmt.Errorf("%s: %s: %s", url, reply.Status, page)
		}
		return errors.Join(err, lacking(string(page), want))
	})
}

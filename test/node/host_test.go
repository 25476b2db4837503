package node_test

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/host/apparmor"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestBerthsUmaskReachesNoContainer(t *testing.T) {
	const look = `umask; stat -Lc '%a %n' / /etc/hosts /etc/hostname /etc/resolv.conf /dev/shm /dev/termination-log \
		/new /new/* /new/config/..data /new/config/* /new/config/deep/key /new/host/made`
	see := func(umask int) (seen string) {
		t.Run(fmt.Sprintf("%03o", umask), func(t *testing.T) {
			b, host := berthnode.New(t), t.TempDir()
			check(t, os.Chmod(host, 0o755))
			old := syscall.Umask(umask)
			b.Start()
			syscall.Umask(old)
			b.Apply("{apiVersion: v1, kind: ConfigMap, metadata: {name: c}, data: {key: word}}\n" + claim("data", "16Mi") + pod("p",
				"securityContext: {runAsUser: 1000, runAsGroup: 1000}",
				fmt.Sprintf(`volumes: [{name: e, emptyDir: {}}, {name: m, emptyDir: {medium: Memory}}, {name: v, persistentVolumeClaim: {claimName: data}},
					{name: c, configMap: {name: c, items: [{key: key, path: deep/key}]}}, {name: h, hostPath: {path: %[1]s}},
					{name: d, hostPath: {path: %[1]s/made/dir, type: DirectoryOrCreate}}, {name: f, hostPath: {path: %[1]s/file, type: FileOrCreate}}]`, host),
				only(look+"; echo end; "+idle, `volumeMounts: [{name: e, mountPath: /new/empty}, {name: e, mountPath: /new/sub, subPath: a/b},
					{name: m, mountPath: /new/memory}, {name: v, mountPath: /new/claim}, {name: c, mountPath: /new/config},
					{name: h, mountPath: /new/host}, {name: d, mountPath: /new/dir}, {name: f, mountPath: /new/file}]`)))
			eventuallyPrints(t, b, []string{"logs", "p"}, "end")
			seen = b.Must("logs", "p") + b.Shell("p", "umask")
			for _, dir := range []string{"containerd", "kubelet"} {
				info, err := os.Stat(filepath.Join(b.Root, dir))
				check(t, err)
				equal(t, "what others may do in "+dir, info.Mode()&fs.FileMode(umask|0o027), 0)
			}
		})
		return seen
	}
	usual := see(0o022)
	contains(t, usual, "0022\n755 /\n", "755 /new/dir", "644 /new/file")
	equal(t, "under umask 077", see(0o077), usual)
	equal(t, "under umask 000", see(0), usual)
}

func TestAProfileIsEnforcedOrItsPodRefused(t *testing.T) {
	b := berthnode.New(t).Start()
	b.MustWith(pod("p", once, only("cat /proc/self/attr/current", "securityContext: {appArmorProfile: {type: RuntimeDefault}}")), "apply", "-f", "-")
	if why := apparmor.Usable(); why != nil {
		refused := b.AwaitPod("p", inPhase(corev1.PodFailed)).Status
		equal(t, "the reason", refused.Reason, "AppArmor")
		contains(t, refused.Message, "appArmorProfile", why.Error())
		return
	}
	eventuallyPrints(t, b, []string{"logs", "p"}, "(enforce)")
}

func TestARuntimeHandlerMustBeAProgramWithAName(t *testing.T) {
	b, dir := berthnode.New(t), t.TempDir()
	shim := filepath.Join(dir, "containerd-shim-x-v1")
	testbed.Check(t, os.WriteFile(shim, nil, 0o755))
	for value, says := range map[string]string{
		"runc": "NAME=PATH", "=/bin/sh": "lower-case", `a"b=/bin/sh`: "lower-case", "a=" + dir: "not a program",
		"a=" + dir + "/absent": "no such file", "a=" + shim: "is a shim", "first=/bin/sh": "given twice",
	} {
		fails(t, b.Run("", "node", "--runtime-handler=first=/bin/sh", "--runtime-handler="+value), 2, "--runtime-handler", says)
	}
}

func TestTheContainerLogDirectoryMustBeOne(t *testing.T) {
	b := berthnode.New(t)
	file := write(t, filepath.Join(t.TempDir(), "kubeconfig"),
		`{apiVersion: v1, kind: Config, current-context: c, clusters: [{name: c, cluster: {server: "https://127.0.0.1:1"}}], contexts: [{name: c, context: {cluster: c}}]}`)
	for value, says := range map[string]string{"": "needs a directory", file: "not a directory", file + "/below": "not a directory"} {
		fails(t, b.Run("", "node", "--kubeconfig", file, "--container-log-dir="+value), 2, "--container-log-dir", says)
	}
}

func TestWithoutSELinuxAPodRunsWhateverItsLabel(t *testing.T) {
	const label = "securityContext: {seLinuxOptions: {level: garbage}}"
	berthnode.New(t).Start().Apply(pod("p", label, only(idle, label)))
}

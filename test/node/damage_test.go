package node_test

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

// spoil replaces the content of each file that matches a pattern under the root.
func spoil(t *testing.T, b *berthnode.Berth, pattern, content string) {
	t.Helper()
	paths, _ := filepath.Glob(filepath.Join(b.Root, pattern))
	if len(paths) == 0 {
		t.Fatalf("nothing matches %s", pattern)
	}
	for _, path := range paths {
		write(t, path, content)
	}
}

func killContainerd(t *testing.T) {
	t.Helper()
	for _, pid := range processes(t, "/run/containerd/config.toml") {
		check(t, syscall.Kill(pid, syscall.SIGKILL))
		testbed.Eventually(t, func() error {
			if syscall.Kill(pid, 0) == nil {
				return os.ErrExist
			}
			return nil
		})
	}
}

func TestTheKubeletsDamagedFilesStopNoPod(t *testing.T) {
	const grants, records = "kubelet/device-plugins/kubelet_internal_checkpoint", "kubelet/pods/*/volumes/*csi/*/vol_data.json"
	b := berthnode.New(t).Start()
	b.Apply(claim("data", "16Mi") + usingClaim("db", "data", "echo rows >/data/f; "+idle) + pod("holder", only(idle, fuse)))
	db, devices := status(b.AwaitPod("db", podspec.Ready)), fuseOfHolder(t, b)
	undisturbed := func() {
		t.Helper()
		eventuallyPrints(t, b, []string{"exec", "db", "--", "cat", "/data/f"}, "rows")
		equal(t, "the container", status(b.AwaitPod("db", podspec.Ready)).ContainerID, db.ContainerID)
		b.Must("check")
	}
	for _, content := range []string{"", `{"Data":{"Pod`} {
		b.Detach()
		killContainerd(t)
		for _, pattern := range []string{grants, records, "kubelet/pods/*/pod.json", "containerd/root/*cri/containers/*/status"} {
			spoil(t, b, pattern, content)
		}
		found := b.Run("", "check")
		fails(t, found, 1)
		contains(t, found.Stdout, "kubelet_internal_checkpoint", "vol_data.json", "pod.json", "/status")
		b.Start()
		undisturbed()
		equal(t, "the devices", fuseOfHolder(t, b), devices)
		testbed.Eventually(t, func() error {
			if paths, _ := filepath.Glob(filepath.Join(b.Root, records)); len(paths) == 0 {
				return os.ErrNotExist
			}
			return nil
		})
	}

	b.Detach()
	spoil(t, b, grants+"*", "garbled")
	fails(t, b.Run("", "node", "--network", "none"), 1, "kubelet_internal_checkpoint", "berth check --repair")
	contains(t, b.Must("check", "--repair"), "set it aside")
	b.Start()
	undisturbed()

	spoil(t, b, records, "")
	b.Must("delete", "pod", "db")
}

func TestContainerdIsNeverStartedOnADamagedDatabase(t *testing.T) {
	for _, c := range []struct{ file, content string }{{"*bolt/meta.db", ""}, {"*overlayfs/metadata.db", "garbled"}} {
		t.Run(filepath.Base(c.file), func(t *testing.T) {
			b := berthnode.New(t).Start()
			const counting = "trap 'echo down >>/data/f; exit' TERM; echo up >>/data/f; sleep 1d & wait"
			b.Apply(claim("data", "16Mi") + usingClaim("db", "data", counting) + pod("once", once, only(idle)))
			eventuallyPrints(t, b, []string{"exec", "db", "--", "cat", "/data/f"}, "up")
			b.Must("check")
			b.Detach()
			killContainerd(t)
			spoil(t, b, "containerd/root/"+c.file, c.content)

			found := b.Run("", "check")
			if found.Status != 1 {
				t.Fatalf("check exited with %d: %s", found.Status, found.Stdout)
			}
			fails(t, b.Run("", "node", "--network", "none"), 1, filepath.Base(c.file), "berth check --repair")
			equal(t, "the containers that still run", len(processes(t, counting)), 1)
			contains(t, b.Must("check", "--repair"), "stopped the containers")
			b.Start()
			eventuallyPrints(t, b, []string{"exec", "db", "--", "cat", "/data/f"}, "up\ndown\nup\n")
			equal(t, "a pod that never restarts", b.AwaitPod("once", podspec.Ended).Status.Phase, corev1.PodFailed)
		})
	}
}

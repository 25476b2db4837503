//go:build root && vm

package volume_test

import (
	"context"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/testbed"
)

// export serves a directory as the root of an NFS server on the test bed's loopback, and returns what switches that on and off.
func export(t *testing.T, dir string) (serve func(on bool)) {
	testbed.Command(t, "modprobe", "--all", "nfsd", "nfsv4")
	must(t, unix.Mount("nfsd", "/proc/fs/nfsd", "nfsd", 0, ""))
	t.Cleanup(func() { must(t, unix.Unmount("/proc/fs/nfsd", unix.MNT_DETACH)) })
	testbed.Command(t, "exportfs", "-i", "-o", "rw,fsid=0,no_root_squash,no_subtree_check", "127.0.0.1:"+dir)
	mountd := exec.Command("rpc.mountd", "--foreground", "--no-nfs-version", "3")
	must(t, mountd.Start())
	serve = func(on bool) {
		if !on {
			testbed.Command(t, "rpc.nfsd", "0")
			return
		}
		testbed.Command(t, "rpc.nfsd", "--no-nfs-version", "3", "--grace-time", "10", "--lease-time", "10", "2")
	}
	t.Cleanup(func() {
		serve(false)
		testbed.Command(t, "exportfs", "-au")
		_, _ = mountd.Process.Kill(), mountd.Wait()
	})
	serve(true)
	return serve
}

func TestNFSIsMountedAndItsDeadServerHoldsUpNothing(t *testing.T) {
	n, dir := newNode(t), t.TempDir()
	write(t, dir+"/part/rows", "kept")
	serve := export(t, dir)
	source := corev1.NFSVolumeSource{Server: "127.0.0.1", Path: "/"}
	inline := grouped(podWith("inline", corev1.VolumeSource{NFS: &source}), 7)
	inline.Spec.Containers[0].VolumeMounts[0].SubPath = "part"
	write(t, n.start(inline).HostPath+"/new", "written")
	equal(t, read(t, dir+"/part/new")+" "+access(t, dir+"/part/rows"), "written 600:0")

	pv := n.bindTo("data", filesystem, corev1.ReadWriteMany, corev1.PersistentVolumeSource{NFS: &source})
	pv.Spec.MountOptions = []string{"nfsvers=4.1,noexec", "bg", "x-systemd.automount"}
	reader := claiming("reader", "data")
	reader.Spec.Volumes[0].PersistentVolumeClaim.ReadOnly = true
	path := n.start(reader).HostPath
	equal(t, read(t, path+"/part/rows"), "kept")
	refused(t, os.Remove(path+"/part/rows"), "read-only")
	_, options, _ := strings.Cut(read(t, "/proc/self/mounts"), "kubernetes.io~nfs/pv-data ")
	if options, _, _ = strings.Cut(options, "\n"); !strings.Contains(options, "vers=4.1") || !strings.Contains(options, "noexec") {
		t.Errorf("it is mounted as %s", options)
	}
	n.bindTo("missing", filesystem, once, corev1.PersistentVolumeSource{NFS: &corev1.NFSVolumeSource{Server: "127.0.0.1", Path: "/missing"}}).Spec.MountOptions = []string{"nfsvers=4.1"}
	refused(t, n.setUp(claiming("lost", "missing")), "mount 127.0.0.1:/missing")

	serve(false)
	n.restart()
	equal(t, len(n.Filesystems(reader)), 0)
	must(t, n.setUp(reader))
	refused(t, n.mountsError(inline), "does not answer")
	ctx, giveUp := context.WithTimeout(t.Context(), 3*time.Second)
	defer giveUp()
	refused(t, n.SetUp(ctx, claiming("late", "data")), "mount 127.0.0.1:/")
	n.start(podWith("other", emptyDir("")))
	n.finish()

	serve(true)
	equal(t, read(t, n.start(claiming("again", "data")).HostPath+"/part/new"), "written")
	n.finish()
	equal(t, read(t, dir+"/part/rows"), "kept")
}

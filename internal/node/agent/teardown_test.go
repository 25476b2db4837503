//go:build root

package agent_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

// sharedNode has mounts propagate between a volume's paths, as they do under a kubelet.
func sharedNode(t *testing.T) (*node, model.Volume) {
	n := newNode(t)
	check(t, unix.Mount(n.dir, n.dir, "", unix.MS_BIND, ""))
	check(t, unix.Mount("", n.dir, "", unix.MS_SHARED, ""))
	t.Cleanup(func() {
		if mounts := testbed.Command(t, "findmnt", "-Rrno", "TARGET", n.dir); mounts != n.dir+"\n" {
			t.Errorf("still mounted:\n%s", mounts)
		}
		check(t, unix.Unmount(n.dir, unix.MNT_DETACH))
	})
	n.filePool("1Gi")
	return n, n.create("v", placement.Ext4, 32*units.Mi)
}

func mountAt(t *testing.T, source, path, fsType string, flags uintptr) {
	t.Helper()
	check(t, os.MkdirAll(path, 0o700))
	check(t, unix.Mount(source, path, fsType, flags, ""))
}

// stuckFUSE mounts a filesystem whose daemon never answers, and returns the daemon's end.
func stuckFUSE(t *testing.T, path string) *os.File {
	t.Helper()
	check(t, os.MkdirAll(path, 0o700))
	fd := must(unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0))
	daemon := os.NewFile(uintptr(fd), "/dev/fuse")
	t.Cleanup(func() { _ = daemon.Close() }) // The test may have closed it.
	check(t, unix.Mount("stuck", path, "fuse", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", fd)))
	return daemon
}

func TestWhatAContainerLeftInAVolumeIsUnmounted(t *testing.T) {
	for name, leave := range map[string]func(t *testing.T, target string){
		"dead FUSE":        func(t *testing.T, target string) { check(t, stuckFUSE(t, target+"/a/f").Close()) },
		"stuck FUSE":       func(t *testing.T, target string) { stuckFUSE(t, target+"/with space") },
		"FUSE on the root": func(t *testing.T, target string) { stuckFUSE(t, target) },
		"hidden and nested": func(t *testing.T, target string) {
			mountAt(t, "tmpfs", target+"/a/b", "tmpfs", 0)
			mountAt(t, "tmpfs", target+"/a/b/c", "tmpfs", 0)
			stuckFUSE(t, target+"/a")
		},
		"the volume in itself": func(t *testing.T, target string) { mountAt(t, target, target+"/again", "", unix.MS_BIND) },
		"a loop device": func(t *testing.T, target string) {
			// Through a mount that has gone, as a container's has.
			private := t.TempDir()
			mountAt(t, target, private, "", unix.MS_BIND)
			check(t, os.WriteFile(private+"/image", make([]byte, units.Mi), 0o600))
			testbed.AttachLoop(t, private+"/image", 0)
			check(t, unix.Unmount(private, unix.MNT_DETACH))
		},
		"a freeze": func(t *testing.T, target string) { testbed.Command(t, "fsfreeze", "--freeze", target) },
	} {
		t.Run(name, func(t *testing.T) {
			n, v := sharedNode(t)
			n.write(v, "precious")
			leave(t, n.mount(v))
			n.findings()
			n.unmount(v)
			testbed.Eventually(t, func() error {
				if loops := testbed.LoopsUnder(n.dir); len(loops) > 0 {
					return fmt.Errorf("the volume is still attached to %s", loops)
				}
				return nil
			})
			n.wantData(v, "precious")
		})
	}
}

func TestUnmountingAVolumeLeavesTheMachinesMountsAlone(t *testing.T) {
	n, v := sharedNode(t)
	host := filepath.Join(n.dir, "host")
	mountAt(t, "tmpfs", host, "tmpfs", 0)
	mountAt(t, "tmpfs", host+"/inner", "tmpfs", 0)
	check(t, os.WriteFile(host+"/inner/rows", nil, 0o600))
	check(t, os.Mkdir(host+"/fuse", 0o700))
	testbed.Command(t, "bindfs", host+"/inner", host+"/fuse")
	mountAt(t, host, n.mount(v)+"/host", "", unix.MS_BIND|unix.MS_REC)
	n.unmount(v)
	must(os.Stat(host + "/inner/rows"))
	must(os.ReadDir(host + "/fuse"))
	must(os.Stat(host + "/fuse/rows"))
	check(t, unix.Unmount(host, unix.MNT_DETACH))
}

func TestAPodThatSharesAVolumeKeepsTheMountsInIt(t *testing.T) {
	n, v := sharedNode(t)
	staying, leaving := n.mount(v), filepath.Join(n.dir, "other")
	must(n.NodePublishVolume(t.Context(), &spec.NodePublishVolumeRequest{
		VolumeId: v.Name, StagingTargetPath: n.staging(v), TargetPath: leaving, VolumeCapability: capability(v.FSType),
	}))
	mountAt(t, "tmpfs", staying+"/theirs", "tmpfs", 0)
	check(t, os.WriteFile(staying+"/theirs/rows", nil, 0o600))
	must(n.NodeUnpublishVolume(t.Context(), &spec.NodeUnpublishVolumeRequest{VolumeId: v.Name, TargetPath: leaving}))
	must(os.Stat(staying + "/theirs/rows"))
	n.unmount(v)
}

func TestABusyVolumeNamesItsUser(t *testing.T) {
	n, v := sharedNode(t)
	held := must(os.Open(n.mount(v)))
	_, err := n.NodeUnpublishVolume(t.Context(), &spec.NodeUnpublishVolumeRequest{VolumeId: v.Name, TargetPath: n.target(v)})
	wantRefusal(t, err, codes.FailedPrecondition, fmt.Sprintf("in use by process %d (", os.Getpid()))

	check(t, unix.Unmount(n.target(v), unix.MNT_DETACH))
	n.unmount(v)
	n.wantFinding("it is unmounted, and still in use")
	check(t, held.Close())
}

//go:build root

package agent_test

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

func (n *node) expand(v model.Volume, bytes, limit int64) error {
	_, err := n.ControllerExpandVolume(n.t.Context(), &spec.ControllerExpandVolumeRequest{
		VolumeId: v.Name, CapacityRange: &spec.CapacityRange{RequiredBytes: bytes, LimitBytes: limit},
	})
	return err
}

func (n *node) fill(v model.Volume) error {
	_, err := n.NodeExpandVolume(n.t.Context(), &spec.NodeExpandVolumeRequest{VolumeId: v.Name, VolumePath: n.target(v)})
	return err
}

func (n *node) wantHealth(v model.Volume, want string) {
	n.t.Helper()
	var reasons []string
	for _, entry := range must(n.NodeGetVolumeHealth(n.t.Context(), &spec.NodeGetVolumeHealthRequest{VolumeId: v.Name})).GetVolumeHealth().GetHealthStatuses() {
		reasons = append(reasons, entry.GetStatus().String()+" "+entry.GetReason())
	}
	if got := strings.Join(reasons, ", "); got != want {
		n.t.Errorf("the health of %s is %q, want %q", v.Name, got, want)
	}
}

func TestAMountedFilesystemGrowsAndKeepsItsData(t *testing.T) {
	for _, fsType := range filesystems {
		t.Run(fsType, func(t *testing.T) {
			n := newNode(t)
			n.filePool("1Gi")
			v := n.create("v", fsType, 0)
			n.write(v, "precious")
			check(t, n.stage(v))
			check(t, n.publish(v, true))
			before := totalBytes(n.target(v))
			check(t, n.expand(v, v.SizeBytes+128*units.Mi, 0))
			if !filesystem.GrowsOnline(fsType) {
				n.wantHealth(v, "DEGRADED FilesystemNotGrown")
				wantRefusal(t, n.fill(v), codes.FailedPrecondition, "CAP_SYS_RESOURCE")
				n.unmount(v)
				n.mount(v)
				check(t, n.fill(v))
			}
			if after := totalBytes(n.target(v)); after < before+110*units.Mi {
				t.Errorf("128Mi more took it from %d to %d bytes", before, after)
			}
			n.wantHealth(v, "")
			n.unmount(v)
			n.wantData(v, "precious")
		})
	}
}

func TestARawVolumeGrowsWhileItIsOpen(t *testing.T) {
	n := newNode(t)
	n.filePool("1Gi")
	v := n.create("v", "", units.Mi)
	device := must(os.Open(n.mount(v)))
	check(t, n.expand(v, 2*units.Mi+1, 0))
	if size := must(device.Seek(0, io.SeekEnd)); size != 3*units.Mi {
		t.Errorf("it has %d bytes, want 3Mi", size)
	}
	check(t, device.Close())
	n.unmount(v)
}

func TestShrinkingOrOutgrowingThePoolChangesNothing(t *testing.T) {
	n := newNode(t)
	n.filePool("64Mi")
	v := n.create("v", placement.Ext4, 32*units.Mi)
	wantRefusal(t, n.expand(v, 16*units.Mi, 16*units.Mi), codes.OutOfRange, "never shrinks")
	wantRefusal(t, n.expand(v, 65*units.Mi, 0), codes.OutOfRange, "has 32Mi free")
	check(t, n.expand(v, 16*units.Mi, 0))
	if now, image := must(n.Volumes.Get("v")), must(os.Stat(filepath.Join(n.poolDir(), "v.img"))); now != v || image.Size() != v.SizeBytes {
		t.Errorf("it became %+v, in a file of %d bytes", now, image.Size())
	}
	check(t, n.expand(v, 64*units.Mi, 0))
	if free := n.Capacity().Pools[0].FreeBytes(); free != 0 {
		t.Errorf("%d bytes are still free", free)
	}

	disk := testbed.NewDisk(t, 16*units.Mi)
	whole := newNode(t)
	whole.wholePool(disk)
	v = whole.create("v", "", units.Mi)
	check(t, whole.expand(v, 16*units.Mi, 0))
	wantRefusal(t, whole.expand(v, 17*units.Mi, 0), codes.OutOfRange, "whole disk of 16Mi")
}

func TestMountOptionsReachOnlyTheKernelAndNameNoOtherDevice(t *testing.T) {
	n := newNode(t)
	n.filePool("1Gi")
	v := n.create("v", placement.Btrfs, 0)
	wantRefusal(t, n.stage(v, "noatime,device=/dev/null"), codes.InvalidArgument, "another device")
	wantRefusal(t, n.stage(v, "--bind"), codes.InvalidArgument, `the kernel refused ["--bind"]`)
	check(t, n.stage(v, "noatime", "compress=zstd:1"))
	if options := testbed.Command(t, "findmnt", "-no", "OPTIONS", n.staging(v)); !strings.Contains(options, "noatime") || !strings.Contains(options, "compress=zstd:1") {
		t.Errorf("it is mounted with %s", options)
	}
	check(t, n.unstage(v))
}

func TestTheOptionsOfAnFstabMountAVolumeThatAnyUserCanWriteTo(t *testing.T) {
	n := newNode(t)
	n.filePool("1Gi")
	for _, fsType := range []string{placement.Ext4, placement.XFS, placement.Btrfs} {
		v := n.create(fsType, fsType, 0)
		check(t, n.stage(v, "defaults,nofail", "_netdev", "noauto", "x-systemd.device-timeout=5", "comment=a", "user", "exec", "ro,rw",
			"iversion", "nolazytime", "norelatime", "silent", "nomand", `context="system_u:object_r:container_file_t:s0:c1,c2"`))
		options := testbed.Command(t, "findmnt", "-no", "VFS-OPTIONS", n.staging(v))
		if mode := must(os.Stat(n.staging(v))).Mode().Perm(); mode != 0o777 || !strings.HasPrefix(options, "rw,nosuid,nodev,relatime") {
			t.Errorf("%s is mounted with %s, and has the mode %o", fsType, options, mode)
		}
		check(t, n.unstage(v))
	}
}

func TestHealthTellsOfAMissingFileAndOfAFilesystemThatWasShutDown(t *testing.T) {
	n := newNode(t)
	n.filePool("1Gi")
	v := n.create("v", placement.XFS, 0)
	image := filepath.Join(n.poolDir(), "v.img")
	check(t, os.Rename(image, image+".away"))
	n.wantHealth(v, "INACCESSIBLE Missing")
	check(t, os.Rename(image+".away", image))
	// xfs_io refuses any filesystem but XFS, and this one is the volume's.
	testbed.Command(t, "xfs_io", "-x", "-c", "shutdown", n.mount(v))
	n.wantHealth(v, "DEGRADED FilesystemErrors")
	n.unmount(v)
}

//go:build root

package storage_test

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

// onDrive returns a directory on a drive of its own, which has sectors of that size.
func onDrive(t *testing.T, fsType string, sectorBytes int) string {
	drive, point := testbed.NewDisk(t, 2*units.Gi), t.TempDir()
	device := must(os.Open(drive.Path))
	defer device.Close()
	testbed.Eventually(t, func() error { return unix.IoctlSetInt(int(device.Fd()), unix.LOOP_SET_BLOCK_SIZE, sectorBytes) })
	testbed.Command(t, "mkfs."+fsType, "-q", drive.Path)
	check(t, unix.Mount(drive.Path, point, fsType, 0, ""))
	t.Cleanup(func() { testbed.Eventually(t, func() error { return unix.Unmount(point, 0) }) })
	return filepath.Join(point, "pool")
}

// wantLoop stages a volume, and compares its loop device's sector size and its use of direct I/O.
func (n *node) wantLoop(name, want string) {
	n.t.Helper()
	v := must(n.Volumes.Lock(n.t.Context(), name))
	defer v.Unlock()
	if v.FSType == "" {
		check(n.t, v.Stage(n.t.Context(), volumes.Staging{}))
		defer func() { check(n.t, v.Detach(n.t.Context())) }()
	}
	device := must(v.Device()).Path
	if got := queueOf(device, "queue/logical_block_size") + " dio=" + queueOf(device, "loop/dio"); got != want {
		n.t.Errorf("the loop device of %s has %s, want %s", name, got, want)
	}
}

func TestAFilesystemVolumeAndItsCopiesDoDirectIOOnEitherSectorSize(t *testing.T) {
	for fsType, beneath := range map[string]string{placement.Ext4: placement.XFS, placement.XFS: placement.Ext4, placement.Btrfs: placement.Ext4} {
		t.Run(fsType, func(t *testing.T) {
			n := newNode(t, filePool("p", onDrive(t, beneath, 4096), ""), filePool("small", onDrive(t, beneath, 512), ""))
			n.fill(fsType)
			n.wantLoop("v", "4096 dio=1")
			must(n.Volumes.Snapshot(t.Context(), model.SnapshotRequest{Name: "snapshot", Source: "v"}))
			for _, c := range []struct{ name, pool, source, want string }{
				{"restored", "small", "snapshot", "512 dio=1"}, {"clone", "p", "restored", "4096 dio=1"},
			} {
				must(n.Volumes.Create(t.Context(), placement.Demand{Name: c.name, Pool: c.pool, FSType: fsType, Source: c.source}))
				wantData(t, n.mount(c.name))
				n.wantLoop(c.name, c.want)
			}
		})
	}
}

func TestARawVolumeAndItsCopiesKeepTheirSectorSize(t *testing.T) {
	n := newNode(t, filePool("large", onDrive(t, placement.Ext4, 4096), ""), filePool("small", onDrive(t, placement.Ext4, 512), ""))
	made := []struct{ name, pool, source, want string }{
		{"a", "large", "", "4096 dio=1"}, {"a2", "small", "a", "4096 dio=1"},
		{"b", "small", "", "512 dio=1"}, {"b2", "large", "b", "512 dio=0"},
	}
	for _, c := range made {
		must(n.Volumes.Create(t.Context(), placement.Demand{Name: c.name, Pool: c.pool, Source: c.source, Bytes: units.Mi}))
	}
	// The labels must know it too.
	n.close()
	check(t, os.Remove(n.ledgerPath()))
	n.open()
	for _, c := range made {
		n.wantLoop(c.name, c.want)
	}
}

// XFS asks for a larger alignment in a file that has had reflinks.
func TestAVolumeOnXFSDoesDirectIOAfterItHasBeenCloned(t *testing.T) {
	n := newNode(t, filePool("p", onDrive(t, placement.XFS, 512), ""))
	n.restore(must(n.Volumes.Create(t.Context(), rawDemand("v", 1))), units.Mi)
	n.wantLoop("v", "512 dio=1")
	n.wantLoop("restored", "512 dio=1")
}

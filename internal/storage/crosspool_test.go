//go:build root

package storage_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

// copyDemand returns the demand for a copy of a volume or snapshot in a pool.
func (n *node) copyDemand(source, name, pool string) placement.Demand {
	v := must(n.Volumes.Get(source))
	return must(placement.Demand{Name: name, Pool: pool, Bytes: v.SizeBytes, FSType: v.FSType, Encrypted: v.Encrypted}.From(v.Origin()))
}

func (n *node) copyTo(source, name, pool string) {
	n.t.Helper()
	_, err := n.Volumes.Create(n.t.Context(), n.copyDemand(source, name, pool))
	check(n.t, err)
}

func TestAWholeDiskIsSnapshottedIntoAnotherPoolAndFitsADiskOfItsOwnSize(t *testing.T) {
	const size = diskBytes + 3*512 // Few drives have whole MiB.
	disks := wholePool("disks", v1alpha1.AfterUseWipe, testbed.NewDisk(t, size), testbed.NewDisk(t, size), testbed.NewDisk(t, size))
	n := newNode(t, filePool("p", onDrive(t, placement.XFS, 512), ""), disks)
	n.run()
	must(n.Volumes.Create(t.Context(), placement.Demand{Name: "v", Pool: "disks"}))
	n.stripe("v", 3)
	_, err := n.Volumes.Snapshot(t.Context(), model.SnapshotRequest{Name: "s", Source: "v"})
	wantMessage(t, err, `VolumeSnapshotClass whose parameter "pool"`)
	must(n.Volumes.Snapshot(t.Context(), model.SnapshotRequest{Name: "s", Source: "v", Pool: "p"}))
	for _, c := range [][3]string{{"s", "restored", "disks"}, {"v", "clone", "disks"}, {"s", "restored-file", "p"}, {"v", "clone-file", "p"}} {
		n.copyTo(c[0], c[1], c[2])
		n.wantStriped(c[1], 3)
	}
}

func TestACopyOnADiskWithUnrecognizedDataReadsZerosWhereItsSourceDoes(t *testing.T) {
	disk := testbed.NewDisk(t, 4*diskBytes)
	writeAt(t, disk.Path, 5*units.Mi)
	writeAt(t, disk.Path, 3*diskBytes)
	disks := wholePool("disks", v1alpha1.AfterUseWipe, disk)
	disks.Spec.Disks.AllowUnrecognizedData = true
	n := newNode(t, filePool("p", t.TempDir(), "1Gi"), disks)
	n.run()
	n.allocate("v", 16)
	n.stripe("v", 3)
	n.copyTo("v", "clone", "disks")
	n.wantStriped("clone", 3)
}

func TestARawCopyKeepsItsSectorsInAnyKindOfPoolOrIsRefused(t *testing.T) {
	small, large := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, 2*diskBytes)
	device := must(os.Open(large.Path))
	testbed.Eventually(t, func() error { return unix.IoctlSetInt(int(device.Fd()), unix.LOOP_SET_BLOCK_SIZE, 4096) })
	check(t, device.Close())
	n := newNode(t, filePool("p", onDrive(t, placement.Ext4, 4096), ""), filePool("small", onDrive(t, placement.Ext4, 512), ""), wholePool("disks", v1alpha1.AfterUseWipe, small, large))
	n.run()
	n.allocate("v", 8)
	n.copyTo("v", "clone", "disks")
	testbed.WantEqual(t, "the clone's disk", model.DiskID(must(n.Volumes.Get("clone")).Disk), ids(large)[0])
	_, err := n.Volumes.Create(t.Context(), n.copyDemand("v", "second", "disks"))
	wantError(t, err, model.ErrInvalid)
	n.copyTo("clone", "back", "small")
	n.wantLoop("back", "4096 dio=1")
}

// Staging gives a copy of btrfs another UUID, and a whole disk is proved by its UUID.
func TestACopyOfBtrfsOnAWholeDiskStaysItsVolumesAcrossItsFirstStaging(t *testing.T) {
	for _, how := range []string{"clone", "killed", "transfer"} {
		t.Run(how, func(t *testing.T) {
			disk := testbed.NewDisk(t, 300*units.Mi)
			n := newNode(t, filePool("p", t.TempDir(), "1Gi"), wholePool("disks", v1alpha1.AfterUseWipe, disk))
			n.run()
			source := must(n.Volumes.Create(t.Context(), placement.Demand{Name: "v", Pool: "p", FSType: placement.Btrfs}))
			n.whileMounted("v", func(dir string) { check(t, os.WriteFile(filepath.Join(dir, "data"), []byte("precious"), 0o600)) })
			if d := n.copyDemand("v", "copy", "disks"); how == "transfer" {
				d.Source, d.SourceNode, d.Incoming = "", "", placement.Incoming{Transfer: "t", CopyOf: "v"}
				testbed.WantEqual(t, "the transfer's stage", n.sendAll("t", d, source).Stage, volumes.StageSent)
				check(t, n.Volumes.Transfers.Commit(t.Context(), "t"))
			} else {
				must(n.Volumes.Create(t.Context(), d))
			}
			label := func() string { return n.View().State.Disks[ids(disk)[0]].Label }
			first := label()
			if how == "killed" {
				n.crash(failpoint.StageRenewed, "stage", "copy")
			}
			for range 2 {
				n.close()
				disk.Unplug(t)
				disk.Attach(t)
				n.open()
				n.whileMounted("copy", func(dir string) { wantData(t, filepath.Join(dir, "data")) })
			}
			if first == "" || label() == "" || label() == first {
				t.Errorf("the disk was proved by %q, and now is by %q", first, label())
			}
		})
	}
}

func TestAKilledCopyToAWholeDiskIsWiped(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	n := newNode(t, filePool("p", t.TempDir(), "1Gi"), wholePool("disks", v1alpha1.AfterUseWipe, disk))
	n.fill(placement.Ext4)
	n.crash(failpoint.CopyCaptured, "clone", "disks")
	n.open()
	n.run()
	n.await(disk, model.DiskPooled)
	wantZeros(t, disk.Path)
	_, err := n.Volumes.Get("copy")
	wantError(t, err, model.ErrNotFound)
}

func TestAWholeDiskIsCopiedAsOfOneMomentWhileItIsWritten(t *testing.T) {
	n := newNode(t, filePool("p", t.TempDir(), "2Gi"), wholePool("disks", v1alpha1.AfterUseWipe, testbed.NewDrive(t, 64*units.Mi)))
	n.untilTracked(placement.Demand{Name: "v", Pool: "disks", FSType: placement.Ext4}, func(try int, least uint64) {
		clone := fmt.Sprint("clone", try)
		n.copyTo("v", clone, "p")
		n.whileMounted(clone, func(dir string) { wantOneMoment(t, filepath.Join(dir, "data"), least) })
	})
}

func TestTheNextStartThawsAWholeDiskWhoseGuardDiedToo(t *testing.T) {
	n := newNode(t, wholePool("p", v1alpha1.AfterUseWipe, testbed.NewDisk(t, diskBytes)), filePool("files", t.TempDir(), "1Gi"))
	n.fill(placement.Ext4)
	locked := must(n.Volumes.Lock(t.Context(), "v"))
	root := must(filesystem.OpenRoot(must(locked.Device())))
	defer root.Close()
	locked.Unlock()
	n.crash(failpoint.CreateOpened, "clone", "files")
	if err := root.Frozen(func(bool) error { n.open(); return nil }); err == nil {
		t.Error("the filesystem was still frozen after the start")
	}
}

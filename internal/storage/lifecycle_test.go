//go:build root

package storage_test

import (
	"os"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

// mount stages a volume until the test ends, and returns the path of a file in it.
func (n *node) mount(name string) string {
	n.t.Helper()
	lease, path := must(n.Volumes.Lock(n.t.Context(), name)), filepath.Join(n.dir, name)
	defer lease.Unlock()
	if must(filesystem.At(path)) == nil {
		check(n.t, lease.Stage(n.t.Context(), volumes.Staging{Path: path}))
	} else {
		lease.FinishStaging(n.t.Context())
	}
	check(n.t, lease.Fill(n.t.Context()))
	n.t.Cleanup(func() { check(n.t, filesystem.Unmount(path)) })
	return filepath.Join(path, "data")
}

// fill makes the volume "v", and leaves it mounted with data in a file.
func (n *node) fill(fsType string) (file string) {
	must(n.Volumes.Create(n.t.Context(), placement.Demand{Name: "v", Pool: "p", FSType: fsType}))
	file = n.mount("v")
	check(n.t, os.WriteFile(file, []byte("precious"), 0o600))
	return file
}

func (n *node) restore(from model.Volume, bytes int64) {
	must(n.Volumes.Create(n.t.Context(), placement.Demand{Name: "restored", Pool: "p", FSType: from.FSType, Source: from.Name, Bytes: bytes}))
}

func wantSize(t *testing.T, file string, least int64) {
	t.Helper()
	if bytes, _, err := filesystem.Usage(file); err != nil || bytes.Total < least {
		t.Errorf("the filesystem has %d bytes, want %d: %v", bytes.Total, least, err)
	}
}

func TestAKilledSnapshotLeavesNothingFrozenOrHalfMade(t *testing.T) {
	eachPoint(t, "file", []failpoint.Point{
		failpoint.CreateReserved, failpoint.CreateOpened, failpoint.CopyFrozen, failpoint.CopyCaptured, failpoint.CopyThawed,
		failpoint.CreateFormatted, failpoint.CreateAllocated, failpoint.CreateLabelled, failpoint.CreateMade, failpoint.CreateCommitted,
	}, func(n *node, point failpoint.Point, _ *testbed.Disk) {
		file := n.fill(placement.Ext4)
		n.crash(point, "snapshot")
		// This would block for ever on a frozen filesystem, and berth is not running.
		check(n.t, os.WriteFile(file+"2", nil, 0o600))
		n.open()
		n.wantSound()
		_, undone := n.Volumes.Get("copy")
		if files := must(filepath.Glob(filepath.Join(n.poolDir(), "copy*"))); (undone != nil) != (len(files) == 0) {
			n.t.Errorf("the pool has %v, and the ledger says %v", files, undone)
		}
		n.restore(must(n.Volumes.Snapshot(n.t.Context(), model.SnapshotRequest{Name: "copy", Source: "v"})), 0)
		wantData(n.t, n.mount("restored"))
	})
}

func TestAFinishedCopyOutlastsAStartThatCannotSeeIt(t *testing.T) {
	n := newNode(t, filePool("p", filepath.Join(t.TempDir(), "pool"), "1Gi"))
	must(n.Volumes.Create(t.Context(), placement.Demand{Name: "v", Pool: "p", FSType: placement.Ext4}))
	directory := n.poolDir()
	n.crash(failpoint.CreateMade, "snapshot")
	check(t, os.Rename(directory, directory+".away"))
	n.open()
	n.close()
	check(t, os.Rename(directory+".away", directory))
	n.open()
	if v, err := n.Volumes.Get("copy"); err != nil || v.State != model.VolumeReady {
		t.Errorf("the copy is %+v: %v", v, err)
	}
}

func TestTheNextStartThawsASourceWhoseGuardDiedToo(t *testing.T) {
	n := newNode(t, filePool("p", t.TempDir(), "1Gi"))
	n.fill(placement.Ext4)
	lease := must(n.Volumes.Lock(t.Context(), "v"))
	root := must(filesystem.OpenRoot(must(lease.Device())))
	defer root.Close()
	lease.Unlock()
	n.crash(failpoint.CreateOpened, "snapshot")
	if err := root.Frozen(func(bool) error { n.open(); return nil }); err == nil {
		t.Error("the filesystem was still frozen after the start")
	}
}

func TestAKilledGrowthIsFinishedAtTheNextStart(t *testing.T) {
	eachPoint(t, "file", []failpoint.Point{
		failpoint.GrowRecorded, failpoint.GrowAllocated, failpoint.GrowExtended, failpoint.GrowMade, failpoint.GrowCommitted, failpoint.StageFilled,
	}, func(n *node, point failpoint.Point, _ *testbed.Disk) {
		n.fill(placement.Btrfs)
		n.crash(point, "grow")
		n.open()
		if size := must(n.Volumes.Get("v")).SizeBytes; size != 512*units.Mi {
			n.t.Errorf("it has %d bytes", size)
		}
		wantSize(n.t, n.mount("v"), 512*units.Mi)
		wantData(n.t, n.mount("v"))
	})
}

func TestAKilledFirstStageOfACopyIsFinishedByTheNext(t *testing.T) {
	for _, fsType := range []string{placement.Ext4, placement.Btrfs} {
		eachPoint(t, fsType, []failpoint.Point{failpoint.StageRenewed, failpoint.StageFilled}, func(n *node, point failpoint.Point, _ *testbed.Disk) {
			n.fill(fsType)
			n.restore(must(n.Volumes.Get("v")), 320*units.Mi)
			n.crash(point, "stage", "restored")
			n.open()
			wantSize(n.t, n.mount("restored"), 280*units.Mi)
			wantData(n.t, n.mount("restored"))
		})
	}
}

func TestASourceIsKeptForACopyThatIsReserved(t *testing.T) {
	n := newNode(t, filePool("p", t.TempDir(), "1Gi"))
	must(n.Volumes.Create(t.Context(), demand("v")))
	clone := demand("clone")
	clone.Source = "v"
	must(n.Volumes.Reserve(t.Context(), []placement.Demand{clone}))
	wantError(t, n.Volumes.Delete(t.Context(), "v"), model.ErrInUse)
	must(n.Volumes.Create(t.Context(), clone))
	check(t, n.Volumes.Delete(t.Context(), "v"))
}

//go:build root

package storage_test

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

// wantMode mounts a volume, compares the mode of its root, and returns that directory.
func (n *node) wantMode(name string, want fs.FileMode) string {
	n.t.Helper()
	root := filepath.Dir(n.mount(name))
	if got := must(os.Stat(root)).Mode().Perm(); got != want {
		n.t.Errorf("the root of %s has the mode %o, want %o", name, got, want)
	}
	return root
}

func TestOnlyANewVolumeIsMadeWritableByAll(t *testing.T) {
	for _, fsType := range []string{placement.Ext4, placement.XFS, placement.Btrfs} {
		t.Run(fsType, func(t *testing.T) {
			n := newNode(t, filePool("p", t.TempDir(), "1Gi"))
			v := must(n.Volumes.Create(t.Context(), placement.Demand{Name: "v", Pool: "p", FSType: fsType}))
			root := n.wantMode("v", 0o777)
			check(t, os.Chmod(root, 0o755))
			check(t, filesystem.Unmount(root))
			n.wantMode("v", 0o755)
			n.restore(v, 0)
			n.wantMode("restored", 0o755)
		})
	}
}

func TestACopyOfAVolumeThatWasNeverMountedIsWritableByAll(t *testing.T) {
	n := newNode(t, filePool("p", t.TempDir(), "1Gi"))
	v := must(n.Volumes.Create(t.Context(), demand("v")))
	must(n.Volumes.Create(t.Context(), placement.Demand{Name: "clone", Pool: "p", FSType: v.FSType, Source: "v"}))
	n.restore(must(n.Volumes.Snapshot(t.Context(), model.SnapshotRequest{Name: "s", Source: "v"})), 0)
	for _, name := range []string{"clone", "restored", "v"} {
		n.wantMode(name, 0o777)
	}
}

func TestAVolumeIsWritableByAllAfterAKilledCreateOrFirstStage(t *testing.T) {
	for _, kind := range []string{"file", "whole"} {
		eachPoint(t, kind, []failpoint.Point{failpoint.CreateFormatted, failpoint.StageMounted}, func(n *node, point failpoint.Point, _ *testbed.Disk) {
			if point == failpoint.CreateFormatted {
				n.crash(point, "create")
			} else {
				must(n.Volumes.Create(n.t.Context(), demand("v")))
				n.crash(point, "stage", "v")
			}
			n.open()
			n.wantMode("v", 0o777)
		})
	}
}

func TestAVolumeWithDataKeepsItsModeWhateverTheLedgerSays(t *testing.T) {
	n := newNode(t, filePool("p", t.TempDir(), "1Gi"))
	must(n.Volumes.Create(t.Context(), demand("v")))
	n.crash(failpoint.StageMounted, "stage", "v")
	check(t, os.WriteFile(filepath.Join(n.dir, "v", "data"), nil, 0o600))
	n.open()
	n.wantMode("v", 0o755)
}

//go:build root

package agent_test

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"
	"google.golang.org/grpc/codes"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

var filesystems = []string{placement.Ext4, placement.XFS, placement.Btrfs}

func (n *node) snapshot(name string, of model.Volume) (model.Volume, error) {
	if _, err := n.CreateSnapshot(n.t.Context(), &spec.CreateSnapshotRequest{Name: name, SourceVolumeId: of.Name}); err != nil {
		return model.Volume{}, err
	}
	return n.Volumes.Get(name)
}

func (n *node) copyOf(source model.Volume, name, fsType string, bytes int64) (model.Volume, error) {
	from := &spec.VolumeContentSource{Type: &spec.VolumeContentSource_Volume{Volume: &spec.VolumeContentSource_VolumeSource{VolumeId: source.Name}}}
	if source.IsSnapshot() {
		from.Type = &spec.VolumeContentSource_Snapshot{Snapshot: &spec.VolumeContentSource_SnapshotSource{SnapshotId: source.Name}}
	}
	if _, err := n.CreateVolume(n.t.Context(), &spec.CreateVolumeRequest{
		Name: name, CapacityRange: &spec.CapacityRange{RequiredBytes: bytes}, Parameters: map[string]string{"pool": "p"},
		VolumeCapabilities: []*spec.VolumeCapability{capability(fsType)}, VolumeContentSource: from,
	}); err != nil {
		return model.Volume{}, err
	}
	return n.Volumes.Get(name)
}

// poolOn puts the pool's directory on a filesystem of its own.
func (n *node) poolOn(fsType string, bytes int64) {
	disk, directory := testbed.NewDisk(n.t, bytes), n.t.TempDir()
	check(n.t, filesystem.Format(n.t.Context(), fsType, disk.Path))
	check(n.t, filesystem.Mount(disk.Path, directory, fsType, nil))
	check(n.t, os.Symlink(directory, n.poolDir()))
	n.t.Cleanup(func() {
		for _, v := range must(n.View().Volumes()) {
			check(n.t, n.Volumes.Delete(n.t.Context(), v.Name))
		}
		check(n.t, n.SetPools(context.WithoutCancel(n.t.Context()), nil))
		check(n.t, filesystem.Unmount(directory))
	})
	n.filePool("2Gi")
}

func totalBytes(path string) int64 {
	bytes, _, err := filesystem.Usage(path)
	return must(bytes, err).Total
}

func wantRefusal(t *testing.T, err error, code codes.Code, cause string) {
	t.Helper()
	if wantCode(t, err, code); err != nil && !strings.Contains(err.Error(), cause) {
		t.Errorf("got %v, want it to say %q", err, cause)
	}
}

func TestCopiesOfAMountedVolumeHaveItsUnsyncedWritesAndMountBesideIt(t *testing.T) {
	for _, fsType := range filesystems {
		t.Run(fsType, func(t *testing.T) {
			n := newNode(t)
			n.filePool("2Gi")
			source := n.create("source", fsType, 32*units.Mi)
			file := dataPath(source, n.mount(source))
			check(t, os.WriteFile(file, []byte("first"), 0o600))
			snapshot := must(n.snapshot("snapshot", source))
			check(t, os.WriteFile(file, []byte("second"), 0o600))
			clone := must(n.copyOf(source, "clone", fsType, source.SizeBytes))
			n.wantData(clone, "second")
			n.write(clone, "third")
			small := totalBytes(n.target(source))
			n.unmount(source)
			n.wantData(source, "second")

			check(t, n.Volumes.Delete(t.Context(), source.Name))
			restored := must(n.copyOf(snapshot, "restored", fsType, 2*source.SizeBytes))
			n.mount(clone)
			if large := totalBytes(n.mount(restored)); large < small+source.SizeBytes*3/4 {
				t.Errorf("restored into twice the size, %d bytes became %d", small, large)
			}
			n.unmount(clone)
			n.wantData(restored, "first")
			if again := must(n.snapshot("snapshot", source)); again != snapshot {
				t.Errorf("asking again gave %+v, not %+v", again, snapshot)
			}
		})
	}
}

func TestARawVolumeInUseIsCopiedOnlyByReflink(t *testing.T) {
	for _, beneath := range []string{placement.Ext4, placement.XFS} {
		t.Run(beneath, func(t *testing.T) {
			n := newNode(t)
			n.poolOn(beneath, 320*units.Mi)
			source := n.create("source", "", 8*units.Mi)
			device := must(os.OpenFile(n.mount(source), os.O_WRONLY, 0))
			must(device.WriteString("first"))
			snapshot, err := n.snapshot("snapshot", source)
			check(t, device.Close())
			prober := must(os.Open(testbed.LoopsUnder(must(os.Readlink(n.poolDir())))[0]))
			n.unmount(source)
			if beneath == placement.Ext4 {
				wantRefusal(t, err, codes.FailedPrecondition, "stop its pod")
				time.AfterFunc(100*time.Millisecond, func() { _ = prober.Close() })
				snapshot, err = n.snapshot("snapshot", source)
			} else {
				check(t, prober.Close())
			}
			check(t, err)
			if extents := testbed.Command(t, "filefrag", "-v", filepath.Join(n.poolDir(), "snapshot.img")); strings.Contains(extents, "shared") {
				t.Errorf("the snapshot holds no space of its own:\n%s", extents)
			}
			n.write(source, "second")
			n.wantData(must(n.copyOf(snapshot, "restored", "", 0)), "first")
		})
	}
}

func TestACopyThatCannotBeMadeIsRefusedAndTakesNoSpace(t *testing.T) {
	n := newNode(t)
	n.filePool("80Mi")
	source := n.create("source", placement.Ext4, 32*units.Mi)
	snapshot := must(n.snapshot("snapshot", source))

	_, err := n.copyOf(snapshot, "v", placement.Ext4, 16*units.Mi)
	wantRefusal(t, err, codes.OutOfRange, "less than the 32Mi")
	_, err = n.copyOf(source, "v", "", 32*units.Mi)
	wantRefusal(t, err, codes.InvalidArgument, "its source has ext4")
	n.create("filler", "", n.Capacity().Pools[0].FreeBytes())
	_, err = n.snapshot("v", source)
	wantRefusal(t, err, codes.FailedPrecondition, "missing")
	wantCode(t, n.stage(snapshot), codes.NotFound)
	must(n.DeleteVolume(t.Context(), &spec.DeleteVolumeRequest{VolumeId: snapshot.Name}))
	must(n.DeleteSnapshot(t.Context(), &spec.DeleteSnapshotRequest{SnapshotId: source.Name}))
	if free := n.Capacity().Pools[0].FreeBytes(); free != 0 || len(n.View().VolumeNames()) != 3 {
		t.Errorf("%d bytes are free, with the volumes %v", free, n.View().VolumeNames())
	}

	used, spare := testbed.NewDisk(t, 16*units.Mi), testbed.NewDisk(t, 16*units.Mi)
	whole := newNode(t)
	whole.wholePool(used, spare)
	_, err = whole.snapshot("v", whole.create("source", "", units.Mi))
	wantRefusal(t, err, codes.FailedPrecondition, "use a VolumeSnapshotClass")
}

func TestAFilesystemThatABackupHookFrozeStaysFrozen(t *testing.T) {
	n := newNode(t)
	n.filePool("1Gi")
	source := n.create("source", placement.Ext4, 0)
	n.mount(source)
	lease := must(n.Volumes.Lock(t.Context(), source.Name))
	root := must(filesystem.OpenRoot(must(lease.Device())))
	lease.Unlock()
	// Frozen fails if anything else has thawed the filesystem.
	check(t, root.Frozen(func(bool) error {
		_, err := n.snapshot("snapshot", source)
		return err
	}))
	check(t, root.Close())
	n.unmount(source)
}

func TestSnapshotsComeBackWhenTheLedgerIsLost(t *testing.T) {
	n := newNode(t)
	n.filePool("1Gi")
	source := n.create("source", placement.Ext4, 0)
	n.write(source, "first")
	want := must(n.snapshot("snapshot", source))
	n.stop()
	check(t, os.Remove(filepath.Join(n.config.Root, "storage", "ledger.db")))
	n.start()
	if want.Rebuilt = true; must(n.Volumes.Get(want.Name)) != want {
		t.Errorf("got %+v, want %+v", must(n.Volumes.Get(want.Name)), want)
	}
	n.wantData(must(n.copyOf(want, "restored", placement.Ext4, 0)), "first")
}

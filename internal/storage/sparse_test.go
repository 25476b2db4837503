//go:build root

package storage_test

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

// onRaw stages a raw volume while do has its device.
func (n *node) onRaw(name string, do func(*os.File)) {
	n.t.Helper()
	(&rig{t: n.t, volumes: n.Volumes}).use(name, do)
}

// stripe writes every other MiB of a raw volume, that many in all.
func (n *node) stripe(name string, mebibytes int64) {
	n.onRaw(name, func(device *os.File) {
		for i := range mebibytes {
			must(device.WriteAt(bytes.Repeat([]byte{'a'}, int(units.Mi)), 2*i*units.Mi))
		}
	})
}

// wantStriped expects what stripe has written, and otherwise zeros.
func (n *node) wantStriped(name string, mebibytes int64) {
	n.t.Helper()
	n.onRaw(name, func(device *os.File) {
		got := must(os.ReadFile(device.Name()))
		want := make([]byte, len(got))
		for i := range mebibytes {
			copy(want[2*i*units.Mi:], bytes.Repeat([]byte{'a'}, int(units.Mi)))
		}
		if !bytes.Equal(got, want) {
			n.t.Errorf("volume %s has %d bytes that are not zero, want %d MiB in their places", name, len(got)-bytes.Count(got, []byte{0}), mebibytes)
		}
	})
}

func (n *node) reopenWithoutLedger() {
	n.close()
	check(n.t, os.Remove(n.ledgerPath()))
	n.open()
}

func (n *node) poolNamed(name string) placement.Pool {
	capacity, _ := n.Capacity().Pool(name)
	return capacity
}

// wantTaken expects a file to have about that many MiB of blocks, and a pool to have that much less than before.
func (n *node) wantTaken(image string, before placement.Pool, mebibytes int64) {
	n.t.Helper()
	var stat unix.Stat_t
	check(n.t, unix.Stat(image, &stat))
	now := n.poolNamed(before.Name)
	for what, got := range map[string]int64{
		"blocks": stat.Blocks * 512, "the pool's size": before.QuotaBytes - now.QuotaBytes, "the filesystem": before.FilesystemBytes - now.FilesystemBytes,
	} {
		if got < (mebibytes-1)*units.Mi || got > (mebibytes+2)*units.Mi {
			n.t.Errorf("the snapshot takes %s of %s, want %d MiB", units.Bytes(got), what, mebibytes)
		}
	}
}

func TestAFileSnapshotTakesRoomOnlyForItsData(t *testing.T) {
	for _, fsType := range []string{placement.Ext4, placement.XFS} {
		t.Run(fsType, func(t *testing.T) {
			directory := onDrive(t, fsType, 512)
			n := newNode(t, filePool("p", directory, "144Mi"))
			n.allocate("v", 128)
			n.stripe("v", 10)
			before, image := n.capacity(), filepath.Join(directory, "s.img")
			snapshot := must(n.Volumes.Snapshot(t.Context(), model.SnapshotRequest{Name: "s", Source: "v"}))
			n.wantTaken(image, before, 10)
			if strings.Contains(testbed.Command(t, "filefrag", "-v", image), "shared") {
				t.Error("the snapshot shares blocks with its source")
			}
			_, err := n.Volumes.Snapshot(t.Context(), model.SnapshotRequest{Name: "second", Source: "v"})
			wantMisfit(t, err)

			n.reopenWithoutLedger()
			n.run()
			n.wantSound()
			n.wantTaken(image, before, 10)
			check(t, n.Volumes.Delete(t.Context(), "v"))
			n.restore(snapshot, 128*units.Mi)
			n.wantStriped("restored", 10)
		})
	}
}

func TestASnapshotOnBtrfsCountsNoBlockThatWasNeverWritten(t *testing.T) {
	p := filePool("p", onDrive(t, placement.Btrfs, 512), "144Mi")
	p.Spec.File.AllowUnguaranteedSpace = true
	n := newNode(t, p)
	n.allocate("v", 128)
	n.stripe("v", 10)
	snapshot := must(n.Volumes.Snapshot(t.Context(), model.SnapshotRequest{Name: "s", Source: "v"}))
	testbed.WantEqual(t, "what the snapshot holds", snapshot.HeldBytes, 10*units.Mi)
	check(t, n.Volumes.Delete(t.Context(), "v"))
	n.restore(snapshot, 128*units.Mi)
	n.wantStriped("restored", 10)
}

func TestASnapshotThatIsAllocatedInFullCountsInFull(t *testing.T) {
	directory := onDrive(t, placement.Ext4, 512)
	n := newNode(t, filePool("p", directory, "128Mi"))
	n.allocate("v", 32)
	n.stripe("v", 2)
	before, image := n.capacity(), filepath.Join(directory, "s.img")
	snapshot := must(n.Volumes.Snapshot(t.Context(), model.SnapshotRequest{Name: "s", Source: "v"}))
	// This is how release 0.1.0 left one.
	n.close()
	testbed.Command(t, "fallocate", "--length", "32MiB", image)
	state := must(ledger.Read(n.ledgerPath()))
	record := state.Volumes.Get("s")
	record.HeldBytes = 0
	state.Volumes.Put(record)
	check(t, ledger.Create(n.ledgerPath(), state))
	n.open()
	n.wantTaken(image, before, 32)
	n.reopenWithoutLedger()
	n.wantTaken(image, before, 32)
	n.restore(snapshot, 32*units.Mi)
	n.wantStriped("restored", 2)
}

// Nothing tells how much data a whole disk has before it is read.
func TestASnapshotThatOutgrowsItsRoomFailsAndTakesNothingFromOthers(t *testing.T) {
	for _, limit := range []string{"the pool's size", "the filesystem"} {
		t.Run(limit, func(t *testing.T) {
			directory := onDrive(t, placement.Ext4, 512)
			disks := wholePool("disks", "Wipe", testbed.NewDisk(t, 128*units.Mi))
			n := newNode(t, filePool("p", directory, map[string]string{"the pool's size": "64Mi"}[limit]), disks)
			n.run()
			must(n.Volumes.Create(t.Context(), placement.Demand{Name: "v", Pool: "disks"}))
			promised := rawDemand("promised", n.capacity().FreeBytes()/units.Mi-24)
			must(n.Volumes.Reserve(t.Context(), []placement.Demand{promised}))
			request := model.SnapshotRequest{Name: "s", Source: "v", Pool: "p"}

			n.stripe("v", 20)
			must(n.Volumes.Snapshot(t.Context(), request))
			check(t, n.Volumes.Delete(t.Context(), "s"))

			n.stripe("v", 28)
			_, err := n.Volumes.Snapshot(t.Context(), request)
			wantMisfit(t, err)
			if left := filesIn(directory); len(left) > 0 || n.capacity().FreeBytes() < 23*units.Mi {
				t.Errorf("it has left %v, and %d bytes free", left, n.capacity().FreeBytes())
			}
			must(n.Volumes.Create(t.Context(), promised))
			if space, _, err := filesystem.Usage(directory); err != nil || space.Available < 32*units.Mi {
				t.Errorf("the filesystem has %d bytes left: %v", space.Available, err)
			}
		})
	}
}

// sendAll has a transfer copy a volume that no pod has, and returns how that has ended.
func (n *node) sendAll(id string, d placement.Demand, v model.Volume) volumes.SendStatus {
	transfers := n.Volumes.Transfers
	receiver := must(transfers.Receive(n.t.Context(), d, v.SizeBytes))
	sender := transfers.Send(volumes.Sending{ID: id, Volume: v.Name, Move: d.Incoming.Of != ""})
	sender.Steer(volumes.Wish{Target: receiver, Cutover: true})
	testbed.Eventually(n.t, func() error {
		if status := sender.Status(); status.Stage != volumes.StageSent && status.Stage != volumes.StageFailed {
			return errors.New(string(status.Stage) + ": " + status.Reason)
		}
		return nil
	})
	return sender.Status()
}

func TestASnapshotThatMovesTakesRoomOnlyForItsData(t *testing.T) {
	directory := onDrive(t, placement.Ext4, 512)
	n := newNode(t, filePool("p", t.TempDir(), "1Gi"), filePool("to", directory, "16Mi"), filePool("small", t.TempDir(), "8Mi"))
	n.allocate("v", 128)
	n.stripe("v", 10)
	snapshot, transfers := must(n.Volumes.Snapshot(t.Context(), model.SnapshotRequest{Name: "s", Source: "v"})), n.Volumes.Transfers
	_, err := transfers.Receive(t.Context(), snapshot.Destination("refused", "small"), snapshot.SizeBytes)
	wantMisfit(t, err)

	snapshot.HeldBytes = units.Mi // The room that is set aside may prove too little.
	if status := n.sendAll("failed", snapshot.Destination("failed", "small"), snapshot); status.Stage != volumes.StageFailed || !strings.Contains(status.Reason, "missing") {
		t.Errorf("a move into too little room is %+v", status)
	}
	check(t, transfers.Undo(t.Context(), "failed"))
	testbed.WantEqual(t, "the room that is left", n.poolNamed("small").FreeBytes(), 8*units.Mi)

	before := n.poolNamed("to")
	testbed.WantEqual(t, "the move's stage", n.sendAll("done", snapshot.Destination("done", "to"), snapshot).Stage, volumes.StageSent)
	check(t, transfers.Commit(t.Context(), "done"))
	check(t, transfers.Release("done", "").Wait(t.Context()))
	n.wantTaken(filepath.Join(directory, "s.img"), before, 10)
	n.restore(snapshot, 128*units.Mi)
	n.wantStriped("restored", 10)
}

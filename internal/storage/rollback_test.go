//go:build root

package storage_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

func rollbackTo(snapshot, id string) model.RollbackRequest {
	return model.RollbackRequest{ID: id, Volume: "v", Snapshot: snapshot, KeepAs: "kept-" + id}
}

func noSteps() volumes.RollbackSteps {
	return volumes.RollbackSteps{Patience: time.Minute, Stop: func() {}, Stopped: func() {}, Kept: func(context.Context, model.Volume) error { return nil }}
}

func rollBack(e *storage.Engine, r model.RollbackRequest, steps volumes.RollbackSteps) error {
	if err := e.Volumes.BeginRollback(context.Background(), r, steps); err != nil {
		return err
	}
	return e.Volumes.AwaitRollback(context.Background(), r.Volume, r.ID)
}

// history is the volume "v" in the pool "p", beside the file pool "q".
type history struct {
	*node
	fsType string
}

func newHistory(t *testing.T, p v1alpha1.Pool, d placement.Demand) *history {
	h := &history{node: newNode(t, p, filePool("q", t.TempDir(), "2Gi")), fsType: d.FSType}
	h.run()
	d.Name, d.Pool, d.ClaimNamespace, d.ClaimName = "v", "p", "ns", "data"
	testbed.Eventually(t, func() error { _, err := h.Volumes.Create(t.Context(), d); return err }) // A new disk is read first.
	return h
}

// use calls do with the file or device that has a volume's data, and then unstages that.
func (h *history) use(name string, do func(data string)) {
	h.t.Helper()
	v := must(h.Volumes.Lock(h.t.Context(), name))
	defer v.Unlock()
	dir := filepath.Join(h.dir, name)
	check(h.t, v.Stage(h.t.Context(), volumes.Staging{Path: dir, Key: "key"}))
	defer func() { check(h.t, errors.Join(filesystem.Release(dir), v.Detach(h.t.Context()))) }()
	if h.fsType == "" {
		do(must(v.Device()).Path)
	} else {
		do(filepath.Join(dir, "data"))
	}
}

// edition is data that differs from any other's in many chunks, and is longer the later it is.
func edition(n int) []byte { return bytes.Repeat(fmt.Appendf(nil, "edition%d", n), n*int(units.Mi)/4) }

func (h *history) write(n int) {
	h.use("v", func(data string) {
		f := must(os.OpenFile(data, os.O_WRONLY|os.O_CREATE, 0o600))
		must(f.Write(edition(n)))
		check(h.t, errors.Join(f.Sync(), f.Close()))
	})
}

func (h *history) want(name string, n int) {
	h.t.Helper()
	h.use(name, func(data string) {
		got := must(os.ReadFile(data))
		if v := must(h.Volumes.Get(name)); v.Encrypted && h.fsType == "" {
			got = got[:len(edition(n))] // What was never written does not decrypt to zeros.
		}
		if !bytes.Equal(bytes.TrimRight(got, "\x00"), edition(n)) {
			h.t.Errorf("%s does not have just edition %d: it starts with %.8q", name, n, got)
		}
	})
}

func (h *history) snapshot(name, pool string) {
	must(h.Volumes.Snapshot(h.t.Context(), model.SnapshotRequest{Name: name, Source: "v", Pool: pool, ObjectNamespace: "ns", ObjectName: name}))
}

// goesBackAndForth grows the volume if it can, and goes back to before its first staging too.
func (h *history) goesBackAndForth(pool string, grow bool) {
	t := h.t
	h.snapshot("new", pool)
	h.write(1)
	h.snapshot("s", pool)
	size := must(h.Volumes.Get("v")).SizeBytes
	if grow {
		size = must(h.Volumes.Expand(t.Context(), "v", 2*size, 0)).SizeBytes
	}
	h.write(2)
	before := h.View().State.Volumes.Get("v")
	check(t, rollBack(h.Engine, rollbackTo("s", "a"), noSteps()))
	h.want("v", 1)
	if v := h.View().State.Volumes.Get("v"); v.SizeBytes != size || v.Due.Fill && h.fsType != "" || v.Disk != before.Disk || v.ID != before.ID || v.LVM.Name != before.LVM.Name {
		t.Errorf("the volume is %+v, and was %+v", v, before)
	}
	testbed.WantEqual(t, "the kept snapshot", must(h.Volumes.Get("rollback-a")).Binding(), model.Binding{Namespace: "ns", Name: "kept-a"})
	check(t, h.Volumes.Delete(t.Context(), "s"))
	check(t, rollBack(h.Engine, rollbackTo("new", "b"), noSteps()))
	h.use("v", func(data string) {
		if got, _ := os.ReadFile(data); bytes.Contains(got, []byte("edition")) {
			t.Error("a volume that was new has data")
		}
	})
	check(t, rollBack(h.Engine, rollbackTo("rollback-a", "c"), noSteps()))
	h.reopen(true)
	h.want("v", 2)
}

func TestARollbackGoesBackInPlaceAndKeepsThePresent(t *testing.T) {
	for _, fsType := range []string{"", placement.Ext4, placement.XFS, placement.Btrfs} {
		t.Run("file "+fsType, func(t *testing.T) {
			newHistory(t, filePool("p", t.TempDir(), "2Gi"), placement.Demand{Bytes: diskBytes, FSType: fsType}).goesBackAndForth("", true)
		})
	}
	for fsType, size := range map[string]int64{"": diskBytes + 3*512, placement.Ext4: diskBytes, placement.Btrfs: 256 * units.Mi} {
		t.Run("whole "+fsType, func(t *testing.T) {
			disk := testbed.NewDisk(t, size)
			h := newHistory(t, wholePool("p", v1alpha1.AfterUseWipe, disk), placement.Demand{FSType: fsType})
			h.goesBackAndForth("q", false)
			// The disk proves itself by what the rollback has left on it.
			check(t, rollBack(h.Engine, rollbackTo("new", "d"), noSteps()))
			h.close()
			disk.Unplug(t)
			disk.Attach(t)
			h.reopen(false)
			h.write(1)
		})
	}
}

func TestARollbackFollowsAVolumeThatHasMoved(t *testing.T) {
	s := newSite(t, route{placement.File, placement.Whole, false}, placement.Ext4)
	h := &history{node: s.from, fsType: s.fsType}
	h.write(1)
	h.snapshot("s", "")
	h.write(2)
	m := s.start()
	m.await(volumes.StageCaughtUp)
	wantError(t, rollBack(h.Engine, rollbackTo("s", "a"), noSteps()), model.ErrInUse)
	s.finish(m)
	check(t, rollBack(h.Engine, rollbackTo("s", "a"), noSteps()))
	h.want("v", 1)
}

func TestARollbackThatCannotWorkChangesNothing(t *testing.T) {
	h := newHistory(t, filePool("p", t.TempDir(), "37Mi"), placement.Demand{Bytes: diskBytes})
	ctx, steps := t.Context(), noSteps()
	steps.Stop = func() { t.Error("its pods are stopped") }
	h.write(1)
	h.snapshot("s", "")
	h.write(2)
	h.allocate("other", 16)
	must(h.Volumes.Snapshot(ctx, model.SnapshotRequest{Name: "others", Source: "other", Pool: "q", ObjectNamespace: "ns"}))
	must(h.Volumes.Snapshot(ctx, model.SnapshotRequest{Name: "foreign", Source: "v", Pool: "q", ObjectNamespace: "elsewhere"}))
	for snapshot, words := range map[string]string{"none": "not found", "other": "not found", "v": "not found", "others": "of another volume", "foreign": "another namespace"} {
		wantMessage(t, rollBack(h.Engine, rollbackTo(snapshot, "a"), steps), words)
	}
	wantMisfit(t, rollBack(h.Engine, rollbackTo("s", "a"), steps))

	// A pod that does not stop, and a snapshot that nobody could see, end it too.
	r, steps := rollbackTo("s", "a"), noSteps()
	r.KeepIn, steps.Patience = "q", 0
	h.startPod("v")
	wantError(t, rollBack(h.Engine, r, steps), model.ErrInUse)
	h.stopPod()
	steps.Patience, steps.Kept = time.Minute, func(context.Context, model.Volume) error { return os.ErrPermission }
	wantError(t, rollBack(h.Engine, r, steps), os.ErrPermission)
	h.want("v", 2)
}

func TestARollbackKeepsWhatItsPodWroteLast(t *testing.T) {
	h := newHistory(t, filePool("p", t.TempDir(), "1Gi"), placement.Demand{FSType: placement.Ext4})
	h.write(1)
	h.snapshot("s", "")
	data, steps, stopped := h.startPod("v"), noSteps(), make(chan error, 1)
	steps.Stop = func() {
		go func() { stopped <- errors.Join(os.WriteFile(data, edition(2), 0o600), stopPod(h.Engine, h.dir, "v")) }()
	}
	steps.Kept = func(context.Context, model.Volume) error {
		_, err := startPod(h.Engine, h.dir, "v")
		wantMessage(t, err, "being rolled back")
		wantMessage(t, rollBack(h.Engine, rollbackTo("s", "b"), noSteps()), "another rollback")
		wantError(t, h.Volumes.Delete(t.Context(), "s"), model.ErrInUse)
		return nil
	}
	check(t, errors.Join(rollBack(h.Engine, rollbackTo("s", "a"), steps), <-stopped))
	h.want("v", 1)
	h.copyTo("rollback-a", "restored", "p")
	h.want("restored", 2)
}

// crashRollback leaves the storage open, and doing no upkeep.
func (h *history) crashRollback(at failpoint.Point, loseLedger bool) {
	h.write(1)
	h.snapshot("s", "q")
	h.write(3)
	if h.crash(at, "rollback"); loseLedger {
		check(h.t, os.Remove(h.ledgerPath()))
	}
	h.open()
}

// survivesCrash expects the volume to be as it was, or else to be of no use until the rollback is finished.
func (h *history) survivesCrash(at failpoint.Point, loseLedger bool) {
	t := h.t
	h.crashRollback(at, loseLedger)
	v := must(h.Volumes.Get("v"))
	if v.RollingBackTo != "" {
		_, err := startPod(h.Engine, h.dir, "v")
		wantError(t, err, model.ErrInUse)
		_, err = h.Volumes.Snapshot(t.Context(), model.SnapshotRequest{Name: "half", Source: "v", Pool: "q"})
		wantError(t, err, model.ErrInUse)
		_, err = h.Volumes.Expand(t.Context(), "v", 2*v.SizeBytes, 0)
		wantError(t, err, model.ErrInUse)
		wantError(t, h.Volumes.Delete(t.Context(), "s"), model.ErrInUse)
		h.wantFinding("its rollback to s is unfinished")
	}
	if h.run(); v.RollbackID == "" {
		if at != failpoint.RollbackKept && (at != failpoint.RollbackRecorded || !loseLedger) {
			t.Error("the rollback is forgotten")
		}
		h.want("v", 3)
		return
	}
	check(t, h.Volumes.AwaitRollback(t.Context(), "v", "a"))
	h.want("v", 1)
	h.copyTo("rollback-a", "restored", "q")
	h.want("restored", 3)
}

func TestAKilledRollbackIsFinishedOrHasChangedNothing(t *testing.T) {
	for _, point := range []failpoint.Point{
		failpoint.RollbackKept, failpoint.RollbackRecorded, failpoint.RollbackLabelled, failpoint.RollbackAdvanced, failpoint.RollbackWritten, failpoint.RollbackUnlabelled,
	} {
		for _, lost := range []bool{false, true} {
			t.Run(fmt.Sprintf("file %s lost=%t", point, lost), func(t *testing.T) {
				newHistory(t, filePool("p", t.TempDir(), "1Gi"), placement.Demand{Bytes: diskBytes}).survivesCrash(point, lost)
			})
			t.Run(fmt.Sprintf("whole %s lost=%t", point, lost), func(t *testing.T) {
				newHistory(t, wholePool("p", v1alpha1.AfterUseWipe, testbed.NewDisk(t, 2*diskBytes)), placement.Demand{FSType: placement.Ext4}).survivesCrash(point, lost)
			})
		}
	}
}

func TestAnOldLedgerNeitherStagesNorRepeatsARollback(t *testing.T) {
	h := newHistory(t, filePool("p", t.TempDir(), "1Gi"), placement.Demand{Bytes: diskBytes})
	before := must(os.ReadFile(h.ledgerPath()))
	h.crashRollback(failpoint.RollbackAdvanced, false)
	h.close()
	during := must(os.ReadFile(h.ledgerPath()))
	for _, old := range [][]byte{before, during} {
		h.close()
		check(t, os.WriteFile(h.ledgerPath(), old, 0o600))
		h.reopen(false)
		h.wantFinding("may be an old one")
		if _, err := startPod(h.Engine, h.dir, "v"); err == nil {
			t.Fatal("it is staged")
		}
		h.reopen(true)
		check(t, h.Volumes.AwaitRollback(t.Context(), "v", "a"))
		if bytes.Equal(old, before) {
			h.want("v", 1)
			h.write(2)
		}
	}
	h.want("v", 2)
}

func TestARootsBackupDoesNotRepeatADisksRollback(t *testing.T) {
	disk := testbed.NewDisk(t, 2*diskBytes)
	h := newHistory(t, wholePool("p", v1alpha1.AfterUseWipe, disk), placement.Demand{FSType: placement.Ext4})
	h.crashRollback(failpoint.RollbackAdvanced, false)
	backup := t.TempDir()
	testbed.Command(t, "cp", "-a", h.config.Root, backup)
	h.run()
	check(t, h.Volumes.AwaitRollback(t.Context(), "v", "a"))
	h.write(2)
	h.close()
	check(t, os.RemoveAll(h.config.Root))
	testbed.Command(t, "cp", "-a", filepath.Join(backup, "root"), h.config.Root)
	h.reopen(false)
	testbed.Eventually(t, func() error {
		if job, _ := h.Volumes.RollbackJob(rollbackTo("s", "a")); !strings.Contains(job.Reason, "a copy or a backup") {
			return fmt.Errorf("the job is %+v", job)
		}
		return nil
	})
	if !bytes.Contains(must(os.ReadFile(disk.Path)), edition(2)[:4096]) {
		t.Error("the disk has been overwritten")
	}
	check(t, rollBack(h.Engine, rollbackTo("rollback-a", "b"), noSteps()))
	h.want("v", 3)
}

func TestARollbackWhoseSnapshotIsLostGivesWayToAnotherOrToDeletion(t *testing.T) {
	for _, way := range []string{"another", "deletion"} {
		t.Run(way, func(t *testing.T) {
			h := newHistory(t, filePool("p", t.TempDir(), "1Gi"), placement.Demand{Bytes: diskBytes})
			h.crashRollback(failpoint.RollbackAdvanced, false)
			image := filepath.Join(h.View().State.Volumes.Get("s").Directory, "s.img")
			check(t, os.Remove(image))
			h.run()
			testbed.Eventually(t, func() error {
				if job, _ := h.Volumes.RollbackJob(rollbackTo("s", "a")); job.State != model.JobRetrying {
					return fmt.Errorf("the job is %+v", job)
				}
				return nil
			})
			if way == "deletion" {
				check(t, h.Volumes.Delete(t.Context(), "v"))
			} else {
				check(t, rollBack(h.Engine, rollbackTo("rollback-a", "b"), noSteps()))
				h.want("v", 3)
				_, err := h.Volumes.Get("rollback-b")
				wantError(t, err, model.ErrNotFound)
			}
			check(t, h.Volumes.Delete(t.Context(), "s"))
		})
	}
}

func TestAStandbyFollowsARollback(t *testing.T) {
	s := newStandbySite(t, placement.File, "1Gi")
	h := &history{node: s.from, fsType: s.fsType}
	s.protect("v")
	h.write(1)
	h.snapshot("s", "")
	check(t, os.WriteFile(h.startPod("v"), edition(2), 0o600))
	s.refresh()
	steps := noSteps()
	steps.Stop = h.stopPod
	check(t, rollBack(h.Engine, rollbackTo("s", "a"), steps))
	h.startPod("v")
	s.refresh()
	if !bytes.Equal(must(os.ReadFile(s.promoted("v"))), edition(1)) {
		t.Error("the standby does not have what the volume was rolled back to")
	}
}

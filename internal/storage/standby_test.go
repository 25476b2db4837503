//go:build root

package storage_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/transfer"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

func standbyID(volume string) string { return model.TransferID("standby", volume) }

// keepStandby has a node keep the standby of another's volume in the pool "q", and its journal in "j".
func keepStandby(from, to *storage.Engine, name string) (transfer.Target, error) {
	v := must(from.Volumes.Get(name))
	d := model.StandbyDemand(standbyID(name), v1alpha1.TransferTarget{
		Volume: name, SourceBytes: v.SizeBytes, Epoch: v.Epoch, Pool: "q", FSType: v.FSType, ClaimNamespace: v.ClaimNamespace, ClaimName: v.ClaimName,
	})
	return to.Volumes.Standbys.Keep(context.Background(), d, "j", time.Hour)
}

// protect does what a controller and its agents do for the standbys of one pod. They are refreshed only on request.
func protect(from, to *storage.Engine, through func(transfer.Target) transfer.Target, names ...string) {
	var wishes []volumes.Protection
	for _, name := range names {
		wishes = append(wishes, volumes.Protection{ID: standbyID(name), Volume: name, Set: "pod", Target: through(must(keepStandby(from, to, name)))})
	}
	must(0, from.Volumes.Standbys.Protect(context.Background(), wishes))
}

func directly(target transfer.Target) transfer.Target { return target }

func refresh(from *storage.Engine) error {
	return from.Volumes.Standbys.Refresh(context.Background(), "pod", false)
}

func promote(to *storage.Engine, name string) error {
	return to.Volumes.Standbys.Promote(context.Background(), standbyID(name), name, 1, 0)
}

// newStandbySite has the volumes "v" and "wal" in a file pool, and a second node for standbys, with that much room for journals.
func newStandbySite(t *testing.T, kind placement.Kind, journals string) *site {
	s := newSite(t, route{placement.File, kind, true}, placement.Ext4)
	s.places["j"] = t.TempDir()
	s.to.setPools(append(slices.Clone(s.to.Pools()), filePool("j", s.places["j"], journals))...)
	must(s.from.Volumes.Create(t.Context(), placement.Demand{Name: "wal", Pool: "p", Bytes: movedBytes, FSType: placement.Ext4}))
	return s
}

func (s *site) protect(names ...string) { protect(s.from.Engine, s.to.Engine, directly, names...) }
func (s *site) refresh()                { s.t.Helper(); check(s.t, refresh(s.from.Engine)) }
func (s *site) source() volumes.SourceStatus {
	return s.from.Volumes.Standbys.Sources()[0]
}

// promoted returns the data of a volume, once that has been promoted.
func (s *site) promoted(name string) string {
	s.t.Helper()
	check(s.t, promote(s.to.Engine, name))
	check(s.t, s.to.Volumes.Standbys.Erase(s.t.Context(), standbyID(name)))
	if v := must(s.to.Volumes.Get(name)); v.Epoch != 1 || v.Role != "" || v.State != model.VolumeReady {
		s.t.Errorf("the promoted volume is %+v", v)
	}
	return s.to.startPod(name)
}

// day is the content of a file: that many MiB of one word.
func day(word string, mebibytes int) []byte {
	return bytes.Repeat([]byte(fmt.Sprintf("%-8.8s", word)), mebibytes<<17)
}

func (s *site) wantDay(data, word string, mebibytes int) {
	s.t.Helper()
	if got := must(os.ReadFile(data)); !bytes.Equal(got, day(word, mebibytes)) {
		s.t.Errorf("%s has %d bytes from %.8q to %q, want %d MiB of %q", data, len(got), got, got[max(0, len(got)-8):], mebibytes, word)
	}
}

func TestAPodsStandbysShowOneMomentOfAllItsClaims(t *testing.T) {
	s := newStandbySite(t, placement.File, "1Gi")
	files := []*os.File{must(os.Create(s.from.startPod("wal"))), must(os.Create(s.from.startPod("v")))}
	var written atomic.Int64
	var stopped atomic.Bool
	var running sync.WaitGroup
	running.Go(func() {
		for ; !stopped.Load(); written.Add(1) {
			for _, f := range files {
				must(f.WriteAt(fmt.Appendf(nil, "%09d", written.Load()+1), 0))
				must(0, f.Sync())
			}
		}
		must(0, errors.Join(files[0].Close(), files[1].Close()))
	})
	defer func() { stopped.Store(true); running.Wait() }()
	s.protect("v", "wal")
	var least int64
	for range 3 {
		testbed.Eventually(t, func() error {
			if written.Load() < least+8 {
				return errors.New("the writer is stuck")
			}
			return nil
		})
		least = written.Load()
		s.refresh()
	}
	if kept := s.to.Volumes.Standbys.List(); kept[0].Moment.IsZero() || kept[0].Moment != kept[1].Moment {
		t.Errorf("the standbys are %+v", kept)
	}
	serial := func(name string) int64 { return int64(must(strconv.Atoi(string(must(os.ReadFile(s.promoted(name))))))) }
	if wal, data := serial("wal"), serial("v"); data < least || wal != data && wal != data+1 {
		t.Errorf("the log has write %d and the data %d, after %d had been synced", wal, data, least)
	}
}

func TestAStandbyOnAWholeDiskShowsOneMomentAfterARestart(t *testing.T) {
	s := newStandbySite(t, placement.Whole, "1Gi")
	writer := startScribe(t, s.from.startPod("v"))
	s.protect("v")
	s.refresh()
	writer.goOn(t)
	least := writer.written.Load()
	s.refresh()
	s.to.reopen(true)
	wantOneMoment(t, s.promoted("v"), least)
}

func TestAStandbyOfXFSOrBtrfsShowsOneMoment(t *testing.T) {
	s := newStandbySite(t, placement.File, "1Gi")
	for _, fsType := range []string{placement.XFS, placement.Btrfs} {
		must(s.from.Volumes.Create(t.Context(), placement.Demand{Name: fsType, Pool: "p", FSType: fsType}))
		s.protect(fsType)
		writer := startScribe(t, s.from.startPod(fsType))
		s.refresh()
		writer.goOn(t)
		least := writer.written.Load()
		s.refresh()
		writer.stop()
		// One kernel mounts no two filesystems that have one UUID.
		check(t, stopPod(s.from.Engine, s.from.dir, fsType))
		wantOneMoment(t, s.promoted(fsType), least)
	}
}

func TestARefreshSendsOnlyWhatHasChangedWhoeverWroteIt(t *testing.T) {
	s := newStandbySite(t, placement.File, "1Gi")
	s.protect("v")
	data := s.from.startPod("v")
	check(t, os.WriteFile(data, day("monday", 12), 0o600))
	s.refresh()

	// The tracker follows a pod that restarts. The kernel may skip it now and then.
	for try, tracked := 0, false; !tracked; try++ {
		before := s.source()
		writeAt(t, data, int64(try))
		s.from.stopPod()
		writeAt(t, s.from.startPod("v"), 4*units.Mi+int64(try))
		s.refresh()
		if tracked = s.source().Compared == before.Compared; s.source().SentBytes-before.SentBytes > units.Mi || try == 4 {
			t.Fatalf("the status was %+v, and is %+v", before, s.source())
		}
	}

	// No tracker sees a write to the file, as by a repair.
	s.from.stopPod()
	s.refresh()
	image := filepath.Join(s.places["p"], "v.img")
	writeAt(t, image, movedBytes-units.Mi)
	s.refresh()
	if !bytes.Equal(must(os.ReadFile(image)), must(os.ReadFile(filepath.Join(s.places["q"], "v.img")))) {
		t.Error("the standby differs from the volume")
	}
}

func TestAWriteThatTheTrackerDropsReachesTheStandby(t *testing.T) {
	s := newStandbySite(t, placement.File, "1Gi")
	track := s.from.Volumes.Track
	s.from.Volumes.Track = func(device blockdev.Number, size int64) (volumes.Tracker, error) { return track(device, size/4) }
	s.protect("v")
	data := s.from.startPod("v")
	s.refresh()
	check(t, os.WriteFile(data, day("monday", 12), 0o600))
	s.refresh()
	s.wantDay(s.promoted("v"), "monday", 12)
}

func TestAVolumeThatCannotBeTrackedIsNotFrozenForItsStandby(t *testing.T) {
	s := newStandbySite(t, placement.File, "1Gi")
	s.from.Volumes.Track = func(blockdev.Number, int64) (volumes.Tracker, error) { return nil, errors.New("there is no BPF") }
	s.protect("v")
	s.store()
	testbed.WantError(t, refresh(s.from.Engine), "there is no BPF")
	testbed.WantError(t, promote(s.to.Engine, "v"), "first refresh")
	s.from.stopPod()
	s.refresh()
	wantData(t, s.promoted("v"))
}

func TestMoreChangesThanTheJournalHoldsTakeRoomForAWhileOrLeaveTheLastMoment(t *testing.T) {
	s := newStandbySite(t, placement.File, "12Mi")
	s.protect("v")
	data := s.from.startPod("v")
	s.refresh()
	check(t, os.WriteFile(data, day("monday", 7), 0o600))
	s.refresh()
	testbed.WantEqual(t, "the files of the journal", len(filesIn(s.places["j"])), 2)
	check(t, os.WriteFile(data, day("tuesday", 14), 0o600))
	testbed.WantError(t, refresh(s.from.Engine), "more has changed than its journal holds")
	if !strings.Contains(s.source().Reason, "missing") {
		t.Errorf("the status is %+v", s.source())
	}
	s.wantDay(s.promoted("v"), "monday", 7)
	s.wantEmpty("j")
}

func TestAFullVerificationFindsAndRepairsAStandbyThatHasGoneBad(t *testing.T) {
	s := newStandbySite(t, placement.File, "1Gi")
	var cut atomic.Bool
	protect(s.from.Engine, s.to.Engine, func(target transfer.Target) transfer.Target {
		return &gate{target, func(context.Context) error {
			if cut.Load() {
				return io.ErrClosedPipe
			}
			return nil
		}}
	}, "v")
	check(t, os.WriteFile(s.from.startPod("v"), day("monday", 12), 0o600))
	s.refresh()
	image := filepath.Join(s.places["q"], "v.img")
	writeAt(t, image, int64(bytes.Index(must(os.ReadFile(image)), day("monday", 1))))
	cut.Store(true)
	wantError(t, s.from.Volumes.Standbys.Refresh(t.Context(), "pod", true), io.ErrClosedPipe)
	testbed.WantEqual(t, "whether it is damaged", s.to.Volumes.Standbys.List()[0].Damaged, true)
	cut.Store(false)
	s.refresh()
	testbed.WantEqual(t, "whether it is still damaged", s.to.Volumes.Standbys.List()[0].Damaged, false)
	s.wantDay(s.promoted("v"), "monday", 12)
}

// gate is a link that may fail or stall each write.
type gate struct {
	transfer.Target
	pass func(context.Context) error
}

func (g *gate) Write(ctx context.Context, session transfer.Session, offset, length int64, data io.Reader) error {
	if err := g.pass(ctx); err != nil {
		return err
	}
	return g.Target.Write(ctx, session, offset, length, data)
}

func TestARefreshThatHangsHoldsUpNothing(t *testing.T) {
	for _, kind := range []placement.Kind{placement.File, placement.Whole} {
		t.Run(string(kind), func(t *testing.T) {
			s, ctx := newSite(t, route{kind, placement.File, true}, placement.Ext4), t.Context()
			s.from.setPools(append(slices.Clone(s.from.Pools()), filePool("kept", t.TempDir(), "1Gi"))...)
			s.to.setPools(append(slices.Clone(s.to.Pools()), filePool("j", t.TempDir(), "1Gi"))...)
			stalled := make(chan struct{}, 100)
			protect(s.from.Engine, s.to.Engine, func(target transfer.Target) transfer.Target {
				return &gate{target, func(ctx context.Context) error { stalled <- struct{}{}; <-ctx.Done(); return ctx.Err() }}
			}, "v")
			var refreshes sync.WaitGroup
			defer refreshes.Wait()
			hang := func() {
				refreshes.Wait()
				for len(stalled) > 0 {
					<-stalled
				}
				refreshes.Go(func() { testbed.WantError(t, refresh(s.from.Engine), "given way") })
				<-stalled
			}
			s.store()
			hang()
			writeAt(t, filepath.Join(s.from.dir, "v", "data"), 0)
			must(s.from.Volumes.Snapshot(ctx, model.SnapshotRequest{Name: "live", Source: "v", Pool: "kept"}))
			if kind == placement.File {
				must(s.from.Volumes.Expand(ctx, "v", 2*movedBytes, 0))
			}
			s.from.stopPod()
			must(s.from.Volumes.Snapshot(ctx, model.SnapshotRequest{Name: "idle", Source: "v", Pool: "kept"}))
			must(keepStandby(s.from.Engine, s.to.Engine, "v"))
			if kind == placement.Whole {
				hang()
			}
			check(t, s.from.Volumes.Delete(ctx, "v"))
			check(t, s.from.Volumes.Standbys.Protect(ctx, nil))
			check(t, s.to.Volumes.Standbys.Erase(ctx, standbyID("v")))
			testbed.WantEqual(t, "the standby's node's volumes", len(s.to.View().VolumeNames()), 0)
			s.wantEmpty("p")
		})
	}
}

func TestAStandbyFollowsAVolumeThatGrows(t *testing.T) {
	s := newStandbySite(t, placement.File, "1Gi")
	s.protect("v")
	s.store()
	s.refresh()
	s.from.stopPod()
	must(s.from.Volumes.Expand(t.Context(), "v", 2*movedBytes, 0))
	check(t, os.WriteFile(s.from.startPod("v"), day("monday", 28), 0o600))
	testbed.WantError(t, refresh(s.from.Engine), "has not grown")
	s.protect("v")
	s.refresh()
	s.wantDay(s.promoted("v"), "monday", 28)
}

func TestAStandbyFollowsAVolumeThatIsRolledBack(t *testing.T) {
	s, ctx := newStandbySite(t, placement.File, "1Gi"), t.Context()
	s.protect("v")
	data := s.from.startPod("v")
	check(t, os.WriteFile(data, day("monday", 2), 0o600))
	must(s.from.Volumes.Snapshot(ctx, model.SnapshotRequest{Name: "s", Source: "v", ObjectNamespace: "ns", ObjectName: "s"}))
	check(t, os.WriteFile(data, day("tuesday", 2), 0o600))
	s.refresh()
	check(t, s.from.Volumes.BeginRollback(ctx, model.RollbackRequest{ID: "0123abcd", Volume: "v", Snapshot: "s", KeepAs: "kept"}, volumes.RollbackSteps{
		Stop: s.from.stopPod, Patience: time.Minute, Stopped: func() {}, Kept: func(context.Context, model.Volume) error { return nil },
	}))
	check(t, s.from.Volumes.AwaitRollback(ctx, "v", "0123abcd"))
	s.refresh()
	s.wantDay(s.promoted("v"), "monday", 2)
}

// standbyAsVictim refreshes the standbys in another directory with what the pod has written since, and then promotes one.
func standbyAsVictim(from *storage.Engine, targetDir string) {
	to := must(storage.Open(context.Background(), configIn(targetDir)))
	protect(from, to, directly, "v", "wal")
	must(0, refresh(from))
	must(0, promote(to, "v"))
}

func TestAKilledRefreshOrPromotionLeavesOneMomentOfAllClaims(t *testing.T) {
	for point, want := range map[failpoint.Point]string{
		failpoint.StandbyWritten: "monday", failpoint.CreateReserved: "monday", failpoint.CopyFrozen: "monday", failpoint.StandbyCaptured: "monday",
		failpoint.StandbyPrepared: "", failpoint.StandbyCommitted: "tuesday", failpoint.StandbyCopying: "tuesday", failpoint.StandbyApplied: "tuesday",
		failpoint.StandbySettled: "tuesday", failpoint.DeleteRecorded: "tuesday", failpoint.MoveSwitching: "tuesday", failpoint.MoveActivated: "tuesday",
	} {
		for _, lost := range []bool{false, true} {
			if lost && !slices.Contains([]failpoint.Point{failpoint.StandbyPrepared, failpoint.StandbyCopying, failpoint.DeleteRecorded, failpoint.MoveSwitching}, point) {
				continue // The labels say all that the ledger does.
			}
			t.Run(fmt.Sprintf("%s lost=%t", point, lost), func(t *testing.T) {
				s, paths := newStandbySite(t, placement.File, "1Gi"), []string{}
				s.protect("v", "wal")
				for _, name := range []string{"v", "wal"} {
					paths = append(paths, s.from.startPod(name))
					check(t, os.WriteFile(paths[len(paths)-1], day("monday", 5), 0o600))
				}
				s.refresh()
				for _, path := range paths {
					check(t, os.WriteFile(path, day("tuesday", 5), 0o600))
				}
				s.to.close()
				s.from.crash(point, "standby", s.to.dir)
				for _, n := range s.nodes() {
					n.reopen(lost)
				}
				check(t, os.WriteFile(paths[0], []byte("it is not left frozen"), 0o600))
				data, wal, want := s.promoted("v"), s.promoted("wal"), want
				if want == "" { // The other may or may not have been prepared too.
					want = string(must(os.ReadFile(data))[:8])
				}
				s.wantDay(data, want, 5)
				s.wantDay(wal, want, 5)
				s.wantEmpty("j")
			})
		}
	}
}

func TestAStandbyWhoseFirstRefreshIsKilledIsNeverPromoted(t *testing.T) {
	for _, point := range []failpoint.Point{failpoint.CreateReserved, failpoint.StandbyOpened, failpoint.StandbyWritten} {
		t.Run(string(point), func(t *testing.T) {
			s := newStandbySite(t, placement.File, "1Gi")
			s.store()
			s.to.close()
			s.from.crash(point, "standby", s.to.dir)
			for _, n := range s.nodes() {
				n.reopen(point == failpoint.StandbyWritten)
			}
			if err := promote(s.to.Engine, "v"); err == nil {
				t.Fatal("it was promoted")
			}
			s.to.reopen(false)
			s.protect("v", "wal")
			s.refresh()
			wantData(t, s.promoted("v"))
		})
	}
}

func TestARoundThatOneStandbyLacksIsTakenByNone(t *testing.T) {
	s := newStandbySite(t, placement.File, "1Gi")
	data := s.from.startPod("v")
	check(t, os.WriteFile(data, day("monday", 1), 0o600))
	s.protect("v", "wal")
	s.refresh()
	check(t, os.WriteFile(data, day("tuesday", 1), 0o600))
	first := true
	protect(s.from.Engine, s.to.Engine, func(target transfer.Target) transfer.Target {
		if !first {
			return unfinished{target}
		}
		first = false
		return target
	}, "v", "wal")
	wantError(t, refresh(s.from.Engine), io.ErrClosedPipe)
	s.to.reopen(false)
	s.wantDay(s.promoted("v"), "monday", 1)
}

type unfinished struct{ transfer.Target }

func (unfinished) Finish(context.Context, transfer.Session, transfer.Summary) error {
	return io.ErrClosedPipe
}

func TestAMoveToAStandbySendsOnlyTheDifferenceAndNeverErasesIt(t *testing.T) {
	for _, outcome := range []string{"committed", "undone", "undone with no ledger", "cut short"} {
		t.Run(outcome, func(t *testing.T) {
			s, ctx := newStandbySite(t, placement.File, "1Gi"), t.Context()
			data := s.from.startPod("v")
			check(t, os.WriteFile(data+".old", day("sunday", 12), 0o600))
			check(t, os.WriteFile(data, day("monday", 1), 0o600))
			s.protect("v")
			s.refresh()
			check(t, os.WriteFile(data, day("tuesday", 1), 0o600))
			m := &mover{changed: make(chan struct{}, 1)}
			m.wish.Target = must(s.to.Volumes.Standbys.Lend(ctx, must(s.from.Volumes.Get("v")).Destination(transferID, "q")))
			m.sender = s.from.Volumes.Transfers.Send(volumes.Sending{ID: transferID, Volume: "v", Move: true, OnChange: func() {
				select {
				case m.changed <- struct{}{}:
				default:
				}
			}})
			m.sender.Steer(m.wish)
			if sent := m.await(volumes.StageCaughtUp).SentBytes; sent > 2*units.Mi {
				t.Errorf("it has sent %d bytes", sent)
			}
			testbed.WantError(t, refresh(s.from.Engine), "taken by a move")
			if outcome == "cut short" {
				s.undo()
				s.wantDay(s.promoted("v"), "monday", 1)
				return
			}
			s.from.stopPod()
			digest := m.send()
			wantError(t, s.to.Volumes.Standbys.Erase(ctx, standbyID("v")), model.ErrInUse)
			if outcome == "committed" {
				s.commit()
				testbed.Check(t, releaseMove(s.from.Engine, digest), s.to.Volumes.Standbys.Erase(ctx, standbyID("v")))
				s.wantDay(s.to.startPod("v"), "tuesday", 1)
				s.wantEmpty("j")
				return
			}
			s.to.reopen(outcome != "undone")
			s.undo()
			check(t, os.WriteFile(s.from.startPod("v"), day("friday", 1), 0o600))
			s.protect("v")
			s.refresh()
			s.wantDay(s.promoted("v"), "friday", 1)
		})
	}
}

func TestTheOldSourceOfAPromotedStandbyIsNeverStagedAndNeverErased(t *testing.T) {
	s, ctx := newStandbySite(t, placement.File, "1Gi"), t.Context()
	s.protect("v")
	s.store()
	s.refresh()
	s.from.stopPod()
	testbed.WantEqual(t, "the copies that can be staged", len(s.stageable()), 1)
	wantError(t, s.to.Volumes.Delete(ctx, model.StandbyName(standbyID("v"))), model.ErrInUse)
	wantError(t, s.to.Volumes.Transfers.Discard(ctx, model.StandbyName(standbyID("v"))), model.ErrInvalid)
	s.from.reopen(true)
	s.from.Volumes.Standbys.Confirm = func(string, int64) error { return errors.New("nobody has said so") }
	testbed.WantEqual(t, "the copies that can be staged unconfirmed", len(s.stageable()), 0)

	// A pod still has it when its node learns of the promotion.
	s.from.Volumes.Standbys.Confirm = nil
	s.from.startPod("v")
	wantError(t, s.from.Volumes.Standbys.SetAside(ctx, "v", 0), model.ErrInUse)
	s.from.stopPod()
	testbed.WantEqual(t, "the copies that can be staged once it is sealed", len(s.stageable()), 0)
	check(t, s.from.Volumes.Standbys.SetAside(ctx, "v", 0))
	s.from.wantFinding("its standby was promoted")
	s.from.reopen(true)
	old := s.from.Volumes.Transfers.Copies()[0]
	check(t, s.from.Volumes.Transfers.Release(old.Transfer, "").Wait(ctx))
	wantData(t, filepath.Join(s.places["p"], "v.img"))
	check(t, s.from.Volumes.Transfers.Discard(ctx, old.Name))

	// With no cluster left, an operator keeps the standby.
	s.to.reopen(true)
	wantError(t, s.to.Volumes.Transfers.Discard(ctx, model.JournalName(standbyID("v"), 0)), model.ErrInvalid)
	check(t, s.to.Volumes.Transfers.Keep(ctx, model.StandbyName(standbyID("v"))))
	wantData(t, s.to.startPod("v"))
	s.wantEmpty("j")
}

func TestAStandbyRefusesASourceOfAnEarlierEpoch(t *testing.T) {
	s := newStandbySite(t, placement.File, "1Gi")
	s.protect("v")
	d := model.StandbyDemand(standbyID("v"), v1alpha1.TransferTarget{Volume: "v", SourceBytes: movedBytes, Epoch: 1, Pool: "q", FSType: placement.Ext4})
	must(s.to.Volumes.Standbys.Keep(t.Context(), d, "j", time.Hour))
	testbed.WantError(t, refresh(s.from.Engine), "is not its source")
	s.to.reopen(true)
	if v := must(s.to.Volumes.Get(d.Name)); v.Role != model.Standby || v.Epoch != 1 || v.Of != "v" {
		t.Errorf("its label says %+v", v)
	}
}

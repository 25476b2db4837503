//go:build root

package storage_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/time/rate"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/transfer"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

func TestAVolumeMovesUnderAWriterWithEveryWrite(t *testing.T) {
	for _, r := range []route{
		localFiles, remoteFiles, {placement.File, placement.Whole, false}, {placement.Whole, placement.File, false}, {placement.Whole, placement.Whole, true},
	} {
		for _, fsType := range []string{placement.Ext4, ""} {
			t.Run(fmt.Sprint(r, " ", cmp.Or(fsType, "raw")), func(t *testing.T) {
				s := newSite(t, r, fsType)
				writer := startScribe(t, s.from.startPod("v"))
				m := s.start()
				m.await(volumes.StageCaughtUp)
				writer.goOn(t)
				m.fence()
				writer.goOn(t)
				writer.stop()
				s.from.stopPod()
				s.finish(m)
				s.wantIn("q", func(data string) { wantPages(t, data, writer.written.Load()) })
			})
		}
	}
}

func TestAPodMayRestartOrFirstStartWhileItsVolumeMoves(t *testing.T) {
	for _, fsType := range []string{placement.Ext4, ""} {
		for _, running := range []bool{true, false} {
			t.Run(fmt.Sprintf("%s running=%t", cmp.Or(fsType, "raw"), running), func(t *testing.T) {
				s := newSite(t, localFiles, fsType)
				if running {
					s.from.startPod("v")
				}
				m := s.start()
				if m.await(volumes.StageCaughtUp); running {
					s.from.stopPod()
				}
				s.store()
				s.from.stopPod()
				s.finish(m)
				s.wantIn("q", s.hasWord)
			})
		}
	}
}

func (s *site) snapshot() model.Volume {
	s.store()
	defer s.from.stopPod()
	return must(s.from.Volumes.Snapshot(s.t.Context(), model.SnapshotRequest{Name: "s", Source: "v"}))
}

func TestASnapshotMovesWithItsTime(t *testing.T) {
	s := newSite(t, remoteFiles, placement.Ext4)
	before := s.snapshot()
	s.finish(s.own(startMove(s.from.Engine, s.to.Engine, "s")))
	s.to.reopen(true)
	if after := must(s.to.Volumes.Get("s")); after.SnapshotTime != before.SnapshotTime || after.CopyOf != "v" || after.Role != "" {
		t.Errorf("%+v has become %+v", before, after)
	}
	_, err := s.from.Volumes.Get("s")
	wantError(t, err, model.ErrNotFound)
	must(s.to.Volumes.Create(t.Context(), placement.Demand{Name: "restored", Pool: "q", FSType: placement.Ext4, Source: "s", Bytes: movedBytes}))
	wantData(t, s.to.startPod("restored"))
}

// startCopy sends a source to a new volume, "copy", of twice its size.
func (s *site) startCopy(source string) *mover {
	d := placement.Demand{Name: "copy", Pool: "q", FSType: s.fsType, Bytes: 2 * movedBytes, Incoming: placement.Incoming{Transfer: transferID, CopyOf: source}}
	return s.own(startTransfer(s.from.Engine, s.to.Engine, source, d, volumes.Wish{}))
}

func TestASnapshotIsRestoredOnAnotherNode(t *testing.T) {
	s := newSite(t, remoteFiles, placement.Ext4)
	s.snapshot()
	s.startCopy("s").await(volumes.StageSent)
	_, err := s.to.Volumes.Lock(t.Context(), "copy")
	wantError(t, err, model.ErrNotFound)
	wantError(t, s.to.Volumes.Delete(t.Context(), "copy"), model.ErrInUse)
	s.commit()
	if v := must(s.to.Volumes.Get("copy")); v.IsSnapshot() || v.CopyOf != "s" || !v.FillDue {
		t.Errorf("the copy is %+v", v)
	}
	wantData(t, s.to.startPod("copy"))
	check(t, s.from.Volumes.Delete(t.Context(), "s"))
}

func TestALiveVolumeIsClonedToAnotherNodeAsOfOneMoment(t *testing.T) {
	s := newSite(t, remoteFiles, placement.Ext4)
	writer := startScribe(t, s.from.startPod("v"))
	writer.goOn(t)
	least := writer.written.Load()
	s.startCopy("v").await(volumes.StageSent)
	s.commit()
	writer.goOn(t)
	writer.stop()
	wantOneMoment(t, s.to.startPod("copy"), least)
	testbed.WantEqual(t, "the source's role", must(s.from.Volumes.Get("v")).Role, "")
}

func TestARawVolumeInUseIsNotClonedToAnotherNode(t *testing.T) {
	s := newSite(t, remoteFiles, "")
	s.store()
	if status := s.startCopy("v").await(volumes.StageFailed); !strings.Contains(status.Reason, "stop its pod") {
		t.Errorf("got %+v", status)
	}
	s.undo()
	s.from.stopPod()
	s.wantIn("p", s.hasWord)
}

func TestEveryByteThatIsSentCountsAgainstTheLimitUntilTheCutover(t *testing.T) {
	s := newSite(t, localFiles, "")
	data := s.from.startPod("v")
	check(t, os.WriteFile(data, bytes.Repeat([]byte("precious"), int(units.Mi/8)), 0))
	s.from.stopPod()
	// It is never refilled, so its tokens count what was sent.
	limit := rate.NewLimiter(rate.Limit(1e-6), int(units.Mi))
	m := startTransfer(s.from.Engine, s.to.Engine, "v", must(s.from.Volumes.Get("v")).Destination(transferID, "q"), volumes.Wish{Limit: limit})
	testbed.WantEqual(t, "the bytes that were sent", m.await(volumes.StageCaughtUp).SentBytes, units.Mi)
	testbed.WantEqual(t, "the tokens that are left", int(limit.Tokens()), 0)

	// This one waits for its tokens, and must not go on doing so.
	writeAt(t, s.from.startPod("v"), 2*units.Mi)
	s.from.stopPod()
	m.wish.Limit = rate.NewLimiter(limit.Limit(), limit.Burst())
	m.wish.Limit.AllowN(time.Now(), limit.Burst())
	m.sender.Steer(m.wish)
	testbed.Eventually(t, func() error {
		if m.wish.Limit.Tokens() > -1 {
			return errors.New("nothing waits for the limit")
		}
		return nil
	})
	s.finish(m)
	s.wantIn("q", s.hasWord)
}

func TestWhatWouldHarmAMoveIsRefused(t *testing.T) {
	s := newSite(t, localFiles, placement.Ext4)
	n, ctx, incoming := s.from, t.Context(), model.IncomingName(transferID)
	transfers, destination := n.Volumes.Transfers, must(n.Volumes.Get("v")).Destination(transferID, "q")
	wantKept := func() {
		t.Helper()
		_, err := n.Volumes.Expand(ctx, "v", 2*movedBytes, 0)
		wantError(t, err, model.ErrInUse)
		wantError(t, n.Volumes.Delete(ctx, "v"), model.ErrInUse)
		wantError(t, n.Volumes.Delete(ctx, incoming), model.ErrInUse)
		_, err = n.Volumes.Lock(ctx, incoming)
		wantError(t, err, model.ErrNotFound)
	}
	mayPublish := func() error {
		v := must(n.Volumes.Lock(ctx, "v"))
		defer v.Unlock()
		return v.CheckOpen()
	}
	_, err := transfers.Receive(ctx, must(n.Volumes.Get("v")).Destination("beside", "p"), movedBytes)
	wantError(t, err, model.ErrInUse)

	s.store()
	m := s.start()
	m.await(volumes.StageCaughtUp)
	wantKept()
	check(t, mayPublish())
	wantError(t, transfers.Discard(ctx, incoming), model.ErrInUse)
	wantError(t, transfers.Keep(ctx, "v"), model.ErrInvalid)

	m.fence()
	wantError(t, mayPublish(), model.ErrInUse)
	testbed.WantEqual(t, "the role of a volume that is mounted", must(n.Volumes.Get("v")).Role, "")

	n.stopPod()
	m.send()
	for range 2 {
		wantKept()
		testbed.WantEqual(t, "the copies that can be staged", len(s.stageable()), 0)
		_, err = n.Volumes.Snapshot(ctx, model.SnapshotRequest{Name: "s", Source: "v"})
		wantError(t, err, model.ErrInUse)
		n.reopen(false)
	}

	s.commit()
	wantError(t, n.Volumes.Delete(ctx, "retired-"+transferID), model.ErrInUse)
	_, err = n.Volumes.Transfers.Receive(ctx, destination, movedBytes)
	wantError(t, err, model.ErrConflict)
	s.undo()
	s.commit()
	check(t, releaseMove(n.Engine, ""))
	s.wantIn("q", s.hasWord)
}

func TestAReceiverTakesOnlyItsLastSessionAndOnlyWhatWasSent(t *testing.T) {
	s, ctx := newSite(t, remoteFiles, ""), t.Context()
	r := must(s.to.Volumes.Transfers.Receive(ctx, must(s.from.Volumes.Get("v")).Destination(transferID, "q"), movedBytes))
	begin := func(session transfer.Session, size int64) error {
		return r.Begin(ctx, session, transfer.Offer{SizeBytes: size, SectorBytes: 512}, func(io.Reader) error { return nil })
	}
	write := func(session transfer.Session) error {
		return r.Write(ctx, session, 0, units.Mi, bytes.NewReader(bytes.Repeat([]byte{1}, int(units.Mi))))
	}
	wantError(t, begin("first", 2*movedBytes), model.ErrInvalid)
	testbed.Check(t, begin("first", movedBytes), begin("second", movedBytes))
	for _, err := range []error{write("first"), r.Sync(ctx, "first"), r.Finish(ctx, "first", transfer.Summary{})} {
		testbed.WantError(t, err, "begun again")
	}
	wantZeros(t, filepath.Join(s.places["q"], "v.img"))
	check(t, write("second"))
	testbed.WantError(t, r.Finish(ctx, "second", transfer.Summary{Digest: "another"}), "not what was sent")
	testbed.WantError(t, s.to.Volumes.Transfers.Commit(ctx, transferID), "not complete")
	wantError(t, s.to.Volumes.Transfers.Keep(ctx, model.IncomingName(transferID)), model.ErrInvalid)
	testbed.WantError(t, write("second"), "has ended")
	_, err := s.to.Volumes.Create(ctx, placement.Demand{Name: "v", Pool: "q", Bytes: movedBytes})
	wantError(t, err, model.ErrInUse)
	impatient, cancel := context.WithCancel(ctx)
	cancel()
	wantError(t, s.to.Volumes.Transfers.AwaitArrival(impatient, "v"), context.Canceled)
	s.undo()
	check(t, s.to.Volumes.Transfers.AwaitArrival(impatient, "v"))
	s.wantEmpty("q")
}

func TestAnUndoneMoveLeavesItsSourceAsItWas(t *testing.T) {
	stages := []func(*site, *mover){
		func(*site, *mover) {},
		func(_ *site, m *mover) { m.await(volumes.StageCaughtUp) },
		func(_ *site, m *mover) { m.fence() },
		func(s *site, m *mover) { s.from.stopPod(); m.send() },
	}
	for _, r := range []route{remoteFiles, {placement.Whole, placement.Whole, false}} {
		for reached := range stages {
			t.Run(fmt.Sprint(r, " stage ", reached), func(t *testing.T) {
				s := newSite(t, r, placement.Ext4)
				s.store()
				before, m := must(s.from.Volumes.Get("v")), s.start()
				for _, stage := range stages[:reached+1] {
					stage(s, m)
				}
				s.undo()
				s.undo()
				testbed.WantEqual(t, "the volume", must(s.from.Volumes.Get("v")), before)
				s.from.stopPod()
				s.wantEmpty("q")
				s.from.reopen(reached == len(stages)-1)
				s.wantIn("p", s.hasWord)
			})
		}
	}
}

func TestACancelledMoveLetsGoOfItsVolume(t *testing.T) {
	s := newSite(t, remoteFiles, placement.Ext4)
	s.store()
	m := s.start()
	m.fence()
	check(t, s.from.Jobs.Cancel(t.Context(), jobs.ID(model.JobMove, transferID)))
	m.await(volumes.StageFailed)
	s.from.stopPod()
	testbed.WantEqual(t, "the copies that can be staged", len(s.stageable()), 1)
	check(t, s.from.Volumes.Delete(t.Context(), "v"))
	s.undo()
}

func TestAnOperatorKeepsOneCopyOfAnAbandonedMoveAndDiscardsTheOther(t *testing.T) {
	incoming, retired := model.IncomingName(transferID), "retired-"+transferID
	for _, keep := range []string{"v", incoming, retired} {
		t.Run(keep, func(t *testing.T) {
			s, ctx := newSite(t, remoteFiles, placement.Ext4), t.Context()
			s.store()
			s.from.stopPod()
			s.start().send()
			from, to := s.from.Volumes.Transfers, s.to.Volumes.Transfers
			from.Stop(transferID)
			to.Stop(transferID)
			if keep == retired {
				check(t, from.Commit(ctx, transferID))
			}
			if keep == incoming {
				testbed.Check(t, to.Keep(ctx, keep), from.Discard(ctx, "v"))
				s.wantIn("q", s.hasWord)
				return
			}
			testbed.Check(t, from.Keep(ctx, keep), to.Discard(ctx, incoming))
			wantError(t, from.Discard(ctx, "v"), model.ErrInvalid)
			wantError(t, to.Discard(ctx, incoming), model.ErrNotFound)
			s.from.reopen(true)
			s.wantIn("p", s.hasWord)
		})
	}
}

// writeLast has a raw volume's pod write to its second half once a move has caught up, and stop.
func (s *site) writeLast() *mover {
	data, m := s.from.startPod("v"), s.start()
	m.await(volumes.StageCaughtUp)
	m.fence()
	writeAt(s.t, data, movedBytes-units.Mi)
	s.from.stopPod()
	return m
}

func TestAWriteThatTheTrackerDropsIsCaughtBeforeTheCommit(t *testing.T) {
	s := newSite(t, localFiles, "")
	track := s.from.Volumes.Track
	s.from.Volumes.Track = func(device blockdev.Number, size int64) (volumes.Tracker, error) { return track(device, size/2) }
	s.finish(s.writeLast())
	s.wantIn("q", s.hasWord)
}

func TestAVolumeMovesWithNoTrackerAndSaysSo(t *testing.T) {
	s := newSite(t, localFiles, "")
	s.from.Volumes.Track = func(blockdev.Number, int64) (volumes.Tracker, error) { return nil, errors.New("there is no BPF") }
	m := s.writeLast()
	if s.finish(m); !strings.Contains(m.sender.Status().Slow, "there is no BPF") {
		t.Errorf("got %+v", m.sender.Status())
	}
	s.wantIn("q", s.hasWord)
}

// misleading is a tracker that counts every write, and marks the first chunk for it.
type misleading struct{}

func (misleading) Early() bool                           { return false }
func (misleading) Take(visit func(blockdev.Span))        { visit(blockdev.Span{Length: 1}) }
func (misleading) Verify() (bool, error)                 { return true, nil }
func (misleading) Settle() (still, proven bool, _ error) { return true, true, nil }
func (misleading) Close() error                          { return nil }

func TestAWriteThatTheTrackerMisplacesKeepsTheOldCopy(t *testing.T) {
	s, retired := newSite(t, localFiles, ""), "retired-"+transferID
	n := s.from
	n.Volumes.Track = func(blockdev.Number, int64) (volumes.Tracker, error) { return misleading{}, nil }
	s.finish(s.writeLast())
	n.wantFinding("differs from what was copied")
	if risks := n.View().Risks(); !slices.ContainsFunc(risks, func(r model.Risk) bool { return r.Cause == model.CauseMoveMismatch && r.Pool == "p" }) {
		t.Errorf("the risks are %v", risks)
	}
	for _, lost := range []bool{false, true} {
		n.reopen(lost)
		check(t, releaseMove(n.Engine, ""))
		n.wantFinding("berth volume discard " + retired)
		wantData(t, filepath.Join(s.places["p"], "v.img"))
	}
	wantError(t, n.Volumes.Transfers.Keep(t.Context(), retired), model.ErrConflict)
	check(t, n.Volumes.Transfers.Discard(t.Context(), retired))
	s.wantIn("q", func(string) {})
}

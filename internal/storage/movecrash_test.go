//go:build root

package storage_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

// These files, beside a victim's root, outlive it: the move's record, which has its digest once it is committed, and what its pod has synced.
const decisionFile, syncedFile = "decision", "synced"

// moveAsVictim moves a mounted volume to the node in another directory, or its own, while a pod writes its last.
func moveAsVictim(from *storage.Engine, dir, targetDir string, undo bool) {
	ctx, to := context.Background(), from
	if targetDir != dir {
		to = must(storage.Open(ctx, configIn(targetDir)))
	}
	go func() { must(0, to.Run(ctx)) }()
	m := startMove(from, to, "v")
	m.await(volumes.StageCaughtUp)
	data := must(os.OpenFile(filepath.Join(dir, "v", "data"), os.O_WRONLY|os.O_APPEND|os.O_SYNC, 0))
	must(data.WriteString(" and the last"))
	must(0, data.Close())
	must(0, os.WriteFile(filepath.Join(dir, syncedFile), []byte("precious and the last"), 0o600))
	must(0, stopPod(from, dir, "v"))
	digest := m.send()
	if undo {
		must(0, undoMove(from, to))
		return
	}
	must(0, os.WriteFile(filepath.Join(dir, decisionFile), []byte(digest), 0o600))
	must(0, commitMove(from, to))
	must(0, releaseMove(from, ""))
}

// crashMove kills both ends of a move, starts them again, and returns the move's digest if it was committed.
func (s *site) crashMove(at failpoint.Point, outcome string, loseLedger bool) copier.Digest {
	s.store()
	check(s.t, os.WriteFile(filepath.Join(s.from.dir, syncedFile), []byte("precious"), 0o600))
	s.to.close()
	s.from.crash(at, "move", s.to.dir, outcome)
	for _, n := range s.nodes() {
		n.reopen(loseLedger)
	}
	s.from.stopPod()
	digest, _ := os.ReadFile(filepath.Join(s.from.dir, decisionFile))
	return copier.Digest(digest)
}

func (s *site) hasSynced(data string) {
	s.t.Helper()
	testbed.WantEqual(s.t, "the data", string(must(os.ReadFile(data))), string(must(os.ReadFile(filepath.Join(s.from.dir, syncedFile)))))
}

func TestAKilledMoveEndsWithOneCopyThatHasEveryWrite(t *testing.T) {
	all := []failpoint.Point{
		failpoint.MoveOpened, failpoint.MoveWritten, failpoint.MoveCaughtUp, failpoint.MoveSealed, failpoint.MoveLabelled,
		failpoint.MoveReceived, failpoint.MoveSent, failpoint.MoveSwitching, failpoint.MoveRetired, failpoint.MoveActivated,
		failpoint.MoveSwitched, failpoint.MoveVerified,
	}
	for r, points := range map[route][]failpoint.Point{
		remoteFiles:                              all,
		{placement.Whole, placement.File, false}: {failpoint.MoveSealed, failpoint.MoveSwitching, failpoint.MoveActivated},
		{placement.File, placement.Whole, false}: {failpoint.MoveWritten, failpoint.MoveReceived, failpoint.MoveSwitched},
	} {
		for _, point := range points {
			for _, lost := range []bool{false, true} {
				t.Run(fmt.Sprintf("%s %s lost=%t", r, point, lost), func(t *testing.T) {
					s := newSite(t, r, placement.Ext4)
					digest := s.crashMove(point, "commit", lost)
					// Only the source can be staged before the decision, and only the target after it.
					for _, n := range s.stageable() {
						if v := must(n.Volumes.Get("v")); (v.Pool == "q") != (digest != "") {
							t.Errorf("%+v can be staged", v)
						}
					}
					if digest == "" {
						digest = s.start().send()
					}
					s.commit()
					check(t, releaseMove(s.from.Engine, digest))
					s.wantIn("q", s.hasSynced)
				})
			}
		}
	}
}

func TestAKilledMoveOrUndoIsUndone(t *testing.T) {
	for _, point := range []failpoint.Point{failpoint.MoveSealed, failpoint.DeleteRecorded, failpoint.MoveActivated} {
		for _, lost := range []bool{false, true} {
			t.Run(fmt.Sprintf("%s lost=%t", point, lost), func(t *testing.T) {
				s := newSite(t, localFiles, placement.Ext4)
				s.crashMove(point, "undo", lost)
				s.undo()
				s.wantIn("p", s.hasSynced)
			})
		}
	}
}

func TestAnOldLedgerNeitherRevivesNorErasesACopy(t *testing.T) {
	stages := []string{"before", "copying", "sealed", "committed"}
	for saved := range len(stages) - 1 {
		for reached := max(saved+1, 2); reached < len(stages); reached++ {
			t.Run(stages[saved]+" for "+stages[reached], func(t *testing.T) {
				s := newSite(t, localFiles, placement.Ext4)
				n := s.from
				s.store()
				n.stopPod()
				var m *mover
				var ledgers [][]byte
				for _, step := range []func(){func() { m = s.start(); m.await(volumes.StageCaughtUp) }, func() { m.send() }, s.commit}[:reached] {
					ledgers = append(ledgers, must(os.ReadFile(n.ledgerPath())))
					step()
				}
				n.close()
				check(t, os.WriteFile(n.ledgerPath(), ledgers[saved], 0o600))
				n.reopen(false)
				testbed.WantEqual(t, "the copies that can be staged", len(s.stageable()), 0)
				n.wantFinding("may be an old one")
				if saved > 0 {
					wantError(t, undoMove(n.Engine, n.Engine), pool.ErrOldLedger)
					wantError(t, n.Volumes.Transfers.Discard(t.Context(), model.IncomingName(transferID)), pool.ErrOldLedger)
				}

				n.reopen(true)
				s.commit()
				check(t, releaseMove(n.Engine, m.sender.Status().Digest))
				s.wantIn("q", s.hasWord)
			})
		}
	}
}

//go:build root

package storage_test

import (
	"context"
	"io"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/volumes"
)

func TestACopyThatAMoveHadSealedWhenItsStandbyWasPromotedIsKept(t *testing.T) {
	s := newSite(t, remoteFiles, placement.Ext4)
	check(t, s.from.Volumes.Standbys.Protect(t.Context(), []volumes.Protection{{ID: standbyID("v"), Volume: "v", Set: "pod", Target: unfinished{}}}))
	s.store()
	s.from.stopPod()
	s.start().send()

	// The node dies, and the move is undone without it. When it returns, the Volume has a later epoch.
	s.from.reopen(false)
	check(t, s.to.Volumes.Transfers.Undo(t.Context(), transferID))
	check(t, s.from.Volumes.Transfers.Commit(t.Context(), transferID))
	check(t, releaseMove(s.from.Engine, ""))
	s.from.wantFinding("its standby may have been promoted")
	wantData(t, filepath.Join(s.places["p"], "v.img"))
	check(t, s.from.Volumes.Transfers.Discard(t.Context(), s.from.Volumes.Transfers.Copies()[0].Name))
}

func TestAVolumeIsNotRetiredUnderItsRollback(t *testing.T) {
	s := newSite(t, remoteFiles, placement.Ext4)
	h := &history{node: s.from, fsType: s.fsType}
	h.write(1)
	h.snapshot("s", "")
	steps := noSteps()
	steps.Kept = func(ctx context.Context, _ model.Volume) error {
		wantError(t, h.Volumes.Standbys.SetAside(ctx, "v", 0), model.ErrInUse)
		return io.ErrClosedPipe
	}
	wantError(t, rollBack(h.Engine, rollbackTo("s", "a"), steps), io.ErrClosedPipe)
	check(t, h.Volumes.Standbys.SetAside(t.Context(), "v", 0))
	check(t, h.Volumes.Transfers.Discard(t.Context(), h.Volumes.Transfers.Copies()[0].Name))
}

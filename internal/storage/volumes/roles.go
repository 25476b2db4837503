package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// A copy gets a role in the ledger before its label, and loses it in its label before the ledger.
// So whichever of the two is left after a crash, a copy that may be staged is the volume. A commit
// begins in the ledger, so a label that is further on than its record shows that the ledger is an old one.

func retiredName(transfer string) string { return "retired-" + transfer }

// lock takes the locks of a transfer's copies on this node, and of their volume, and returns their records.
func (t *Transfers) lock(ctx context.Context, id string) (old, fresh ledger.Volume, release func(), err error) {
	old, fresh = t.find(id)
	names := []string{retiredName(id)}
	for _, v := range []ledger.Volume{old, fresh} {
		if v.Name != "" {
			names = append(names, v.Name, v.Handle())
		}
	}
	if release, err = t.m.locks.Lock(ctx, names...); err == nil {
		old, fresh = t.find(id)
	}
	return old, fresh, release, err
}

// Commit makes a transfer's new copy the volume, and retires its old one, as far as they are on this node.
// It cannot be undone, and the next start finishes one that has begun.
func (t *Transfers) Commit(ctx context.Context, id string) error {
	t.Stop(id)
	old, fresh, release, err := t.lock(ctx, id)
	if err != nil {
		return err
	}
	defer release()
	if fresh.Name != "" && (fresh.Role != model.Received || fresh.Phase != ledger.Ready) {
		return fmt.Errorf("the new copy of volume %q is not complete", fresh.Handle())
	}
	if old.Phase != ledger.Ready {
		old = ledger.Volume{}
	}
	return t.switchOver(ctx, old, fresh)
}

// switchOver needs the locks of both copies, either of which may be zero.
func (t *Transfers) switchOver(ctx context.Context, old, fresh ledger.Volume) error {
	for _, v := range []ledger.Volume{old, fresh} {
		if v.Name == "" {
			continue
		}
		if _, err := t.m.pools.Of(v).Locate(v); err != nil {
			return fmt.Errorf("copy %q: %w", v.Name, err)
		}
	}
	retired, named := old, fresh
	retired.Name, retired.Of, retired.Role, retired.Sending = retiredName(old.Transfer), old.Handle(), model.Retired, false
	named.Name, named.Of, named.Role = fresh.Handle(), fresh.Handle(), model.Received
	if err := t.m.Ledger.Commit(func(state ledger.State) error {
		if old.Name != "" {
			state.ReplaceVolume(old.Name, retired)
		}
		if _, taken := state.Volumes.Lookup(named.Name); taken && named.Name != fresh.Name {
			return fmt.Errorf("volume %q %w on this node", named.Name, model.ErrConflict)
		}
		if fresh.Name != "" {
			state.ReplaceVolume(fresh.Name, named)
		}
		return nil
	}); err != nil || old.Name+fresh.Name == "" {
		return err
	}
	failpoint.MoveSwitching.Reach()
	// The old copy's label gives up the name before the new one's takes it.
	if old.Name != "" {
		if err := errors.Join(t.relabel(ctx, retired, retired), t.m.pools.Of(old).Committed(ctx, old, retired)); err != nil {
			return err
		}
		failpoint.MoveRetired.Reach()
	}
	if fresh.Name != "" {
		return t.activate(ctx, named)
	}
	failpoint.MoveSwitched.Reach()
	return nil
}

// activate takes the role from a copy that has its volume's name. It needs the volume's lock.
func (t *Transfers) activate(ctx context.Context, v ledger.Volume) error {
	shed := func(v *ledger.Volume) { v.Of, v.Role, v.Transfer, v.Kept, v.Digest = "", "", "", "", "" }
	active := v
	shed(&active)
	if err := t.relabel(ctx, v, active); err != nil {
		return err
	}
	failpoint.MoveActivated.Reach()
	if err := t.m.Ledger.EditVolume(v.Name, shed); err != nil {
		return err
	}
	failpoint.MoveSwitched.Reach()
	return t.m.pools.Of(v).Committed(ctx, v, active)
}

// recover finishes the commits that have begun.
func (t *Transfers) recover(ctx context.Context) {
	for _, v := range t.m.Ledger.State().SortedVolumes() {
		if v.Committing() || v.Role == model.Retired {
			if err := t.Commit(ctx, v.Transfer); err != nil {
				t.m.Log.Error("cannot finish an interrupted move", "volume", v.Handle(), "error", err)
			}
		}
	}
}

// checkCurrent fails if the label of a copy, which may be zero, shows that its record is from an old ledger.
func (t *Transfers) checkCurrent(v ledger.Volume) error {
	if v.Phase == ledger.Ready {
		if _, err := t.m.pools.Of(v).Locate(v); errors.Is(err, pool.ErrOldLedger) {
			return fmt.Errorf("copy %q: %w", v.Name, err)
		}
	}
	return nil
}

// relabel writes the label of a copy whose role is changing.
func (t *Transfers) relabel(ctx context.Context, v, next ledger.Volume) error {
	if err := t.m.pools.Of(v).WriteLabel(ctx, v, next); err != nil {
		return fmt.Errorf("label volume %q: %w", v.Handle(), err)
	}
	return nil
}

// assume gives a copy a role, durably. It needs the copy's lock, and check sees the ledger at that moment.
func (t *Transfers) assume(ctx context.Context, name string, check func(ledger.State) error, change func(*ledger.Volume), recorded failpoint.Point) error {
	before := t.m.Ledger.State().Volumes.Get(name)
	after := before
	if err := t.m.Ledger.Commit(func(state ledger.State) error {
		after = state.Volumes.Get(name)
		change(&after)
		state.Volumes.Put(after)
		return check(state)
	}); err != nil {
		return err
	}
	recorded.Reach()
	return errors.Join(t.relabel(ctx, after, after), t.m.pools.Of(after).Committed(ctx, before, after))
}

// Undo erases a transfer's new copy, and then lets its old one be staged again. It leaves one that is Retired alone, and a standby one.
func (t *Transfers) Undo(ctx context.Context, id string) error {
	t.Stop(id)
	old, fresh, release, err := t.lock(ctx, id)
	if err != nil {
		return err
	}
	defer release()
	if fresh.Committing() {
		return fmt.Errorf("%w request: the move of volume %q is committed", model.ErrInvalid, fresh.Name)
	}
	if err := cmp.Or(t.checkCurrent(old), t.checkCurrent(fresh)); err != nil {
		return err
	}
	if idOf(fresh) != "" {
		err = t.m.Standbys.standAgain(ctx, fresh)
	} else if fresh.Name != "" && old.Role != model.Retired {
		err = t.m.remove(ctx, fresh)
	}
	// A copy that cannot be erased yet is Deleting, and never becomes the volume.
	if _, left := t.find(id); old.Role == model.Sealed && (left.Name == "" || left.Phase == ledger.Deleting) {
		err = errors.Join(err, t.activate(ctx, old))
	}
	return err
}

// Release starts a job that compares a transfer's Retired copy with the digest of what was sent, and erases it if they agree.
// Otherwise the copy is kept, and an alarm says why. The job is nil if there is nothing to do. The default digest is the ledger's.
func (t *Transfers) Release(id string, digest copier.Digest) *jobs.Job {
	old, _ := t.find(id)
	return t.m.Jobs.Start(jobs.Spec{
		Kind: model.JobVerify, Key: id, Subject: subjectOf(old),
		Due: func() bool {
			now, fresh := t.find(id)
			return old.Role == model.Retired && now.Phase == ledger.Ready && now.Kept == "" && fresh.Name == ""
		},
		Run: func(ctx context.Context, progress jobs.Progress) error {
			switch kept, err := t.verify(ctx, old, digest, progress); {
			case err != nil:
				return err
			case kept != "":
				t.m.Log.Error("a move's old copy is kept", "volume", old.Of, "copy", old.Name, "because", kept)
				return t.keep(ctx, old.Name, kept)
			}
			failpoint.MoveVerified.Reach()
			return t.Discard(ctx, old.Name)
		},
	})
}

func (t *Transfers) keep(ctx context.Context, name, why string) error {
	release, err := t.m.locks.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer release()
	if t.m.Ledger.State().Volumes.Get(name).Role != model.Retired {
		return nil
	}
	return t.m.edit(ctx, name, func(v *ledger.Volume) { v.Kept = why })
}

// verify says why an old copy must be kept, if it must.
func (t *Transfers) verify(ctx context.Context, old ledger.Volume, want copier.Digest, progress jobs.Progress) (kept string, _ error) {
	// With no word from its move, the volume's later epoch may be a promotion's, and what was sent may have been erased.
	if want == "" && old.HadStandby {
		return "its standby may have been promoted, and would lack what was written here after the last refresh", nil
	}
	if want = cmp.Or(want, copier.Digest(old.Digest)); want == "" {
		return "the record of what was copied is lost", nil
	}
	from, err := t.m.pools.Of(old).Open(ctx, old, blockdev.ReadOnly)
	if err != nil {
		return "", err
	}
	defer from.Close()
	switch got, err := (copier.Copy{From: from, Size: old.SizeBytes, Key: old.Transfer, Progress: progress}).ReadDigest(ctx); {
	case ctx.Err() != nil:
		return "", ctx.Err()
	case err != nil:
		return "it cannot be read again: " + err.Error(), nil
	case got != want:
		return "it differs from what was copied, so the new copy may lack some writes", nil
	}
	return "", nil
}

// leftover returns the copy of that name that has a role, with its locks.
func (t *Transfers) leftover(ctx context.Context, name string) (ledger.Volume, func(), error) {
	release, err := t.m.locks.Lock(ctx, name, t.m.Ledger.State().Volumes.Get(name).Handle())
	if err != nil {
		return ledger.Volume{}, nil, err
	}
	v, exists := t.m.Ledger.State().Volumes.Lookup(name)
	switch {
	case !exists:
		err = fmt.Errorf("copy %q: %w", name, model.ErrNotFound)
	case v.Role == "":
		err = fmt.Errorf("%w request: %q is a volume, and not a copy that a move has left", model.ErrInvalid, name)
	case t.busy(v.Transfer) || v.Committing():
		err = fmt.Errorf("copy %q is %w by a move that is under way", name, model.ErrInUse)
	default:
		if err = t.checkCurrent(v); err == nil {
			return v, release, nil
		}
	}
	release()
	return v, nil, err
}

// Discard erases a copy that a move has left.
func (t *Transfers) Discard(ctx context.Context, name string) error {
	if v := t.m.Ledger.State().Volumes.Get(name); v.StandsBy() {
		return t.m.Standbys.settleByHand(ctx, v, false)
	}
	v, release, err := t.leftover(ctx, name)
	if err != nil {
		return err
	}
	defer release()
	if v.Phase == ledger.Ready {
		backend := t.m.pools.Of(v)
		// A raw volume's kubelet may have unstaged it only after it had lost its name.
		if err := cmp.Or(backend.Detach(v), backend.Idle(ctx, v)); err != nil {
			return err
		}
	}
	return t.m.remove(ctx, v)
}

// Keep makes a complete copy that a move has left the volume, on an operator's word that no other node has that.
func (t *Transfers) Keep(ctx context.Context, name string) error {
	if v := t.m.Ledger.State().Volumes.Get(name); v.StandsBy() {
		return t.m.Standbys.settleByHand(ctx, v, true)
	}
	v, release, err := t.leftover(ctx, name)
	if err != nil {
		return err
	}
	defer release()
	if v.Role == model.Incoming || v.Phase != ledger.Ready {
		return fmt.Errorf("%w request: copy %q is not complete", model.ErrInvalid, name)
	}
	if v.Role == model.Sealed {
		return t.activate(ctx, v)
	}
	return t.switchOver(ctx, ledger.Volume{}, v)
}

// subjectOf names a volume for a listing of jobs.
func subjectOf(v ledger.Volume) string {
	switch {
	case v.ClaimName == "":
		return "volume " + v.Handle()
	case v.SnapshotAt != 0:
		return "snapshot " + v.ClaimNamespace + "/" + v.ClaimName
	}
	return "claim " + v.ClaimNamespace + "/" + v.ClaimName
}

package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
)

// restPeriod is how often a rollback looks whether its volume's pods have let go.
const restPeriod = 100 * time.Millisecond

// RollbackPlan is what a rollback would do.
type RollbackPlan struct {
	Volume, Snapshot model.Volume
	// Keep is the snapshot of the present state. It is zero if an unfinished rollback has left no state to keep.
	Keep placement.Demand
}

// PlanRollback changes nothing. It fails with model.ErrNotFound, model.ErrInvalid if the snapshot is
// unfit, model.ErrInUse if the volume is moving, or a *placement.Misfit, among other errors.
func (m *Manager) PlanRollback(r model.RollbackRequest) (RollbackPlan, error) {
	state := m.Ledger.State()
	v, snapshot := state.Volumes.Get(r.Volume), state.Volumes.Get(r.Snapshot)
	plan := RollbackPlan{Volume: v.Model(m.NodeID), Snapshot: snapshot.Model(m.NodeID)}
	if err := m.checkRollback(state, r); err != nil || v.Rollback.To != "" {
		return plan, err
	}
	if _, taken := state.Volumes.Lookup(r.KeptName()); taken {
		return plan, fmt.Errorf("snapshot %q %w", r.KeptName(), model.ErrConflict)
	}
	pools := slices.Compact([]string{v.Pool, snapshot.Pool})
	if r.KeepIn != "" {
		pools = []string{r.KeepIn}
	}
	var err error
	for _, name := range pools {
		plan.Keep = model.SnapshotRequest{Name: r.KeptName(), Pool: name, ObjectNamespace: v.ClaimNamespace, ObjectName: r.KeepAs}.Demand(plan.Volume.Origin())
		plan.Keep.DataBytes = m.dataBytes(plan.Keep)
		view := m.Disks.View()
		view.State.Volumes = view.State.Volumes.Clone()
		if err = checkDemand(plan.Keep); err == nil {
			_, err = place(m.pools.Look(view), []placement.Demand{plan.Keep})
		}
		if err == nil {
			return plan, nil
		}
	}
	return plan, fmt.Errorf("its present state cannot be kept: %w", err)
}

func (m *Manager) checkRollback(state ledger.State, r model.RollbackRequest) error {
	v, snapshot := state.Volumes.Get(r.Volume), state.Volumes.Get(r.Snapshot)
	unfit := func(why string) error {
		return fmt.Errorf("%w request: %s %s", model.ErrInvalid, subjectOf(snapshot), why)
	}
	switch {
	case v.Phase != ledger.Ready || v.SnapshotAt != 0 || v.Of != "":
		return fmt.Errorf("volume %q is %w on this node", r.Volume, model.ErrNotFound)
	case snapshot.Phase != ledger.Ready || snapshot.SnapshotAt == 0 || snapshot.Of != "":
		return fmt.Errorf("snapshot %q is %w on this node", r.Snapshot, model.ErrNotFound)
	case snapshot.ClaimNamespace != v.ClaimNamespace:
		return fmt.Errorf("%w request: snapshot %q belongs to another namespace", model.ErrInvalid, r.Snapshot)
	case snapshot.Source != v.Name && v.Source != snapshot.Name, snapshot.FSType != v.FSType, snapshot.Encrypted != v.Encrypted:
		return unfit("is of another volume; restore it to a new claim instead")
	// A pool rounds a disk's snapshot up, and the rest of that is zeros.
	case snapshot.SizeBytes-v.SizeBytes >= max(snapshot.LVM.UnitBytes, 4*units.Mi):
		return unfit("is larger than the volume")
	case v.GrowBytes != 0:
		return fmt.Errorf("it is %w: it is growing", model.ErrInUse)
	}
	for _, record := range []ledger.Volume{v, snapshot} {
		if m.Transfers.moving(state, record) {
			return fmt.Errorf("%s is %w: it is moving", subjectOf(record), model.ErrInUse)
		}
		if _, err := m.pools.Of(record).Locate(record); err != nil {
			return fmt.Errorf("%s: %w", subjectOf(record), err)
		}
	}
	return nil
}

// moving says whether a move has begun to take a volume elsewhere, and has not committed.
func (t *Transfers) moving(state ledger.State, v ledger.Volume) bool {
	for other := range state.Volumes.All() {
		if other.Of == v.Name && other.Arriving() {
			return true
		}
	}
	return v.Role != "" || slices.ContainsFunc(t.sendersOf(v.Name), func(s *Sender) bool { return s.Move })
}

// RollbackSteps is a control plane's part in a rollback.
type RollbackSteps struct {
	// Stop is called once no further pod can have the volume. Its pods then have Patience to let go of it.
	Stop     func()
	Patience time.Duration
	// Stopped follows when they have.
	Stopped func()
	// Kept makes the snapshot of the present state one that users can see. If it fails, the volume stays as it is.
	Kept func(context.Context, model.Volume) error
}

// BeginRollback waits until no pod has the volume, takes a snapshot of it, and records that it is to be
// overwritten. From then on nothing can stage or copy it, and a job writes it, also after a crash: see
// AwaitRollback. It fails as PlanRollback does, among other errors, and then no byte of the volume has changed.
func (m *Manager) BeginRollback(ctx context.Context, r model.RollbackRequest, steps RollbackSteps) error {
	if _, taken := m.fences.LoadOrStore(r.Volume, r.Snapshot); taken {
		return fmt.Errorf("it is %w by another rollback", model.ErrInUse)
	}
	defer m.fences.Delete(r.Volume)
	plan, err := m.PlanRollback(r)
	if err != nil {
		return err
	}
	steps.Stop()
	if err := m.atRest(ctx, r, steps.Patience, func() error { return nil }); err != nil {
		return err
	}
	if steps.Stopped(); plan.Keep.Name != "" {
		plan.Keep.DataBytes = 0 // Its pod may have freed some.
		kept, err := m.Create(ctx, plan.Keep)
		if err != nil {
			return errors.Join(fmt.Errorf("its present state cannot be kept: %w", err), m.Delete(context.WithoutCancel(ctx), plan.Keep.Name))
		}
		failpoint.RollbackKept.Reach()
		if err := steps.Kept(ctx, kept); err != nil {
			return err
		}
	}
	return m.atRest(ctx, r, steps.Patience, func() error { return m.recordRollback(r, plan) })
}

// atRest calls do, with the locks of the volume and the snapshot, once nothing else reads or writes the volume.
func (m *Manager) atRest(ctx context.Context, r model.RollbackRequest, patience time.Duration, do func() error) error {
	try := func() (busy bool, _ error) {
		uncapture, taken := m.captures.Try(r.Volume)
		if taken != nil {
			return true, fmt.Errorf("it is %w: it is being copied", model.ErrInUse)
		}
		defer uncapture()
		release, err := m.locks.Lock(ctx, r.Volume, r.Snapshot)
		if err != nil {
			return false, err
		}
		defer release()
		state := m.Ledger.State()
		if err := m.checkRollback(state, r); err != nil {
			return false, err
		}
		// The job of an unfinished rollback gives way to this one. It does not start again while the volume is fenced.
		if job := m.Jobs.Find(model.JobRollback, r.Volume); job != nil {
			job.Stop()
			return true, fmt.Errorf("it is %w by an earlier rollback", model.ErrInUse)
		}
		if err = m.checkUnused(ctx, state.Volumes.Get(r.Volume)); err == nil {
			err = do()
		}
		return errors.Is(err, model.ErrInUse), err
	}
	for deadline := time.Now().Add(patience); ; {
		if busy, err := try(); !busy {
			return err
		} else if time.Now().After(deadline) {
			return fmt.Errorf("its pods were told to stop, and after %v: %w", patience, err)
		}
		if err := async.Sleep(ctx, restPeriod); err != nil {
			return err
		}
	}
}

// checkUnused returns model.ErrInUse while anything has the volume, or is about to copy it. It needs the volume's lock.
func (m *Manager) checkUnused(ctx context.Context, v ledger.Volume) error {
	if slices.ContainsFunc(m.Transfers.sendersOf(v.Name), func(s *Sender) bool { return s.Status().Stage != StageSent }) {
		return fmt.Errorf("it is %w as the source of a copy on another node", model.ErrInUse)
	}
	if err := cmp.Or(checkUncopied(m.Ledger.State(), v.Name), m.checkAtRest(ctx, v)); err != nil {
		return err
	}
	return m.idle(ctx, v)
}

// recordRollback is the point of no return.
func (m *Manager) recordRollback(r model.RollbackRequest, plan RollbackPlan) error {
	err := m.Ledger.Commit(func(state ledger.State) error {
		v := state.Volumes.Get(r.Volume)
		if plan.Keep.Name != "" && state.Volumes.Get(plan.Keep.Name).Phase != ledger.Ready {
			return errors.New("the snapshot of its present state has been deleted")
		}
		if plan.Keep.Name == "" && v.Rollback.To == "" {
			return errors.New("an earlier rollback has ended meanwhile: try again")
		}
		v.Rollback = ledger.Rollback{Count: v.Rollback.Count + 1, ID: r.ID, To: r.Snapshot}
		v.Due = dueAfterRollback(v, state.Volumes.Get(r.Snapshot))
		state.Volumes.Put(v)
		return checkUncopied(state, v.Name)
	})
	if err == nil {
		failpoint.RollbackRecorded.Reach()
		m.startRollback(m.Ledger.State().Volumes.Get(r.Volume))
	}
	return err
}

// dueAfterRollback allows for a snapshot that was taken before the volume was first staged, or had grown.
func dueAfterRollback(v, snapshot ledger.Volume) ledger.Due {
	return ledger.Due{Format: snapshot.Due.Format, Permit: snapshot.Due.Permit, Identity: true, Fill: snapshot.Due.Fill || v.SizeBytes > snapshot.SizeBytes}
}

// checkNotRollingBack returns model.ErrInUse from when a rollback has the volume's pods stopped until it has ended.
func (m *Manager) checkNotRollingBack(v ledger.Volume) error {
	if _, fenced := m.fences.Load(v.Name); fenced || v.Rollback.To != "" {
		return fmt.Errorf("volume %q is %w: it is being rolled back", v.Name, model.ErrInUse)
	}
	return nil
}

// checkNotAwaited returns model.ErrInUse for the snapshot of a rollback that is not recorded yet, which a policy may find too old meanwhile.
func (m *Manager) checkNotAwaited(name string) error {
	for volume, snapshot := range m.fences.Range {
		if snapshot == name {
			return fmt.Errorf("it is %w: volume %q is being rolled back to it", model.ErrInUse, volume)
		}
	}
	return nil
}

// AwaitRollback returns once the rollback that has begun under that ID has ended, durably. If ctx ends first, it goes on.
func (m *Manager) AwaitRollback(ctx context.Context, volume, id string) error {
	err := m.Ledger.Until(ctx, func() (bool, error) {
		switch v := m.Ledger.State().Volumes.Get(volume); {
		case v.Phase != ledger.Ready:
			return true, errors.New("the volume has been deleted")
		case v.Rollback.ID != id:
			return true, errors.New("a later rollback has replaced this one")
		default:
			return v.Rollback.To == "", nil
		}
	})
	if job := m.Jobs.Find(model.JobRollback, volume); err == nil && job != nil {
		_ = job.Wait(ctx) // It only lets go of the volume's lock.
	}
	return err
}

// RollbackJob returns the job that a rollback is waiting for, if there is one.
func (m *Manager) RollbackJob(r model.RollbackRequest) (model.Job, bool) {
	for _, job := range m.Jobs.List() {
		if job.ID == jobs.ID(model.JobRollback, r.Volume) || job.ID == jobs.ID(model.JobSnapshot, r.KeptName()) {
			return job, true
		}
	}
	return model.Job{}, false
}

package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// Delete erases a volume or a snapshot, or ends its reservation and cancels its copy. Its space may then be zeroed
// in the background. A volume that does not exist is no error. One that is staged or being copied is model.ErrInUse.
func (m *Manager) Delete(ctx context.Context, name string) error {
	release, err := m.locks.Lock(ctx, name)
	if err != nil {
		return err
	}
	v, exists := m.Ledger.State().Volumes.Lookup(name)
	job := m.Jobs.Find(model.JobRollback, name)
	if v.Phase == ledger.Reserved {
		job = findCopy(m.Jobs, name)
	}
	if job != nil {
		release()
		job.Stop()
		_ = job.Wait(ctx) // Its record says how it has ended.
		if err := ctx.Err(); err != nil {
			return err
		}
		return m.Delete(ctx, name)
	}
	defer release()
	if m.cancelled.Delete(name); !exists {
		return nil
	}
	if err = cmp.Or(checkUncopied(m.Ledger.State(), name), m.checkNotAwaited(name), m.Transfers.checkUnsent(v)); err == nil && v.Phase == ledger.Ready {
		err = m.idle(ctx, v)
	}
	if err == nil {
		err = m.remove(ctx, v)
	}
	if err != nil {
		return fmt.Errorf("delete volume %q: %w", name, err)
	}
	return nil
}

// checkUncopied returns model.ErrInUse if a copy of the volume has yet to be made.
func checkUncopied(state ledger.State, name string) error {
	for v := range state.Volumes.All() {
		if v.Source == name && v.Copying() || v.Rollback.To == name && v.Phase == ledger.Ready {
			return fmt.Errorf("it is %w as the source of %q", model.ErrInUse, v.Name)
		}
	}
	return nil
}

// FinishDeletion erases a volume only if it is Deleting once it is its turn: by
// then the name may be a new volume's.
func (m *Manager) FinishDeletion(ctx context.Context, name string) error {
	release, err := m.locks.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer release()
	if v := m.Ledger.State().Volumes.Get(name); v.Phase == ledger.Deleting {
		return m.erase(ctx, v)
	}
	return nil
}

func (m *Manager) remove(ctx context.Context, v ledger.Volume) error {
	if err := m.edit(ctx, v.Name, func(v *ledger.Volume) { v.Phase = ledger.Deleting }); err != nil {
		return err
	}
	failpoint.DeleteRecorded.Reach()
	return m.erase(ctx, v)
}

func (m *Manager) erase(ctx context.Context, v ledger.Volume) error {
	switch err := m.pools.Of(v).Erase(v); {
	case errors.Is(err, pool.ErrDeferred):
		return nil
	case err != nil:
		return err
	}
	failpoint.DeleteErased.Reach()
	return m.edit(ctx, v.Name, nil)
}

// Disown takes note that an operator has given a volume up, and erases nothing. A whole
// disk loses its holder and is set aside, unless it is staged, which is model.ErrInUse.
func (m *Manager) Disown(ctx context.Context, name string) error {
	release, err := m.locks.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer release()
	if v, exists := m.Ledger.State().Volumes.Lookup(name); exists {
		m.Standbys.letGo(ctx, v)
		return m.pools.Of(v).Disown(ctx, v)
	}
	return nil
}

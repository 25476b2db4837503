package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// Expand makes a volume at least that large, and no larger than a limit that is
// not zero. What is inside follows at once if it is staged, or else when it next
// is. The Reason is set if a mounted filesystem must wait for that.
// It fails with model.ErrNotFound, with model.ErrInUse while it is being copied, or with model.ErrOutOfRange, and then nothing has changed.
func (m *Manager) Expand(ctx context.Context, name string, bytes, limitBytes int64) (model.Volume, error) {
	// A copy has been promised the size that its source had. One may be asked for while this waits for the lock.
	uncopied := func() error {
		state := m.Ledger.State()
		v := state.Volumes.Get(name)
		if err := cmp.Or(checkUncopied(state, name), m.Transfers.checkUnsent(v), m.checkNotRollingBack(v)); err != nil && bytes > v.SizeBytes {
			return fmt.Errorf("volume %q cannot grow yet: %w", name, err)
		}
		return nil
	}
	if err := uncopied(); err != nil {
		return model.Volume{}, err
	}
	locked, err := m.Lock(ctx, name)
	if err != nil {
		return model.Volume{}, err
	}
	defer locked.Unlock()
	if err := uncopied(); err != nil {
		return model.Volume{}, err
	}
	// An earlier growth that was left in doubt ends first: it is finished, or refused and dropped.
	if locked.record.GrowBytes != 0 {
		if err := m.grow(ctx, locked.record); err != nil && !errors.Is(err, model.ErrOutOfRange) {
			return model.Volume{}, fmt.Errorf("volume %q %w", name, err)
		}
		locked.record = m.Ledger.State().Volumes.Get(name)
	}
	err = m.Disks.Reads.Await(ctx, func() error {
		return m.Disks.Take(ctx, nil, func(view *disks.View) error { return planGrowth(m.pools.Look(view), locked.record, bytes, limitBytes) })
	})
	if v := m.Ledger.State().Volumes.Get(name); err == nil && v.GrowBytes != 0 {
		failpoint.GrowRecorded.Reach()
		err = m.grow(ctx, v)
	}
	if err != nil {
		return model.Volume{}, fmt.Errorf("volume %q %w", name, err)
	}
	locked.record = m.Ledger.State().Volumes.Get(name)
	grown := locked.record.Model(m.NodeID)
	switch err := locked.Fill(context.WithoutCancel(ctx)); {
	case errors.Is(err, filesystem.ErrOfflineOnly):
		grown.Reason = err.Error()
	case err != nil && !errors.Is(err, model.ErrDetached) && !errors.Is(err, filesystem.ErrUnmounted):
		return model.Volume{}, fmt.Errorf("volume %q has grown, and its filesystem has not: %w", name, err)
	}
	return grown, nil
}

// planGrowth records in v's state the size that a volume is to grow to, if any.
func planGrowth(v pool.View, record ledger.Volume, bytes, limitBytes int64) error {
	d := placement.Demand{
		Name: record.Name, ClaimName: record.ClaimName, Pool: record.Pool, FSType: record.FSType, Encrypted: record.Encrypted,
		Bytes: bytes, LimitBytes: limitBytes,
	}
	has := record.PromisedBytes()
	err := d.CheckSize()
	switch {
	case limitBytes > 0 && limitBytes < has:
		err = fmt.Errorf("it has %s, and never shrinks", units.Exact(has))
	case err != nil:
	case bytes <= has:
		return nil
	default:
		record, err = v.Of(record).Grow(record, d)
	}
	if errors.Is(err, model.ErrReading) {
		return fmt.Errorf("cannot grow yet: %w", err)
	} else if err != nil {
		return fmt.Errorf("%w: %w", model.ErrOutOfRange, err)
	}
	if _, err := v.Of(record).Locate(record); err != nil {
		return fmt.Errorf("cannot grow: %w", err)
	}
	v.State.Volumes.Put(record)
	return nil
}

func (m *Manager) grow(ctx context.Context, v ledger.Volume) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), buildTimeout)
	defer cancel()
	resizable, ok := m.pools.Of(v).(pool.ResizableBackend)
	if !ok {
		return fmt.Errorf("%w: it is a whole disk", model.ErrOutOfRange)
	}
	switch err := resizable.Grow(ctx, v); {
	case errors.Is(err, pool.ErrUnchanged):
		return errors.Join(fmt.Errorf("%w: %w", model.ErrOutOfRange, err), m.Ledger.EditVolume(v.Name, func(v *ledger.Volume) { v.GrowBytes = 0 }))
	case err != nil:
		return fmt.Errorf("has not finished growing: %w", err)
	}
	failpoint.GrowMade.Reach()
	defer failpoint.GrowCommitted.Reach()
	return m.Ledger.EditVolume(v.Name, func(v *ledger.Volume) { v.SizeBytes, v.GrowBytes, v.Due.Fill = v.GrowBytes, 0, true })
}

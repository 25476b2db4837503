package storage

import (
	"context"
	"errors"
	"fmt"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// Expand makes a volume at least that large, and no larger than a limit that is
// not zero. What is inside follows at once if it is staged, or else when it next
// is. The Reason is set if a mounted filesystem must wait for that.
// It fails with ErrNotFound, or with ErrOutOfRange, and then nothing has changed.
func (c *Core) Expand(ctx context.Context, name string, bytes, limitBytes int64) (model.Volume, error) {
	lease, err := c.Lease(ctx, name)
	if err != nil {
		return model.Volume{}, err
	}
	defer lease.End()
	// An earlier growth that was left in doubt ends first: it is finished, or refused and dropped.
	if lease.record.GrowBytes != 0 {
		if err := c.grow(ctx, lease.record); err != nil && !errors.Is(err, model.ErrOutOfRange) {
			return model.Volume{}, fmt.Errorf("volume %q %w", name, err)
		}
		lease.record = c.ledger.State().Volumes[name]
	}
	err = c.whenRead(ctx, func() error {
		return c.take(ctx, nil, func(view *View) error { return view.planGrowth(lease.record, bytes, limitBytes) })
	})
	if v := c.ledger.State().Volumes[name]; err == nil && v.GrowBytes != 0 {
		failpoint.GrowRecorded.Reach()
		err = c.grow(ctx, v)
	}
	if err != nil {
		return model.Volume{}, fmt.Errorf("volume %q %w", name, err)
	}
	lease.record = c.ledger.State().Volumes[name]
	grown := volumeOf(lease.record, c.config.NodeID)
	switch err := lease.Fill(context.WithoutCancel(ctx)); {
	case errors.Is(err, filesystem.ErrOfflineOnly):
		grown.Reason = err.Error()
	case err != nil && !errors.Is(err, model.ErrDetached) && !errors.Is(err, filesystem.ErrUnmounted):
		return model.Volume{}, fmt.Errorf("volume %q has grown, and its filesystem has not: %w", name, err)
	}
	return grown, nil
}

// FitGrowth returns what is left of space, which is v's Capacity or less, once the
// demand's volume has grown to its size. It refuses what Expand would, and changes nothing.
func (v *View) FitGrowth(capacity placement.Node, d placement.Demand) (placement.Node, error) {
	record, exists := v.state.Volumes[d.Name]
	switch {
	case !exists:
		return capacity, fmt.Errorf("volume %q: %w", d.Name, model.ErrNotFound)
	case d.Size() <= record.PromisedBytes():
		return capacity, nil
	case record.Kind != placement.LVM:
		return placement.Grow(capacity, d, record.PromisedBytes())
	}
	if _, err := v.backend(record).Locate(record); err != nil {
		return capacity, fmt.Errorf("its volume cannot grow: %w", err)
	}
	record.SizeBytes, record.GrowBytes = record.PromisedBytes(), 0
	if _, err := v.growLogical(record, d); err != nil {
		return capacity, err
	}
	left, _ := capacity.Pool(record.Pool)
	plan, err := placement.Fit(capacity, placement.Request{Claims: []placement.Demand{v.group(record.LVM.Group).Growth(record, left, d)}})
	if err != nil {
		return capacity, err
	}
	return plan.Left, nil
}

// planGrowth records in v's state the size that a volume is to grow to, if any.
func (v *View) planGrowth(record ledger.Volume, bytes, limitBytes int64) error {
	d := placement.Demand{
		Name: record.Name, ClaimName: record.ClaimName, Pool: record.Pool, FSType: record.FSType, Encrypted: record.Encrypted,
		Bytes: bytes, LimitBytes: limitBytes,
	}
	has := record.PromisedBytes()
	_, resizable := v.backend(record).(pool.ResizableBackend)
	err := d.CheckSize()
	switch {
	case limitBytes > 0 && limitBytes < has:
		err = fmt.Errorf("it has %s, and never shrinks", units.Exact(has))
	case err != nil:
	case bytes <= has:
		return nil
	case !resizable:
		err = fmt.Errorf("it is a whole disk of %s", units.Exact(has))
	case record.Kind == placement.LVM:
		record, err = v.growLogical(record, d)
	default:
		_, err = placement.Grow(v.Capacity(), d, has)
		record.GrowBytes = d.Size()
	}
	if errors.Is(err, model.ErrReading) {
		return fmt.Errorf("cannot grow yet: %w", err)
	} else if err != nil {
		return fmt.Errorf("%w: %w", model.ErrOutOfRange, err)
	}
	if _, err := v.backend(record).Locate(record); err != nil {
		return fmt.Errorf("cannot grow: %w", err)
	}
	v.state.Volumes[record.Name] = record
	return nil
}

func (v *View) growLogical(record ledger.Volume, d placement.Demand) (ledger.Volume, error) {
	p := v.pool(record.Pool)
	if p == nil || p.Spec.LVM == nil {
		return record, fmt.Errorf("there is no lvm pool %q", record.Pool)
	}
	grown, err := v.group(record.LVM.Group).Grow(record, *p, d)
	if err != nil {
		return record, err
	}
	return grown, v.checkExtents(grown)
}

func (c *Core) grow(ctx context.Context, v ledger.Volume) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), buildTimeout)
	defer cancel()
	resizable, ok := c.backends.of(v).(pool.ResizableBackend)
	if !ok {
		return fmt.Errorf("%w: it is a whole disk", model.ErrOutOfRange)
	}
	switch err := resizable.Grow(ctx, v); {
	case errors.Is(err, pool.ErrUnchanged):
		return errors.Join(fmt.Errorf("%w: %w", model.ErrOutOfRange, err), c.editVolume(v.Name, func(v *ledger.Volume) { v.GrowBytes = 0 }))
	case err != nil:
		return fmt.Errorf("has not finished growing: %w", err)
	}
	failpoint.GrowMade.Reach()
	defer failpoint.GrowCommitted.Reach()
	return c.editVolume(v.Name, func(v *ledger.Volume) { v.SizeBytes, v.GrowBytes, v.Due.Fill = v.GrowBytes, 0, true })
}

func (c *Core) editVolume(name string, edit func(*ledger.Volume)) error {
	return c.commit(func(state ledger.State) error {
		record := state.Volumes[name]
		edit(&record)
		state.Volumes[name] = record
		return nil
	})
}

package whole

import (
	"context"
	"errors"
	"fmt"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// ErrRewritten means that someone has put data where an unfinished wipe left zeros.
var ErrRewritten = errors.New("it was written to while its wipe was interrupted")

// Unused returns pool.ErrInUse if a process, a mount or a loop device has the
// disk. Idle LVM or RAID devices on top of it do not count.
func (b Backend) Unused(ctx context.Context, d inventory.Disk) error {
	table, err := filesystem.ReadTable()
	if err != nil {
		return err
	}
	if paths := table.Of(d.Node); len(paths) > 0 {
		return fmt.Errorf("%s is %w at %s", d.Path, model.ErrInUse, paths[0])
	}
	usage, err := b.Inventory.Users(ctx, d)
	switch {
	case err != nil:
		return err
	case len(usage.Processes)+len(usage.Loops) > 0:
		return fmt.Errorf("%s is %w by %s", d.Path, model.ErrInUse, usage)
	case len(usage.Holders) > 0:
		return nil
	}
	// A mount in another namespace shows only here.
	device, err := b.Inventory.Open(d)
	if errors.Is(err, blockdev.ErrBusy) {
		return fmt.Errorf("%w: %w", model.ErrInUse, err)
	}
	if err != nil {
		return err
	}
	return device.Close()
}

// Vacate is Unused, and then removes what a tenant has stacked on the disk. It
// is for a disk whose holder has gone.
func (b Backend) Vacate(ctx context.Context, record ledger.Disk) (inventory.Disk, error) {
	d, err := b.findAfresh(record, Found)
	if err != nil {
		return d, err
	}
	if err := b.Unused(ctx, d); err != nil {
		return d, err
	}
	return d, b.Inventory.RemoveHolders(ctx, d)
}

// Wipe zeroes a disk from where its record says, and calls progress with each
// offset from which it could resume. It writes nothing while the disk is in use.
func (b Backend) Wipe(ctx context.Context, record ledger.Disk, progress func(offset int64) error) error {
	if _, err := b.Vacate(ctx, record); err != nil {
		return err
	}
	d, err := b.Prove(record)
	if err != nil {
		return err
	}
	device, err := b.Inventory.Open(d)
	if err != nil {
		return err
	}
	defer device.Close()
	from := min(record.WipedBytes, device.SizeBytes())
	switch zero, err := device.IsZero(0, min(from, units.Mi)); {
	case err != nil:
		return err
	case !zero:
		return ErrRewritten
	}
	// Even a small disk takes a few steps, so that its progress means something.
	chunk := min(blockdev.ZeroChunk, max(units.Mi, device.SizeBytes()/4/units.Mi*units.Mi))
	if err := device.Zero(ctx, from, chunk, progress); err != nil {
		return err
	}
	b.Inventory.NoteZeroed(d)
	return device.RereadPartitions()
}

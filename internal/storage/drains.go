package storage

import (
	"context"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/pool/lvm"
)

// Drains takes disks out of their pools. A name is a path, an ID or a short ID.
type Drains struct {
	disks  *disks.Manager
	groups *lvm.Drains
}

// Start keeps new volumes off a disk, durably, or fails with model.ErrRefused. A disk of an lvm pool
// is then emptied. From any other, the volumes leave by moves, which are the caller's to ask for.
func (d Drains) Start(ctx context.Context, name string) error {
	switch drain, found, err := d.disks.FindDrain(name); {
	case err != nil:
		return err
	case found:
		return d.disks.BeginDrain(ctx, drain)
	}
	return d.groups.Start(ctx, name)
}

// Cancel lets a disk take volumes again.
func (d Drains) Cancel(ctx context.Context, name string) error {
	switch drain, found, err := d.disks.FindDrain(name); {
	case err != nil:
		return err
	case found:
		return d.disks.CancelDrain(ctx, drain)
	}
	return d.groups.Cancel(ctx, name)
}

// Follow is lvm.Drains' Follow, which also takes a whole disk that no volume has any more.
func (d Drains) Follow(ctx context.Context, name string, progress func(model.Disk)) error {
	return d.groups.Follow(ctx, name, progress)
}

package storage

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
)

// DefaultMirror is the mirror of a root whose Config names none.
func DefaultMirror(root string) ledger.Mirror {
	return ledger.FileMirror(Config{Root: root}.mirrorPath())
}

// VolumeNames returns the names of the volumes that Capacity allows for.
func (v *View) VolumeNames() []string { return slices.Sorted(maps.Keys(v.state.Volumes)) }

// DisksOf returns, sorted, the disks that a volume has a part on. There are none
// for a file volume, nor for one on several disks whose group cannot be read.
func (v *View) DisksOf(volume string) (ids []string) {
	for _, id := range v.disksOf(v.state.Volumes[volume]) {
		ids = append(ids, string(id))
	}
	return ids
}

// Unselected returns the disks that Known leaves out, but for loop devices and
// partitions, which are seldom meant for a Pool.
func (v *View) Unselected() []inventory.Disk {
	return slices.DeleteFunc(slices.Clone(v.snapshot.Disks), func(d inventory.Disk) bool {
		return v.Owns(d) || d.Kind == inventory.Loop || d.Kind == inventory.Partition
	})
}

// Worldwide says whether a disk's ID would mean the same disk on another machine.
func (v *View) Worldwide(id model.DiskID) bool {
	d, err := v.snapshot.Find(id)
	return err == nil && (d.Identity == inventory.ByWWID || d.Fabric && d.Identity == inventory.BySerial)
}

// Disown takes note that an operator has given a volume up, and erases nothing.
// A whole disk loses its holder and is set aside, unless it is staged, which is
// ErrInUse. Any other stays a volume until it is deleted, or its missing disk is drained.
func (c *Core) Disown(ctx context.Context, name string) error {
	release, err := c.volumeLocks.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer release()
	v, exists := c.ledger.State().Volumes[name]
	if v.Kind == placement.LVM {
		return c.editVolume(name, func(v *ledger.Volume) { v.LVM.Forgotten = true })
	}
	if !exists || v.Kind != placement.Whole {
		return nil
	}
	if err := c.whole.Idle(ctx, v); err != nil {
		return fmt.Errorf("set volume %q aside: %w", name, err)
	}
	err = c.commit(func(state ledger.State) error {
		delete(state.Volumes, name)
		d := state.Disks[v.Disk]
		d.Owner, d.SetAside = model.Owner{}, fmt.Sprintf("it holds volume %s, which an operator forgot", name)
		state.PutDisk(d)
		return nil
	})
	if err != nil {
		return err
	}
	return c.mirror(ctx)
}

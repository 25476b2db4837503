package storage

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"berth.io/berth/internal/ledger"
	"berth.io/berth/internal/placement"
)

// VolumeNames returns the names of the volumes that Room allows for.
func (v *View) VolumeNames() []string { return slices.Sorted(maps.Keys(v.state.Volumes)) }

// Disown takes note that an operator has given a volume up, and erases nothing.
// A whole disk loses its holder and is set aside, unless it is staged, which is
// ErrInUse. A file stays a volume until it is deleted.
func (c *Core) Disown(ctx context.Context, name string) error {
	release, err := c.volumeLocks.take(ctx, name)
	if err != nil {
		return err
	}
	defer release()
	v, exists := c.ledger.State().Volumes[name]
	if !exists || v.Kind != placement.Whole {
		return nil
	}
	if err := c.whole.Idle(ctx, v); err != nil {
		return fmt.Errorf("set volume %q aside: %w", name, err)
	}
	err = c.commit(func(state ledger.State) error {
		delete(state.Volumes, name)
		d := state.Disks[v.Disk]
		d.Owner, d.SetAside = ledger.Owner{}, fmt.Sprintf("it holds volume %s, which an operator forgot", name)
		state.PutDisk(d)
		return nil
	})
	if err != nil {
		return err
	}
	return c.mirror(ctx)
}

package storage

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/lvm"
)

// Drain begins to move everything off a disk of an lvm pool while it is in use.
// The disk then leaves its pool and is zeroed. The name is a path, an ID or a
// short ID. It fails with ErrRefused unless all that is on the disk has a place
// to go. Once begun, the drain outlives ctx, and resumes after a restart.
func (c *Core) Drain(ctx context.Context, name string) error {
	record, err := c.member(name)
	if err != nil || record.Drained {
		return err
	}
	if err := c.dropForgotten(ctx, c.backends.lvm.Reload(ctx, record.Owner.Group), record); err != nil {
		return err
	}
	err = c.take(ctx, nil, func(view *View) error {
		if record = view.state.Disks[record.ID]; record.Member.Standing != ledger.Joined {
			return nil
		}
		record.Member.Standing = ledger.Draining
		view.state.PutDisk(record)
		if err := view.checkDrain(record); err != nil {
			return fmt.Errorf("%s %w: %w", name, model.ErrRefused, err)
		}
		record.Member.DrainBytes = view.group(record.Owner.Group).Load(record)
		view.state.PutDisk(record)
		return nil
	})
	if err != nil {
		return err
	}
	c.startWipes()
	c.startDrain(record.Owner.Group)
	return nil
}

// dropForgotten deletes the volumes of a disk that is not attached, if an operator
// has given them all up. Their data stays on it, since it is set aside.
func (c *Core) dropForgotten(ctx context.Context, g lvm.Group, d ledger.Disk) error {
	names := g.On(d.ID)
	kept := func(name string) bool { return !g.State.Volumes[name].LVM.Forgotten }
	if _, err := c.whole.Find(d); !errors.Is(err, model.ErrMissing) || len(names) == 0 || slices.ContainsFunc(names, kept) {
		return nil
	}
	if errors.Is(g.Err, model.ErrMissing) && checkAbandon(g, d, names) != nil {
		return nil // The drain is about to be refused.
	}
	err := c.editDisk(d.ID, func(d *ledger.Disk) { d.SetAside = "it holds volumes that an operator forgot" })
	for _, name := range names {
		if err == nil {
			err = c.Delete(ctx, name)
		}
	}
	return err
}

// member returns the record of a disk that is berth's to drain, or has been drained.
func (c *Core) member(name string) (ledger.Disk, error) {
	if err := c.rescan(); err != nil {
		return ledger.Disk{}, err
	}
	view := c.View()
	attached, missing, err := view.lookUp([]string{name})
	if err != nil {
		return ledger.Disk{}, err
	}
	for _, d := range attached {
		missing = append(missing, view.state.Disks[d.ID])
	}
	switch record := missing[0]; {
	case record.Drained:
		return record, nil
	case record.Owner.Group == "":
		return record, fmt.Errorf("%s %w: it is not a disk of an lvm pool", name, model.ErrRefused)
	case record.Member.Borrowed:
		return record, fmt.Errorf("%s %w: volume group %s is not berth's to change; use pvmove and vgreduce", name, model.ErrRefused, record.Owner.Group)
	case record.Member.Standing == ledger.Joining:
		return record, fmt.Errorf("%s %w: it has yet to join its pool", name, model.ErrRefused)
	default:
		return record, nil
	}
}

// checkDrain says why a disk that is Draining in v's state could not be emptied.
func (v *View) checkDrain(record ledger.Disk) error {
	g := v.group(record.Owner.Group)
	if !errors.Is(g.Err, model.ErrMissing) {
		_, err := g.Moves()
		return errors.Join(g.Err, err)
	}
	return checkAbandon(g, record, nil)
}

// checkAbandon says why a disk cannot leave a group that cannot be read, even without the dropped volumes.
func checkAbandon(g lvm.Group, d ledger.Disk, dropped []string) error {
	for _, volume := range g.State.SortedVolumes() {
		leftBehind := volume.LVM.Forgotten && volume.Disk != "" && volume.Disk != d.ID
		if volume.LVM.Group == g.Name && volume.Phase != ledger.Deleting && !leftBehind && !slices.Contains(dropped, volume.Name) {
			return fmt.Errorf("%w, and holds volume %s: put its disks back, or delete the claims", g.Err, volume.Name)
		}
	}
	return nil
}

// CancelDrain lets a disk take volumes again. The one that is moving finishes its move.
func (c *Core) CancelDrain(ctx context.Context, name string) error {
	record, err := c.member(name)
	if err != nil {
		return err
	}
	return c.take(ctx, nil, func(view *View) error {
		switch record = view.state.Disks[record.ID]; record.Member.Standing {
		case ledger.Joined, ledger.Draining:
			record.Member.Standing, record.Member.DrainBytes = ledger.Joined, 0
			view.state.PutDisk(record)
			c.obstruct(record.ID, nil)
			return nil
		}
		return fmt.Errorf("%w request: %s is empty already; berth disk wipe returns it to its pool", model.ErrInvalid, name)
	})
}

// FollowDrain calls progress with each new state of a disk, until it is Drained
// or has gone. It fails if the drain is cancelled, or the disk cannot be zeroed.
func (c *Core) FollowDrain(ctx context.Context, name string, progress func(model.Disk)) error {
	record, err := c.member(name)
	if err != nil {
		return err
	}
	for reported := (model.Disk{}); ; {
		changed, view := c.Changed(), c.View()
		attached, missing, _ := view.lookUp([]string{string(record.ID)})
		d := append(view.describeAll(attached, missing), model.Disk{})[0]
		if d != reported {
			reported = d
			progress(d)
		}
		switch now, obstacle := view.state.Disks[record.ID], view.obstacles[record.ID]; {
		case d.State == model.DiskDrained:
			return c.mirror(ctx)
		case now.Drained && (now.SetAside != "" || obstacle != nil && !errors.Is(obstacle, model.ErrInUse)):
			return fmt.Errorf("%s holds no volume and can be pulled, but has not been zeroed: %s", name, d.Reason)
		case !now.Drained && !now.Member.Leaving():
			return fmt.Errorf("the drain of %s was cancelled", name)
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// describeMember says what a disk does in its volume group.
func (v *View) describeMember(record ledger.Disk) (model.DiskState, string) {
	g := v.group(record.Owner.Group)
	pv, _ := g.Disk(record.Member.UUID)
	switch total := record.Member.DrainBytes; {
	case record.Member.Standing == ledger.Joining:
		return model.DiskHeld, "it is joining volume group " + g.Name
	case record.Member.Leaving():
		return model.DiskDraining, fmt.Sprintf("it is being drained (%d%% of %s moved)", 100-min(100, g.Load(record)/max(1, total/100)), units.Bytes(total))
	case g.Err != nil:
		return model.DiskHeld, fmt.Sprintf("it is in volume group %s, which cannot be read: %v", g.Name, g.Err)
	case pv.Missing:
		return model.DiskHeld, fmt.Sprintf("it is in volume group %s, but lvm cannot read it", g.Name)
	}
	volumes := fmt.Sprintf("%d volumes", len(g.On(record.ID)))
	if len(g.On(record.ID)) == 1 {
		volumes = "1 volume"
	}
	return model.DiskHeld, fmt.Sprintf("it is in volume group %s, with %s and %s unallocated", g.Name, volumes, units.Bytes(pv.FreeBytes))
}

// withoutDrained drops the disks that were drained and then pulled, which nobody misses.
func withoutDrained(away []ledger.Disk) []ledger.Disk {
	return slices.DeleteFunc(away, func(d ledger.Disk) bool { return d.Drained })
}

package lvm

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
)

// Drains empties disks of volume groups while they are in use.
type Drains struct{ *keeper }

// Start begins to move everything off a disk of an lvm pool while it is in use.
// The disk then leaves its pool and is zeroed. The name is a path, an ID or a
// short ID. It fails with model.ErrRefused unless all that is on the disk has a place
// to go. Once begun, the drain outlives ctx, and resumes after a restart.
func (m *Drains) Start(ctx context.Context, name string) error {
	record, err := m.member(name)
	if err != nil || record.Drained {
		return err
	}
	if err := m.dropForgotten(ctx, m.backend.Reload(ctx, record.Owner.Group), record); err != nil {
		return err
	}
	err = m.Disks.Take(ctx, nil, func(view *disks.View) error {
		if record = view.State.Disks[record.ID]; record.Member.Standing != ledger.Joined {
			return nil
		}
		record.Member.Standing = ledger.Draining
		view.State.PutDisk(record)
		if err := m.backend.at(view).checkDrain(record); err != nil {
			return fmt.Errorf("%s %w: %w", name, model.ErrRefused, err)
		}
		record.Member.DrainBytes = m.backend.at(view).group(record.Owner.Group).drains().Load(record)
		view.State.PutDisk(record)
		return nil
	})
	if err != nil {
		return err
	}
	m.Disks.Wipes.Start()
	m.resume(record.Owner.Group)
	return nil
}

// dropForgotten deletes the volumes of a disk that is not attached, if an operator
// has given them all up. Their data stays on it, since it is set aside.
func (m *Drains) dropForgotten(ctx context.Context, g Group, d ledger.Disk) error {
	names := g.On(d.ID)
	kept := func(name string) bool { return !g.State.Volumes.Get(name).LVM.Forgotten }
	if _, err := m.Disks.Finder.Find(d); !errors.Is(err, model.ErrMissing) || len(names) == 0 || slices.ContainsFunc(names, kept) {
		return nil
	}
	if errors.Is(g.Err, model.ErrMissing) && checkAbandon(g, d, names) != nil {
		return nil // The drain is about to be refused.
	}
	err := m.Ledger.EditDisk(d.ID, func(d *ledger.Disk) { d.SetAside = "it holds volumes that an operator forgot" })
	for _, name := range names {
		if err == nil {
			err = m.Volumes.Delete(ctx, name)
		}
	}
	return err
}

// member returns the record of a disk that is berth's to drain, or has been drained.
func (m *Drains) member(name string) (ledger.Disk, error) {
	if err := m.Disks.Rescan(); err != nil {
		return ledger.Disk{}, err
	}
	view := m.look()
	attached, missing, err := view.LookUp([]string{name})
	if err != nil {
		return ledger.Disk{}, err
	}
	for _, d := range attached {
		missing = append(missing, view.State.Disks[d.ID])
	}
	switch record := missing[0]; {
	case record.Drained:
		return record, nil
	case record.Owner.Group == "":
		return record, fmt.Errorf("%s %w: it is not a disk of any pool", name, model.ErrRefused)
	case record.Member.Borrowed:
		return record, fmt.Errorf("%s %w: volume group %s is not berth's to change; use pvmove and vgreduce", name, model.ErrRefused, record.Owner.Group)
	case record.Member.Standing == ledger.Joining:
		return record, fmt.Errorf("%s %w: it has yet to join its pool", name, model.ErrRefused)
	default:
		return record, nil
	}
}

// checkDrain says why a disk that is Draining in v's state could not be emptied.
func (v reader) checkDrain(record ledger.Disk) error {
	g := v.group(record.Owner.Group)
	if !errors.Is(g.Err, model.ErrMissing) {
		_, _, err := g.drains().planDrains()
		return errors.Join(g.Err, err)
	}
	return checkAbandon(g, record, nil)
}

// checkAbandon says why a disk cannot leave a group that cannot be read, even without the dropped volumes.
func checkAbandon(g Group, d ledger.Disk, dropped []string) error {
	for _, volume := range g.State.SortedVolumes() {
		leftBehind := volume.LVM.Forgotten && volume.Disk != "" && volume.Disk != d.ID
		if volume.LVM.Group == g.Name && volume.Phase != ledger.Deleting && !leftBehind && !slices.Contains(dropped, volume.Name) {
			return fmt.Errorf("%w, and holds volume %s: put its disks back, or delete the claims", g.Err, volume.Name)
		}
	}
	return nil
}

// Cancel lets a disk take volumes again. The one that is moving finishes its move.
func (m *Drains) Cancel(ctx context.Context, name string) error {
	record, err := m.member(name)
	if err != nil {
		return err
	}
	return m.Disks.Take(ctx, nil, func(view *disks.View) error {
		switch record = view.State.Disks[record.ID]; record.Member.Standing {
		case ledger.Joined, ledger.Draining:
			record.Member.Standing, record.Member.DrainBytes = ledger.Joined, 0
			view.State.PutDisk(record)
			m.Disks.Obstruct(record.ID, nil)
			return nil
		}
		return fmt.Errorf("%w request: %s is empty already; berth disk wipe returns it to its pool", model.ErrInvalid, name)
	})
}

// Follow calls progress with each new state of a disk, until it is Drained
// or has gone. It fails if the drain is cancelled, or the disk cannot be zeroed.
func (m *Drains) Follow(ctx context.Context, name string, progress func(model.Disk)) error {
	record, err := m.member(name)
	if err != nil {
		return err
	}
	var reported model.Disk
	return m.Ledger.Until(ctx, func() (bool, error) {
		view := m.Disks.View()
		attached, missing, _ := view.LookUp([]string{string(record.ID)})
		d := append(view.DescribeAll(attached, missing), model.Disk{})[0]
		if d != reported {
			reported = d
			progress(d)
		}
		switch now, obstacle := view.State.Disks[record.ID], view.Obstacles[record.ID]; {
		case d.State == model.DiskDrained:
			return true, m.Ledger.SaveMirror(ctx)
		case now.Drained && (now.SetAside != "" || obstacle != nil && !errors.Is(obstacle, model.ErrInUse)):
			return true, fmt.Errorf("%s holds no volume and can be pulled, but has not been zeroed: %s", name, d.Reason)
		case !now.Drained && !now.Member.Leaving():
			return true, fmt.Errorf("the drain of %s was cancelled", name)
		}
		return false, nil
	})
}

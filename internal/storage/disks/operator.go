package disks

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/podstate"
)

// Request zeroes a disk for an operator, whatever is on it, and calls progress
// as it goes. The name is a path, an ID or a short ID. It refuses, with model.ErrInUse,
// a disk that a volume or a pod holds, or that anything is using. Once begun, the
// wipe outlives ctx, and resumes after a restart.
func (w *Wipes) Request(ctx context.Context, name string, progress func(wipedBytes, sizeBytes int64)) error {
	d, err := w.Disks.lookUp(name)
	if err != nil {
		return err
	}
	if err := w.recordRequest(ctx, d); err != nil {
		return err
	}
	w.Start()
	reported := int64(-1)
	return w.Ledger.Until(ctx, func() (bool, error) {
		view := w.Disks.View()
		switch record := view.State.Disks[d.ID]; {
		case record.SetAside != "":
			return true, fmt.Errorf("the wipe of %s has stopped: %s", d.Path, record.SetAside)
		case record.Content != ledger.Wiping:
			progress(d.SizeBytes, d.SizeBytes)
			return true, w.Ledger.SaveMirror(ctx)
		case view.Obstacles[d.ID] != nil:
			return true, fmt.Errorf("the wipe of %s is waiting, and will be tried again: %w", d.Path, view.Obstacles[d.ID])
		case record.WipedBytes != reported && record.WipedBytes < d.SizeBytes:
			reported = record.WipedBytes
			progress(reported, d.SizeBytes)
		}
		return false, nil
	})
}

func (m *Manager) lookUp(name string) (inventory.Disk, error) {
	if err := m.Rescan(); err != nil {
		return inventory.Disk{}, err
	}
	d, err := m.Survey().Snapshot.Lookup(name)
	if err == nil && !d.Ambiguous {
		m.lookAt(m.life, d)
	}
	return d, err
}

// recordRequest records an operator's wish to wipe a disk, if nothing speaks against it.
func (w *Wipes) recordRequest(ctx context.Context, d inventory.Disk) error {
	release, err := w.Disks.Lock(ctx, d.ID)
	if err != nil {
		return err
	}
	defer release()
	view := w.Disks.View()
	record, recorded := view.State.Disks[d.ID]
	_, unconfirmed := Identify(view.Snapshot, record)
	switch part := partOf(view.State, d); {
	case d.Ambiguous || d.ReadOnly || awaited(record, d):
		return fmt.Errorf("%s is left alone: %s", d.Path, w.Inventory.Probe(ctx, d).Reason)
	case part != "":
		return fmt.Errorf("%s is %w as part of %s", d.Path, model.ErrInUse, part)
	case !recorded && view.Sharing.Contested[d.ID] != "":
		return fmt.Errorf("%s may be %w: %s; change the Pools so that only this node selects it", d.Path, model.ErrInUse, view.Sharing.Contested[d.ID])
	case record.Owner.Group != "":
		return fmt.Errorf("%s is %w by %s: berth disk drain empties and zeroes it", d.Path, model.ErrInUse, record.Owner)
	case record.Owner.Volume != "", record.Owner.UID != "" && !podstate.Absent(record.PodDirectory) && record.Tenancy.Phase != model.Ended:
		return fmt.Errorf("%s is %w: %s", d.Path, model.ErrInUse, view.Describe(d).Reason)
	case record.Content == ledger.Wiping && unconfirmed == nil:
		return nil
	case !recorded && len(d.Holders) > 0:
		return fmt.Errorf("%s is %w by %s", d.Path, model.ErrInUse, strings.Join(d.Holders, ", "))
	}
	if err := errors.Join(checkAbove(view, d), w.Disks.Finder.Unused(ctx, d)); err != nil {
		return err
	}
	if err := w.Disks.editClosed(func(closed Closed) { delete(closed, d.ID) }); err != nil {
		return err
	}
	w.Disks.Obstruct(d.ID, nil)
	record = view.Record(d.ID)
	record.Tenancy, record.PodsStamp = model.Tenancy{}, durable.Stamp{}
	record.Vouch(w.Inventory.Glance(d))
	record.Owner, record.PodDirectory, record.ReservedAt, record.SetAside, record.Drained = model.Owner{}, "", 0, "", false
	record.Content, record.WipedBytes, record.SizeBytes, record.Attachment = ledger.Wiping, 0, d.SizeBytes, Attachment(d)
	if err := w.Ledger.PutDisk(record); err != nil {
		return err
	}
	return w.Disks.Links.Update(d.ID)
}

// checkAbove refuses a disk that has a recorded partition or array on it.
func checkAbove(v *View, d inventory.Disk) error {
	for _, other := range v.Snapshot.Disks {
		if _, recorded := v.State.Disks[other.ID]; recorded && slices.Contains(other.Beneath, d.ID) {
			return fmt.Errorf("%s is %w beneath %s, and %s", d.Path, model.ErrInUse, other.Path, v.Describe(other).Reason)
		}
	}
	return nil
}

// Confirm takes an operator's word that a disk which could not prove itself
// is the one that berth recorded, and still its holder's, who gets it back. For a
// disk of a volume group, it also lets berth zero data in the free extents.
func (m *Manager) Confirm(ctx context.Context, name string) error {
	d, err := m.lookUp(name)
	if err != nil {
		return err
	}
	before := m.Ledger.State().Disks[d.ID]
	err = m.Take(ctx, []model.DiskID{d.ID}, func(view *View) error {
		record, recorded := view.State.Disks[d.ID]
		if !recorded {
			return fmt.Errorf("%w disk %s: berth has no record of it to confirm; copy what you need from it, and use berth disk wipe", model.ErrInvalid, d.Path)
		}
		if awaited(record, d) {
			return fmt.Errorf("%s is left alone: %s", d.Path, d.Awaited)
		}
		if _, err := Identify(view.Snapshot, record); record.Owner.Group != "" && err != nil && !record.Inherited {
			return fmt.Errorf("%w disk %s: it lacks the label of %s, so it is another disk", model.ErrInvalid, d.Path, record.Owner)
		}
		if record.Inherited && record.Owner.UID != "" && (podstate.Absent(record.PodDirectory) || record.Tenancy.Phase == model.Ended) {
			return fmt.Errorf("%w disk %s: %s", model.ErrInvalid, d.Path, ledger.Disinherited)
		}
		record.Attachment = Attachment(d)
		record.Member.NeedsZeroing, record.Member.DataAt = record.Member.NeedsZeroing || record.Member.DataAt != 0, 0
		record.Vouch(m.Inventory.Glance(d))
		view.State.PutDisk(record)
		return nil
	})
	if err != nil {
		return err
	}
	m.deactivate(ctx, d, before, m.Ledger.State().Disks[d.ID])
	return m.Probe(map[model.DiskID]bool{d.ID: true}).Wait(ctx)
}

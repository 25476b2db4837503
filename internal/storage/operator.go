package storage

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
	"berth.io/berth/internal/storage/pool/whole"
)

// WipeDisk zeroes a disk for an operator, whatever is on it, and calls progress
// as it goes. The name is a path, an ID or a short ID. It refuses, with ErrInUse,
// a disk that a volume or a pod holds, or that anything is using. Once begun, the
// wipe outlives ctx, and resumes after a restart.
func (c *Core) WipeDisk(ctx context.Context, name string, progress func(wipedBytes, sizeBytes int64)) error {
	d, err := c.lookUp(name)
	if err != nil {
		return err
	}
	if err := c.condemn(ctx, d); err != nil {
		return err
	}
	c.startWipes()
	for reported := int64(-1); ; {
		changed := c.Changed()
		view := c.View()
		switch record := view.state.Disks[d.ID]; {
		case record.SetAside != "":
			return fmt.Errorf("the wipe of %s has stopped: %s", d.Path, record.SetAside)
		case record.Content != ledger.Wiping:
			progress(d.SizeBytes, d.SizeBytes)
			return c.mirror(ctx)
		case view.obstacles[d.ID] != nil:
			return fmt.Errorf("the wipe of %s is waiting, and will be tried again: %w", d.Path, view.obstacles[d.ID])
		case record.WipedBytes != reported && record.WipedBytes < d.SizeBytes:
			reported = record.WipedBytes
			progress(reported, d.SizeBytes)
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (c *Core) lookUp(name string) (inventory.Disk, error) {
	if err := c.rescan(); err != nil {
		return inventory.Disk{}, err
	}
	d, err := c.surveyed().snapshot.Lookup(name)
	if err == nil && !d.Ambiguous {
		c.lookAt(c.life, d)
	}
	return d, err
}

// condemn records an operator's wish to wipe a disk, if nothing speaks against it.
func (c *Core) condemn(ctx context.Context, d inventory.Disk) error {
	release, err := c.diskLocks.Lock(ctx, d.ID)
	if err != nil {
		return err
	}
	defer release()
	view := c.View()
	record, recorded := view.state.Disks[d.ID]
	_, unconfirmed := whole.Identify(view.snapshot, record)
	switch part := partOf(view.state, d); {
	case d.Ambiguous || d.ReadOnly:
		return fmt.Errorf("%s is left alone: %s", d.Path, c.config.Inventory.Probe(ctx, d).Reason)
	case part != "":
		return fmt.Errorf("%s is %w as part of %s", d.Path, model.ErrInUse, part)
	case !recorded && view.sharing.contested[d.ID] != "":
		return fmt.Errorf("%s may be %w: %s; change the Pools so that only this node selects it", d.Path, model.ErrInUse, view.sharing.contested[d.ID])
	case record.Owner.Group != "":
		return fmt.Errorf("%s is %w by %s: berth disk drain empties and zeroes it", d.Path, model.ErrInUse, record.Owner)
	case record.Owner.Volume != "", record.Owner.UID != "" && !gone(record.PodDirectory) && record.Tenancy.Phase != model.Ended:
		return fmt.Errorf("%s is %w: %s", d.Path, model.ErrInUse, view.describe(d).Reason)
	case record.Content == ledger.Wiping && unconfirmed == nil:
		return nil
	case !recorded && len(d.Holders) > 0:
		return fmt.Errorf("%s is %w by %s", d.Path, model.ErrInUse, strings.Join(d.Holders, ", "))
	}
	if err := errors.Join(view.checkAbove(d), c.whole.Unused(ctx, d)); err != nil {
		return err
	}
	c.obstruct(d.ID, nil)
	record = view.record(d.ID)
	record.Tenancy, record.PodsStamp = model.Tenancy{}, durable.Stamp{}
	record.Vouch(c.config.Inventory.Glance(d))
	record.Owner, record.PodDirectory, record.ReservedAt, record.SetAside, record.Drained = model.Owner{}, "", 0, "", false
	record.Content, record.WipedBytes, record.SizeBytes, record.Attachment = ledger.Wiping, 0, d.SizeBytes, whole.Attachment(d)
	if err := c.commit(func(state ledger.State) error { state.PutDisk(record); return nil }); err != nil {
		return err
	}
	return c.link(d.ID)
}

// checkAbove refuses a disk that has a recorded partition or array on it.
func (v *View) checkAbove(d inventory.Disk) error {
	for _, other := range v.snapshot.Disks {
		if _, recorded := v.state.Disks[other.ID]; recorded && slices.Contains(other.Beneath, d.ID) {
			return fmt.Errorf("%s is %w beneath %s, and %s", d.Path, model.ErrInUse, other.Path, v.describe(other).Reason)
		}
	}
	return nil
}

// ConfirmDisk takes an operator's word that a disk which could not prove itself
// is the one that berth recorded, and still its holder's, who gets it back. For a
// disk of a volume group, it also lets berth zero data in the free extents.
func (c *Core) ConfirmDisk(ctx context.Context, name string) error {
	d, err := c.lookUp(name)
	if err != nil {
		return err
	}
	err = c.take(ctx, []model.DiskID{d.ID}, func(view *View) error {
		record, recorded := view.state.Disks[d.ID]
		if !recorded {
			return fmt.Errorf("%w disk %s: berth has no record of it to confirm; copy what you need from it, and use berth disk wipe", model.ErrInvalid, d.Path)
		}
		if _, err := whole.Identify(view.snapshot, record); record.Owner.Group != "" && err != nil && !record.Inherited {
			return fmt.Errorf("%w disk %s: it lacks the label of %s, so it is another disk", model.ErrInvalid, d.Path, record.Owner)
		}
		if record.Inherited && record.Owner.UID != "" && (gone(record.PodDirectory) || record.Tenancy.Phase == model.Ended) {
			return fmt.Errorf("%w disk %s: %s", model.ErrInvalid, d.Path, disinherited)
		}
		record.Attachment = whole.Attachment(d)
		record.Member.NeedsZeroing, record.Member.DataAt = record.Member.NeedsZeroing || record.Member.DataAt != 0, 0
		record.Vouch(c.config.Inventory.Glance(d))
		view.state.PutDisk(record)
		return nil
	})
	if err != nil {
		return err
	}
	if err := c.probe(map[model.DiskID]bool{d.ID: true}).wait(ctx); err != nil {
		return err
	}
	c.syncVolumeGroups(ctx, true)
	return c.mirror(ctx)
}

package storage

import (
	"context"
	"fmt"
	"time"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// A disk joins its volume group once a sample of it is zeros, so that no filesystem
// waits. Its free extents are then read, and until that ends no raw volume gets any.
// Extents that are allocated meanwhile need no reading: they are zeroed when they are freed.

// memberToRead says whether a raw volume could find another's data in the disk's free extents.
func (v *View) memberToRead(record ledger.Disk) bool {
	p, m := v.pool(record.Pool), record.Member
	thin := p != nil && p.Spec.LVM != nil && p.Spec.LVM.Thin != nil
	return !thin && m.Standing == ledger.Joined && !m.NeedsZeroing && m.DataAt == 0 && m.ReadBytes < record.SizeBytes
}

// checkExtents returns ErrReading if a raw volume has been promised extents that have yet to be read.
func (v *View) checkExtents(volume ledger.Volume) error {
	if volume.FSType != "" || volume.Encrypted || volume.LVM.Thin {
		return nil
	}
	for _, part := range volume.LVM.Promise.Parts() {
		if record := v.state.Disks[model.DiskID(part.Disk)]; v.memberToRead(record) {
			return &unread{record.ID, record.Member.ReadBytes, record.SizeBytes, v.obstacles[record.ID]}
		}
	}
	return nil
}

// readMember reads a disk's free extents until it has met data, or the time is up.
func (c *Core) readMember(ctx context.Context, d inventory.Disk, end time.Time) error {
	record := c.ledger.State().Disks[d.ID]
	read, at, err := c.backends.lvm.ReadFree(ctx, record, c.config.Inventory, end)
	if err != nil {
		return err
	}
	return c.commit(func(state ledger.State) error {
		now := state.Disks[d.ID]
		if now.Member.UUID != record.Member.UUID || now.Member.NeedsZeroing {
			return nil
		}
		if now.Member.ReadBytes = read; at != inventory.NoData {
			now.Member.DataAt = at
		}
		state.PutDisk(now)
		return nil
	})
}

// whyMemberIsAside explains a disk whose free extents hold data, or returns "".
func whyMemberIsAside(record ledger.Disk) string {
	if record.Member.DataAt == 0 {
		return ""
	}
	return fmt.Sprintf("it holds data at byte %d, which berth did not write, so it takes no new volume; "+
		"copy what you need from it, and berth disk confirm lets berth zero it", record.Member.DataAt)
}

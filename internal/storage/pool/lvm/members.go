package lvm

import (
	"context"
	"fmt"
	"time"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
)

// members implements disks.Groups.
//
// A disk joins its volume group once a sample of it is zeros, so that no filesystem
// waits. Its free extents are then read, and until that ends no raw volume gets any.
// Extents that are allocated meanwhile need no reading: they are zeroed when they are freed.
type members struct {
	Backend
	env disks.Env
}

func (members) ToRead(v *disks.View, record ledger.Disk) bool {
	p, m := v.Pool(record.Pool), record.Member
	thin := p != nil && p.Spec.LVM != nil && p.Spec.LVM.Thin != nil
	return !thin && m.Standing == ledger.Joined && !m.NeedsZeroing && m.DataAt == 0 && m.ReadBytes < record.SizeBytes
}

// checkExtents returns ErrReading if a raw volume has been promised extents that have yet to be read.
func checkExtents(v *disks.View, volume ledger.Volume) error {
	if volume.FSType != "" || volume.Encrypted || volume.LVM.Thin {
		return nil
	}
	for _, part := range volume.LVM.Promise.Parts() {
		if record := v.State.Disks[model.DiskID(part.Disk)]; (members{}).ToRead(v, record) {
			return &disks.Unread{ID: record.ID, DoneBytes: record.Member.ReadBytes, SizeBytes: record.SizeBytes, Obstacle: v.Obstacles[record.ID]}
		}
	}
	return nil
}

// Read reads a disk's free extents until it has met data, or the time is up.
func (m members) Read(ctx context.Context, record ledger.Disk, end time.Time) error {
	read, at, err := m.ReadFree(ctx, record, m.env.Inventory, end)
	if err != nil {
		return err
	}
	return m.env.Ledger.Commit(func(state ledger.State) error {
		now := state.Disks[record.ID]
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

// Describe says what a disk does in its volume group.
func (m members) Describe(v *disks.View, record ledger.Disk) (model.DiskState, string) {
	g := m.at(v).group(record.Owner.Group)
	pv, _ := g.Disk(record.Member.UUID)
	switch total := record.Member.DrainBytes; {
	case record.Member.Standing == ledger.Joining:
		return model.DiskHeld, "it is joining volume group " + g.Name
	case record.Member.Leaving():
		return model.DiskDraining, fmt.Sprintf("it is being drained (%d%% of %s moved)", 100-min(100, g.drains().Load(record)/max(1, total/100)), units.Bytes(total))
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

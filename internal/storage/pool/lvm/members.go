package lvm

import (
	"context"
	"fmt"
	"time"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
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

// checkExtents returns model.ErrReading if a raw volume has been promised extents that have yet to be read.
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
	return m.env.Ledger.EditDisks(func(now *ledger.Disk) {
		if now.ID != record.ID || now.Member.UUID != record.Member.UUID || now.Member.NeedsZeroing {
			return
		}
		if now.Member.ReadBytes = read; at != inventory.NoData {
			now.Member.DataAt = at
		}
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
	volumes := units.Count(len(g.On(record.ID)), "volume")
	return model.DiskHeld, fmt.Sprintf("it is in volume group %s, with %s and %s unallocated", g.Name, volumes, units.Bytes(pv.FreeBytes))
}

// ReadFree reads a disk's free extents from where its record says, at least one
// chunk and then until end. It returns how far it came, and the offset of a byte
// in them that is not zero, or inventory.NoData. Volumes may be made meanwhile.
func (b Client) ReadFree(ctx context.Context, record ledger.Disk, inv *inventory.Inventory, end time.Time) (read, at int64, _ error) {
	d, err := b.Find(record)
	if err != nil {
		return 0, 0, err
	}
	// The list of free extents may be stale, so what it leads to counts only once lvm has confirmed it.
	g := b.Group(record.Owner.Group)
	for read = record.Member.ReadBytes; read < record.SizeBytes; {
		span, err := g.nextFree(record, read)
		if err != nil || span.Length == 0 {
			return record.SizeBytes, inventory.NoData, err
		}
		if at, err = inv.FirstData(ctx, d, span); err == nil && at != inventory.NoData {
			err = b.change(ctx, g.Name, func(s *session) (err error) {
				s.reload(ctx)
				s.current, g = true, s.Group
				if span, err = g.nextFree(record, read); err == nil {
					at, err = inv.FirstData(ctx, d, span)
				}
				return err
			})
		}
		if err != nil || at != inventory.NoData {
			return read, at, err
		}
		if read = span.Offset + span.Length; !time.Now().Before(end) {
			break
		}
	}
	return read, inventory.NoData, nil
}

// nextFree returns the first chunk of free extents from an offset on. It is empty, and at the disk's end, if there is none.
func (g Group) nextFree(record ledger.Disk, from int64) (blockdev.Span, error) {
	pv, _ := g.Disk(record.Member.UUID)
	if g.Err != nil {
		return blockdev.Span{}, g.Err
	} else if pv.Path == "" {
		return blockdev.Span{}, fmt.Errorf("disk %s is %w from volume group %s", record.ID, model.ErrMissing, g.Name)
	}
	for _, free := range pv.Free {
		start := pv.FirstExtent + free.First*g.ExtentBytes
		if end := start + free.Count*g.ExtentBytes; from < end {
			start = max(start, from)
			return blockdev.Span{Offset: start, Length: min(end-start, inventory.ReadChunk)}, nil
		}
	}
	return blockdev.Span{Offset: record.SizeBytes}, nil
}

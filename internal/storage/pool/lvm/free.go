package lvm

import (
	"context"
	"fmt"
	"time"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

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

package lvm2

import (
	"cmp"
	"context"
	"encoding/xml"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/host/blockdev"
)

// The kernel keeps one snapshot of a thin pool's metadata, which programs can read while the pool is in
// use. Taking it commits the metadata first. It outlasts a reboot, and keeps old metadata blocks from reuse.

// Mapped calls visit with the ranges of a thin volume's device that have blocks in its pool. They cover every
// write that had completed before the call. After an error, they may not. Calls about one pool must not overlap.
func (t Tool) Mapped(ctx context.Context, group, pool string, device blockdev.Number, visit func(blockdev.Span)) (err error) {
	id, err := t.thinID(group, pool, device)
	if err != nil {
		return err
	}
	metadata, err := t.Find(group, pool+"_tmeta")
	if err != nil {
		return fmt.Errorf("the metadata of thin pool %s: %w", pool, err)
	}
	if err := t.ReleaseMetadata(group, pool); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, t.ReleaseMetadata(group, pool)) }()
	if err := t.tell(poolDevice(group, pool), "reserve_metadata_snap"); err != nil {
		return err
	}
	reserved, err := t.reserved(group, pool)
	if err != nil {
		return err
	}
	if err := t.dump(ctx, metadata.Path, id, visit); err != nil {
		return err
	}
	if now, err := t.reserved(group, pool); err != nil || now != reserved || now == "" {
		return errors.Join(fmt.Errorf("the snapshot of thin pool %s's metadata was released while it was read", pool), err)
	}
	return nil
}

// ReleaseMetadata drops the snapshot of an active thin pool's metadata, if it has one.
func (t Tool) ReleaseMetadata(group, pool string) error {
	if reserved, err := t.reserved(group, pool); reserved == "" {
		return err
	}
	return t.tell(poolDevice(group, pool), "release_metadata_snap")
}

func poolDevice(group, pool string) string { return mapperName(group, pool) + "-tpool" }

// reserved returns the block at which the snapshot of a pool's metadata starts, or "".
func (t Tool) reserved(group, pool string) (string, error) {
	reply, err := t.ask(unix.DM_TABLE_STATUS, poolDevice(group, pool))
	if err != nil {
		return "", err
	}
	if status := reply.words(); len(status) > 3 && status[3] != "-" {
		return status[3], nil
	}
	return "", nil
}

// thinID returns the number by which a pool knows a device, if all of the device's data is in that pool.
func (t Tool) thinID(group, pool string, device blockdev.Number) (string, error) {
	owner, err := t.ask(unix.DM_DEV_STATUS, poolDevice(group, pool))
	if err != nil {
		return "", err
	}
	e := &exchange{}
	e.Dev, e.Flags = unix.Mkdev(device.Major, device.Minor), unix.DM_STATUS_TABLE_FLAG
	if err := e.send(unix.DM_TABLE_STATUS, device.String()); err != nil {
		return "", err
	}
	// A third word would name a device from which the unmapped ranges are read.
	table := e.words()
	if e.Target_count != 1 || unix.ByteSliceToString(e.target.Target_type[:]) != "thin" || len(table) != 2 ||
		table[0] != fmt.Sprint(unix.Major(owner.Dev), ":", unix.Minor(owner.Dev)) {
		return "", fmt.Errorf("device %v is not a plain volume of thin pool %s", device, pool)
	}
	return table[1], nil
}

func (t Tool) dump(ctx context.Context, metadata, id string, visit func(blockdev.Span)) error {
	ctx, cancel := context.WithTimeout(ctx, cmp.Or(t.Deadline, defaultDeadline))
	defer cancel()
	dump, output := io.Pipe()
	var running errgroup.Group
	running.Go(func() error {
		defer output.Close()
		_, err := command.Call{Output: output}.Run(ctx, "thin_dump", "--metadata-snap", "--dev-id", id, metadata)
		return err
	})
	return errors.Join(parseDump(dump, id, visit), dump.Close(), running.Wait())
}

// parseDump reads thin_dump's XML for one device. It fails unless that is complete, with as many blocks as the kernel has counted.
func parseDump(dump io.Reader, id string, visit func(blockdev.Span)) error {
	var blockBytes, blocks int64
	counted := int64(-1)
	for decoder := xml.NewDecoder(dump); ; {
		token, err := decoder.Token()
		if errors.Is(err, io.EOF) && counted >= 0 && blocks >= counted {
			return nil
		} else if err != nil {
			return fmt.Errorf("thin_dump has listed %d blocks of %d: %w", blocks, counted, err)
		}
		element, _ := token.(xml.StartElement)
		var first, length int64
		switch element.Name.Local {
		case "superblock":
			blockBytes = sectorBytes * min(attribute(element, "data_block_size"), math.MaxInt32)
		case "device":
			if strconv.FormatInt(attribute(element, "dev_id"), 10) == id {
				counted = attribute(element, "mapped_blocks")
			}
		case "single_mapping":
			first, length = attribute(element, "origin_block"), 1
		case "range_mapping":
			first, length = attribute(element, "origin_begin"), attribute(element, "length")
		}
		if length == 0 {
			continue
		}
		if blockBytes <= 0 || first < 0 || length < 0 || length > math.MaxInt64/blockBytes-first {
			return fmt.Errorf("thin_dump has listed the unreadable mapping %v", element.Attr)
		}
		blocks += length
		visit(blockdev.Span{Offset: first * blockBytes, Length: length * blockBytes})
	}
}

// attribute returns a number, or -1 if the element lacks it.
func attribute(element xml.StartElement, name string) int64 {
	for _, a := range element.Attr {
		if a.Name.Local != name {
			continue
		}
		if n, err := strconv.ParseInt(a.Value, 10, 64); err == nil {
			return n
		}
	}
	return -1
}

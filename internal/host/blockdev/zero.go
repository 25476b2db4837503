package blockdev

import (
	"bytes"
	"context"
	"fmt"

	"golang.org/x/sys/unix"
)

// ZeroChunk is a step for Zero that a spinning disk takes a second or two over.
const ZeroChunk = 256 << 20

// Zero writes zeros from an offset to the end of the device, chunk bytes at a
// time. After each chunk it calls progress with an offset below which the zeros
// are durable, so a wipe that recorded it can resume there. An error from
// progress, or the end of ctx, stops it between chunks.
func (d *Device) Zero(ctx context.Context, from, chunk int64, progress func(offset int64) error) error {
	if from < 0 || from > d.size || chunk < d.sector {
		return fmt.Errorf("cannot zero %s from byte %d in steps of %d: it has %d bytes in sectors of %d",
			d.file.Name(), from, chunk, d.size, d.sector)
	}
	for offset := from - from%d.sector; offset < d.size; {
		if err := ctx.Err(); err != nil {
			return err
		}
		length := min(chunk-chunk%d.sector, d.size-offset)
		if err := ioctl(d.file, unix.BLKZEROOUT, &[2]uint64{uint64(offset), uint64(length)}); err != nil {
			return fmt.Errorf("zero %s at byte %d: %w", d.file.Name(), offset, err)
		}
		if err := d.file.Sync(); err != nil {
			return err
		}
		offset += length
		if err := progress(offset); err != nil {
			return err
		}
	}
	// Each path has a page cache of its own, which a reader may have filled meanwhile.
	for _, file := range d.paths {
		if err := ioctl[byte](file, unix.BLKFLSBUF, nil); err != nil {
			return fmt.Errorf("drop the cached pages of %s: %w", file.Name(), err)
		}
	}
	return nil
}

// IsZero says whether a range of whole sectors holds only zeros. It reads the
// medium, not the page cache, and reads all of the range, so that a bad sector
// is an error whatever comes before it.
func (d *Device) IsZero(offset, length int64) (bool, error) {
	// A mapping has the alignment that direct reads need, and stays off the heap.
	buffer, err := unix.Mmap(-1, 0, 256<<10, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return false, fmt.Errorf("allocate a buffer: %w", err)
	}
	defer func() { _ = unix.Munmap(buffer) }()
	zero := true
	for end := offset + length; offset < end; offset += int64(len(buffer)) {
		part := buffer[:min(int64(len(buffer)), end-offset)]
		if _, err := d.file.ReadAt(part, offset); err != nil {
			return false, fmt.Errorf("at byte %d: %w", offset, err)
		}
		zero = zero && bytes.Count(part, []byte{0}) == len(part)
	}
	return zero, nil
}

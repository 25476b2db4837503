package file

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// copyChunk is how much is copied between two looks at the context.
const copyChunk = 64 * units.Mi

// Copy implements pool.ResizableBackend. Where the filesystem has reflinks, the source is
// held only for an instant. The copy then gets blocks of its own all the same,
// or a write to either could find the filesystem full.
func (p *Pool) Copy(ctx context.Context, v ledger.Volume, source pool.Source) error {
	return p.make(v, func(draft *os.File) error {
		var linked bool
		err := source.Hold(func(live bool) (err error) {
			linked, err = p.capture(ctx, draft, source, live)
			return err
		})
		if err == nil {
			err = draft.Truncate(v.SizeBytes)
		}
		switch {
		case err != nil:
			return err
		case linked:
			return unshare(ctx, draft, source.SizeBytes, source.Progress)
		}
		return writeBack(ctx, draft, source.SizeBytes)
	})
}

func (b images) capture(ctx context.Context, draft *os.File, source pool.Source, live bool) (linked bool, _ error) {
	path, err := b.Locate(source.Volume)
	if err != nil {
		return false, fmt.Errorf("its source %q cannot be read: %w", source.Name, err)
	}
	image, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return false, err
	}
	defer image.Close()
	if info, err := image.Stat(); err != nil || info.Size() != source.SizeBytes {
		return false, errors.Join(fmt.Errorf("%s does not have the size that the ledger records", path), err)
	}
	switch err := unix.IoctlFileClone(int(draft.Fd()), int(image.Fd())); {
	case err == nil:
		return true, nil
	case !errors.Is(err, unix.EOPNOTSUPP) && !errors.Is(err, unix.EXDEV) && !errors.Is(err, unix.EINVAL) && !errors.Is(err, unix.ENOTTY):
		return false, fmt.Errorf("reflink %s: %w", path, err)
	case live && b.Idle(ctx, source.Volume) != nil: // A device that udev has open is detached late.
		return false, fmt.Errorf("volume %q is %w, cannot be frozen, and has no reflinks to %s: stop its pod first", source.Name, model.ErrInUse, draft.Name())
	}
	// Cached pages of blocks that were never written would count as data.
	defer func() { _ = unix.Fadvise(int(image.Fd()), 0, 0, unix.FADV_DONTNEED) }() // It is only advice.
	return false, copyData(ctx, draft, image, source.Progress)
}

// dataSpans leaves out holes, and blocks that are allocated and were never written.
func dataSpans(f *os.File) (spans []blockdev.Span, total int64, _ error) {
	for end := int64(0); ; {
		start, err := f.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return spans, total, nil
		}
		if err == nil {
			end, err = f.Seek(start, unix.SEEK_HOLE)
		}
		if err != nil {
			return nil, 0, err
		}
		for total += end - start; start < end; start += copyChunk {
			spans = append(spans, blockdev.Span{Offset: start, Length: min(copyChunk, end-start)})
		}
	}
}

func copyData(ctx context.Context, to, from *os.File, progress jobs.Progress) error {
	// Reading ahead would turn unwritten blocks into data, for the next copy.
	_ = unix.Fadvise(int(from.Fd()), 0, 0, unix.FADV_RANDOM)
	spans, total, err := dataSpans(from)
	buffer, done := make([]byte, units.Mi), int64(0)
	for _, span := range spans {
		if progress(done, total); ctx.Err() != nil {
			return ctx.Err()
		}
		if _, err := io.CopyBuffer(io.NewOffsetWriter(to, span.Offset), io.NewSectionReader(from, span.Offset, span.Length), buffer); err != nil {
			return err
		}
		done += span.Length
	}
	progress(done, total)
	return err
}

// writeBack does most of a sync, in steps that can be interrupted.
func writeBack(ctx context.Context, f *os.File, size int64) error {
	const flags = unix.SYNC_FILE_RANGE_WRITE | unix.SYNC_FILE_RANGE_WAIT_AFTER
	for offset := int64(0); offset < size && ctx.Err() == nil; offset += copyChunk {
		if err := unix.SyncFileRange(int(f.Fd()), offset, copyChunk, flags); err != nil && !errors.Is(err, unix.ENOSYS) {
			return &fs.PathError{Op: "write back", Path: f.Name(), Err: err}
		}
	}
	return ctx.Err()
}

// unshare does nothing on a filesystem that copies on every write, such as btrfs.
func unshare(ctx context.Context, f *os.File, size int64, progress jobs.Progress) error {
	for offset := int64(0); offset < size && ctx.Err() == nil; offset += copyChunk {
		progress(offset, size)
		switch err := fallocate(f, unix.FALLOC_FL_UNSHARE_RANGE|unix.FALLOC_FL_KEEP_SIZE, offset, min(copyChunk, size-offset)); {
		case errors.Is(err, unix.EOPNOTSUPP):
			return nil
		case err != nil:
			return err
		}
	}
	return ctx.Err()
}

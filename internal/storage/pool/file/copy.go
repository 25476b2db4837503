package file

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// copyChunk is how much is copied between two looks at the context.
const copyChunk = 64 * units.Mi

// Copy implements pool.ResizableBackend. Where the filesystem has reflinks, the source is
// held only for an instant. The copy then gets blocks of its own all the same,
// or a write to either could find the filesystem full.
func (b Backend) Copy(ctx context.Context, v ledger.Volume, source pool.Source) error {
	return create(v, func(draft *os.File) error {
		var linked bool
		err := source.Hold(func(live bool) (err error) {
			linked, err = b.capture(ctx, draft, source.Volume, live)
			return err
		})
		if err == nil {
			err = draft.Truncate(v.SizeBytes)
		}
		if err != nil || !linked {
			return err
		}
		return unshare(ctx, draft, source.SizeBytes)
	})
}

func (b Backend) capture(ctx context.Context, draft *os.File, source ledger.Volume, live bool) (linked bool, _ error) {
	path, err := b.Locate(source)
	if err != nil {
		return false, err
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
	case live && b.Idle(ctx, source) != nil: // A device that udev has open is detached late.
		return false, fmt.Errorf("volume %q is %w, cannot be frozen, and has no reflinks to %s: stop its pod first", source.Name, model.ErrInUse, draft.Name())
	}
	// Cached pages of blocks that were never written would count as data.
	defer dropCache(image)
	return false, copyData(ctx, draft, image)
}

func dropCache(f *os.File) { _ = unix.Fadvise(int(f.Fd()), 0, 0, unix.FADV_DONTNEED) } // It is only advice.

// copyData skips holes, and blocks that are allocated and were never written.
func copyData(ctx context.Context, to, from *os.File) error {
	// Reading ahead would turn those blocks into data, one window after another.
	_ = unix.Fadvise(int(from.Fd()), 0, 0, unix.FADV_RANDOM)
	buffer := make([]byte, units.Mi)
	for offset := int64(0); ctx.Err() == nil; {
		start, err := from.Seek(offset, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return nil
		}
		if err != nil {
			return err
		}
		end, err := from.Seek(start, unix.SEEK_HOLE)
		if err != nil {
			return err
		}
		offset = min(end, start+copyChunk)
		if _, err := io.CopyBuffer(io.NewOffsetWriter(to, start), io.NewSectionReader(from, start, offset-start), buffer); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// unshare does nothing on a filesystem that copies on every write, such as btrfs.
func unshare(ctx context.Context, f *os.File, size int64) error {
	for offset := int64(0); offset < size && ctx.Err() == nil; offset += copyChunk {
		switch err := fallocate(f, unix.FALLOC_FL_UNSHARE_RANGE|unix.FALLOC_FL_KEEP_SIZE, offset, min(copyChunk, size-offset)); {
		case errors.Is(err, unix.EOPNOTSUPP):
			return nil
		case err != nil:
			return err
		}
	}
	return ctx.Err()
}

package file

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

const (
	// unshareChunk is how much is unshared between two looks at the context.
	unshareChunk = 64 * units.Mi
	// probeBytes are linked first, to learn whether reflinks work without holding the source. No volume is smaller.
	probeBytes = units.Mi
)

var errNoReflinks = errors.New("the two files cannot share blocks")

// Copy implements pool.ResizableBackend. Where the filesystem has reflinks, the source is
// held only for an instant. The copy then gets blocks of its own all the same,
// or a write to either could find the filesystem full.
func (p *Pool) Copy(ctx context.Context, v ledger.Volume, source pool.Source) error {
	return p.make(&v, func(draft *os.File) error {
		switch err := p.link(draft, source.Volume, probeBytes); {
		case err == nil:
			if err := source.Hold(func() error { return p.link(draft, source.Volume, source.SizeBytes) }); err != nil {
				return err
			}
			return unshare(ctx, draft, source.SizeBytes, source.Progress)
		case !errors.Is(err, errNoReflinks):
			return err
		}
		to, err := copier.Direct(draft)
		if err != nil {
			return err
		}
		// Allocating first keeps the file in few pieces, in whatever order it is written.
		if err := allocate(draft, v.SizeBytes); err != nil {
			return err
		}
		v, err = source.Transfer(to)
		return err
	})
}

// link makes the draft share the first bytes of the source.
func (b images) link(draft *os.File, source ledger.Volume, bytes int64) error {
	image, err := b.openSource(source)
	if err != nil {
		return err
	}
	defer image.Close()
	err = unix.IoctlFileCloneRange(int(draft.Fd()), &unix.FileCloneRange{Src_fd: int64(image.Fd()), Src_length: uint64(bytes)})
	if errors.Is(err, unix.EOPNOTSUPP) || errors.Is(err, unix.EXDEV) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOTTY) {
		err = fmt.Errorf("%w: %w", errNoReflinks, err)
	}
	return files.PathError("reflink", image.Name(), err)
}

func (b images) openSource(source ledger.Volume) (*os.File, error) {
	path, err := b.Locate(source)
	if err != nil {
		return nil, fmt.Errorf("its source %q cannot be read: %w", source.Name, err)
	}
	image, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	if info, err := image.Stat(); err != nil || info.Size() != source.SizeBytes {
		return nil, errors.Join(fmt.Errorf("%s does not have the size that the ledger records", path), err, image.Close())
	}
	return image, nil
}

// unshare does nothing on a filesystem that copies on every write, such as btrfs.
func unshare(ctx context.Context, f *os.File, size int64, progress jobs.Progress) error {
	for offset := int64(0); offset < size && ctx.Err() == nil; offset += unshareChunk {
		progress(offset, size)
		switch err := fallocate(f, unix.FALLOC_FL_UNSHARE_RANGE|unix.FALLOC_FL_KEEP_SIZE, offset, min(unshareChunk, size-offset)); {
		case errors.Is(err, unix.EOPNOTSUPP):
			return nil
		case err != nil:
			return err
		}
	}
	return ctx.Err()
}

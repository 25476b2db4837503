package file

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model/placement"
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

// Copy implements pool.Backend. Where the filesystem has reflinks, the source is
// held only for an instant. The copy then gets blocks of its own all the same,
// or a write to either could find the filesystem full.
func (p *Pool) Copy(ctx context.Context, v ledger.Volume, source pool.Source) error {
	defer p.Directories.unshared.Delete(v.ID)
	return p.make(&v, func(draft *os.File) error {
		// btrfs finds no hole among a file's blocks unless that file itself has had some allocated.
		if sparse(v) && copiesOnWrite(v.Directory) != "" {
			if err := allocate(draft, largeSector); err != nil {
				return err
			}
		}
		switch err := p.link(draft, source.Volume, probeBytes); {
		case err == nil:
			if v, err = source.Hold(true, func() error { return p.link(draft, source.Volume, source.SizeBytes) }); err != nil {
				return err
			}
			if sparse(v) {
				return p.unshareData(ctx, v, draft, source.Progress)
			}
			return unshare(ctx, draft, blockdev.Span{Length: source.SizeBytes}, source.Progress)
		case !errors.Is(err, errNoReflinks):
			return err
		}
		p.Directories.unshared.Store(v.ID, true)
		to, err := copier.Direct(draft)
		// Allocating first keeps the file in few pieces, in whatever order it is written.
		if err == nil && !sparse(v) {
			err = allocate(draft, v.SizeBytes)
		}
		if err == nil {
			v, err = source.Transfer(p.ration(v, to))
		}
		return err
	})
}

// AttachDraft implements pool.Drafter. It first fills the holes that mkfs has made.
func (*Pool) AttachDraft(v ledger.Volume) (*os.File, error) {
	draft, err := os.OpenFile(path(v, draftSuffix), os.O_RDWR|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	if err := errors.Join(allocate(draft, v.SizeBytes), draft.Sync(), draft.Close()); err != nil {
		return nil, err
	}
	return attachLoop(draft.Name(), sectorOf(v), true)
}

// unshareData gives a snapshot's draft blocks of its own where it has data, and none elsewhere.
func (p *Pool) unshareData(ctx context.Context, v ledger.Volume, draft *os.File, progress jobs.Progress) error {
	total, err := dataBytes(draft)
	if err != nil {
		return err
	}
	if heldFor(v, total) > v.HeldBytes {
		if _, err := p.promise(v.Name, total); err != nil {
			return err
		}
	}
	unshareByBlock(draft)
	// On btrfs, a reflink also has the source's blocks that were never written.
	punch := func(start, end int64) error {
		if start == end || copiesOnWrite(v.Directory) == "" {
			return nil
		}
		return fallocate(draft, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, start, end-start)
	}
	var end, done int64
	var failure error
	err = copier.File{File: draft}.Extents(func(span blockdev.Span) {
		if failure == nil {
			failure = cmp.Or(punch(end, span.Offset), unshare(ctx, draft, span, func(part, _ int64) { progress(done+part, total) }))
		}
		end, done = span.Offset+span.Length, done+span.Length
	})
	if err = cmp.Or(failure, err); err != nil {
		return err
	}
	return punch(end, v.SizeBytes)
}

// link makes the draft share the first bytes of the source.
func (b images) link(draft *os.File, source ledger.Volume, bytes int64) error {
	// Only whole blocks can be shared, and a disk's snapshot may end in part of one.
	if source.Kind != placement.File || source.SizeBytes%largeSector != 0 {
		return errNoReflinks
	}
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

// unshare also fills the span's holes. It does nothing on a filesystem that copies on every write, such as btrfs.
func unshare(ctx context.Context, f *os.File, span blockdev.Span, progress jobs.Progress) error {
	for done := int64(0); done < span.Length && ctx.Err() == nil; done += unshareChunk {
		progress(done, span.Length)
		switch err := fallocate(f, unix.FALLOC_FL_UNSHARE_RANGE|unix.FALLOC_FL_KEEP_SIZE, span.Offset+done, min(unshareChunk, span.Length-done)); {
		case errors.Is(err, unix.EOPNOTSUPP):
			return nil
		case err != nil:
			return err
		}
	}
	return ctx.Err()
}

package lvm

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// Copy implements pool.ResizableBackend. A thin volume beside its source shares its blocks,
// and is made in an instant. Any other is written while its source is held.
func (b Backend) Copy(ctx context.Context, v ledger.Volume, source pool.Source) error {
	if g := b.Group(v.LVM.Group); v.LVM.Thin && g.Beside(source.Volume) != "" && !b.finished(v) {
		if err := b.share(ctx, v, source); err != nil {
			return err
		}
	}
	if b.finished(v) {
		if b.Group(v.LVM.Group).Volumes[v.LVM.Name].SizeBytes >= v.SizeBytes {
			return nil
		}
		v.GrowBytes = v.SizeBytes
		return b.grow(ctx, v)
	}
	lv, fresh, err := b.allocate(ctx, v, true)
	if err != nil {
		return err
	}
	failpoint.CreateAllocated.Reach()
	// First, so that the source is held only for the blocks that it uses.
	if !fresh || !v.LVM.Thin && b.Group(v.LVM.Group).needsZeroing(v.LVM.Promise.Parts()) {
		if err := b.zero(ctx, v.LVM.Group, lv.Name, source.Progress); err != nil {
			return err
		}
	}
	if err := b.write(ctx, v, source); err != nil {
		return err
	}
	return b.finish(v, lv)
}

func (b Backend) share(ctx context.Context, v ledger.Volume, source pool.Source) error {
	return b.change(ctx, v.LVM.Group, func(s *session) error {
		origin, err := s.existing(source.LVM.Name)
		if err != nil {
			return err
		}
		if source.Phase != ledger.Ready || origin.SizeBytes > v.SizeBytes {
			return fmt.Errorf("its source %q has grown or gone since it was asked for", v.Source)
		}
		thin := s.Volumes[origin.ThinPool]
		if _, err := s.backThin(ctx, s.thin().binOf(thin), shapeOf(thin), thin, v.SizeBytes); err != nil {
			return err
		}
		lv := lvm2.Volume{Name: v.LVM.Name, SizeBytes: origin.SizeBytes, Tags: volumeTags(v), ThinPool: thin.Name}
		capture := func(bool) error { return s.tool.Snapshot(ctx, s.Name, lv.Name, origin.Name, lv.Tags) }
		// The kernel freezes a filesystem that is directly on the volume, and before
		// Linux 6.8 fails if it is frozen already.
		hold := source.Hold
		if !source.Encrypted {
			hold = func(capture func(bool) error) error { return capture(true) }
		}
		if err := hold(capture); err != nil {
			return err
		}
		s.note(lv)
		s.current = true
		failpoint.CreateLabelled.Reach()
		return nil
	})
}

// write copies a source to a volume that reads zeros.
func (b Backend) write(ctx context.Context, v ledger.Volume, source pool.Source) error {
	target, err := b.activate(ctx, v.LVM.Group, v.LVM.Name)
	if err != nil {
		return err
	}
	if _, err := b.Locate(source.Volume); err != nil {
		return err
	}
	origin, err := b.activate(ctx, source.LVM.Group, source.LVM.Name)
	if err != nil {
		return err
	}
	return source.Hold(func(live bool) error {
		if live && b.Idle(ctx, source.Volume) != nil {
			return fmt.Errorf("volume %q is %w, and cannot be frozen: stop its pod first, or use a thin pool", source.Name, model.ErrInUse)
		}
		return copyBlocks(ctx, target.Path, origin.Path, source.SizeBytes, source.Progress)
	})
}

// copyBlocks reads past the page cache, which knows nothing of what a filesystem wrote.
func copyBlocks(ctx context.Context, to, from string, size int64, progress jobs.Progress) error {
	source, err := os.OpenFile(from, os.O_RDONLY|unix.O_DIRECT, 0)
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := os.OpenFile(to, os.O_WRONLY|unix.O_DIRECT, 0)
	if err != nil {
		return err
	}
	defer target.Close()
	// A mapping has the alignment that direct I/O needs.
	buffer, err := unix.Mmap(-1, 0, int(units.Mi), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return fmt.Errorf("allocate a buffer: %w", err)
	}
	defer func() { _ = unix.Munmap(buffer) }()
	for offset := int64(0); offset < size && ctx.Err() == nil; offset += units.Mi {
		progress(offset, size)
		block := buffer[:min(units.Mi, size-offset)]
		if _, err := source.ReadAt(block, offset); err != nil {
			return err
		}
		if bytes.Count(block, []byte{0}) < len(block) {
			if _, err := target.WriteAt(block, offset); err != nil {
				return err
			}
		}
	}
	return errors.Join(ctx.Err(), target.Sync())
}

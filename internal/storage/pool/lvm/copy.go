package lvm

import (
	"context"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// Copy implements pool.Backend. A thin volume beside its source shares its blocks,
// and is made in an instant. Any other is written by the copier.
func (b Backend) Copy(ctx context.Context, v ledger.Volume, source pool.Source) error {
	if g := b.Group(v.LVM.Group); v.LVM.Thin && g.Beside(source.Volume) != "" && !b.finished(v) && !b.cannotShare(source) {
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
	// A disk's reading that ends meanwhile has left out the new volume's extents.
	soiled := b.Group(v.LVM.Group).startsSoiled(v)
	lv, fresh, err := b.allocate(ctx, v, true)
	if err != nil {
		return err
	}
	failpoint.CreateAllocated.Reach()
	// The copier writes no zeros.
	if !fresh || soiled || b.Group(v.LVM.Group).startsSoiled(v) {
		if err := b.zero(ctx, v.LVM.Group, lv.Name, source.Progress); err != nil {
			return err
		}
	}
	if v, err = b.write(ctx, v, source); err != nil {
		return err
	}
	return b.finish(v, lv)
}

func (b Backend) share(ctx context.Context, v ledger.Volume, source pool.Source) error {
	if source.Grouped {
		return b.shareTogether(ctx, v, source)
	}
	return b.change(ctx, v.LVM.Group, func(s *session) error {
		return s.share(ctx, v, source.Volume, func(capture func() error) error {
			// The kernel freezes a filesystem that is directly on the volume, and before
			// Linux 6.8 fails if it is frozen already.
			if !source.Encrypted {
				return capture()
			}
			_, err := source.Hold(true, capture)
			return err
		})
	})
}

// shareTogether is share in a group. Among several, the source stays frozen for longer than lvm freezes it.
func (b Backend) shareTogether(ctx context.Context, v ledger.Volume, source pool.Source) error {
	// The thin pool grows while nothing is frozen.
	if err := b.change(ctx, v.LVM.Group, func(s *session) error { _, err := s.prepareOrigin(ctx, v, source.Volume); return err }); err != nil {
		return err
	}
	dated, err := source.Hold(source.Several || source.Encrypted, func() error {
		return b.change(ctx, v.LVM.Group, func(s *session) error {
			return s.share(ctx, v, source.Volume, func(capture func() error) error { return capture() })
		})
	})
	if err != nil {
		return err
	}
	return b.WriteLabel(ctx, v, dated)
}

// cannotShare says whether lvm would have to freeze a filesystem that its group keeps frozen, which fails before Linux 6.8.
// Suspending the volume beforehand is no way around that: lvm then records a snapshot that it never tells the kernel of.
func (b Backend) cannotShare(source pool.Source) bool {
	if !source.Several || source.Encrypted || source.FSType == "" {
		return false
	}
	var major, minor int
	_, _ = fmt.Sscanf(files.Text(b.Host.Proc, "sys/kernel/osrelease"), "%d.%d", &major, &minor) // One that cannot be read counts as old.
	device, err := b.Device(source.Volume)
	return err == nil && pool.InUse(device) && (major < 6 || major == 6 && minor < 8)
}

// prepareOrigin returns a source's logical volume, once its thin pool has room for the copy.
func (s *session) prepareOrigin(ctx context.Context, v, source ledger.Volume) (lvm2.Volume, error) {
	origin, err := s.existing(source.LVM.Name)
	if err != nil {
		return origin, err
	}
	if source.Phase != ledger.Ready || origin.SizeBytes > v.SizeBytes {
		return origin, fmt.Errorf("its source %q has grown or gone since it was asked for", v.Source)
	}
	thin := s.Volumes[origin.ThinPool]
	_, err = s.backThin(ctx, s.thin().binOf(thin), shapeOf(thin), thin, v.SizeBytes)
	return origin, err
}

func (s *session) share(ctx context.Context, v, source ledger.Volume, hold func(capture func() error) error) error {
	origin, err := s.prepareOrigin(ctx, v, source)
	if err != nil {
		return err
	}
	lv := lvm2.Volume{Name: v.LVM.Name, SizeBytes: origin.SizeBytes, Tags: volumeTags(v), ThinPool: origin.ThinPool}
	if err := hold(func() error { return s.tool.Snapshot(ctx, s.Name, lv.Name, origin.Name, lv.Tags) }); err != nil {
		return err
	}
	s.note(lv)
	s.current = true
	failpoint.CreateLabelled.Reach()
	return nil
}

// write copies a source to a volume that reads zeros, and returns the volume's record as it then is.
func (b Backend) write(ctx context.Context, v ledger.Volume, source pool.Source) (ledger.Volume, error) {
	target, err := b.activate(ctx, v.LVM.Group, v.LVM.Name)
	if err != nil {
		return v, err
	}
	to, err := os.OpenFile(target.Path, os.O_WRONLY|unix.O_DIRECT, 0)
	if err != nil {
		return v, err
	}
	defer to.Close()
	return source.Transfer(to)
}

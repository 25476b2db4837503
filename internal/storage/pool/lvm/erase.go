package lvm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// errLeaving ends the zeroing of a deleted volume whose disk has begun to drain, and is zeroed whole.
var errLeaving = errors.New("its disk is being drained")

// Idle implements pool.Backend. Unused LVM or RAID devices that the host's udev
// has stacked on the volume do not count.
func (b Backend) Idle(ctx context.Context, v ledger.Volume) error {
	// Others' opens can be fleeting, as udev's are.
	for pause := 2 * time.Millisecond; ; pause *= 2 {
		device, err := b.kernel().Find(v.LVM.Group, v.LVM.Name)
		if errors.Is(err, lvm2.ErrInactive) {
			return nil
		} else if err != nil {
			return err
		}
		if err := disks.Unmounted(device.Node); err != nil || device.Opens == 0 {
			return err
		}
		if holders, _ := b.Host.Stacked(device.Node); len(holders) > 0 && !v.Encrypted {
			return b.unheld(ctx, device.Node)
		}
		if pause > 2*time.Second {
			return fmt.Errorf("%s is %w: something has it open or mounted", device.Path, model.ErrInUse)
		}
		time.Sleep(pause)
	}
}

func (b Backend) unheld(ctx context.Context, device blockdev.Node) error {
	usage, err := b.Host.Users(ctx, device)
	if err == nil && len(usage.Processes)+len(usage.Loops) > 0 {
		err = fmt.Errorf("%s is %w by %s", device.Path, model.ErrInUse, usage)
	}
	return err
}

// Erase implements pool.Backend. A thick volume is left pending zeroing, for Scrub, and so
// is a thin one that cannot be removed at once.
func (b Backend) Erase(v ledger.Volume) error {
	err := b.change(b.Life, v.LVM.Group, func(s *session) error {
		lv, exists := s.Volumes[v.LVM.Name]
		switch {
		case !exists:
			return s.Err
		case lv.ThinPool != "" && !s.setAside(lv.Name) && b.reachable(s.Group, lv.Name) == nil && s.tool.Remove(b.Life, s.Name, lv.Name) == nil:
		case !has(lv, pendingZeroTag):
			if err := s.tool.Retag(b.Life, s.Name, lv.Name, []string{pendingZeroTag}, nil); err != nil {
				return err
			}
		}
		failpoint.DeleteUnlinked.Reach()
		return nil
	})
	if errors.Is(err, model.ErrMissing) {
		return pool.ErrDeferred
	}
	return err
}

// Scrubbable returns the PendingZero that has all its disks, none of which is draining or set aside.
func (b Client) Scrubbable(group string) []string {
	g := b.Group(group)
	return slices.DeleteFunc(g.PendingZero(), func(name string) bool { return g.draining(name) || g.setAside(name) || b.reachable(g, name) != nil })
}

func (g Group) setAside(name string) bool {
	return slices.ContainsFunc(g.Members, func(d ledger.Disk) bool { return d.SetAside != "" && slices.Contains(g.DisksOf(name), d.ID) })
}

func (g Group) draining(name string) bool {
	return slices.ContainsFunc(g.Members, func(d ledger.Disk) bool {
		return d.Member.Leaving() && slices.Contains(g.DisksOf(name), d.ID)
	})
}

// Scrub zeroes one logical volume of PendingZero, and then frees its extents.
func (b Client) Scrub(ctx context.Context, group, name string, progress jobs.Progress) error {
	g := b.Group(group)
	if !slices.Contains(g.PendingZero(), name) {
		return nil
	}
	if lv := g.Volumes[name]; lv.ThinPool == "" && !has(lv, thinPoolTag) {
		if err := b.zero(ctx, group, name, progress); err != nil {
			return err
		}
		failpoint.WipeZeroed.Reach()
	}
	return b.Discard(ctx, group, name)
}

// Discard removes a logical volume as it is, or a thin pool that is empty. Its extents are the caller's concern.
func (b Client) Discard(ctx context.Context, group, name string) error {
	if device, err := b.kernel().Find(group, name); err == nil && b.Group(group).Volumes[name].MetadataBytes == 0 {
		if err := b.Host.RemoveHolders(ctx, device.Node); err != nil {
			return err
		}
	}
	return b.change(ctx, group, func(s *session) error {
		if _, exists := s.Volumes[name]; !exists {
			return s.Err
		}
		for _, lv := range s.Volumes {
			if lv.ThinPool == name {
				return fmt.Errorf("thin pool %s is %w by %s", name, model.ErrInUse, lv.Name)
			}
		}
		return s.tool.Remove(ctx, group, name)
	})
}

// zero overwrites a whole logical volume. Progress may be nil.
func (b Client) zero(ctx context.Context, group, name string, progress jobs.Progress) error {
	mapping, err := b.activate(ctx, group, name)
	if err != nil {
		return err
	}
	if err := errors.Join(disks.Unmounted(mapping.Node), b.Host.RemoveHolders(ctx, mapping.Node)); err != nil {
		return err
	}
	device, err := blockdev.Open(mapping.Node, blockdev.ReadWrite)
	if err != nil {
		return err
	}
	defer device.Close()
	// Another volume may have been given that number before it was open.
	if now, err := b.kernel().Find(group, name); err != nil || now.Node != mapping.Node {
		return errors.Join(fmt.Errorf("%s is %w", mapping.Path, blockdev.ErrChanged), err)
	}
	return device.Zero(ctx, 0, blockdev.ZeroChunk, func(offset int64) error {
		if failpoint.WipeAdvanced.Reach(); progress != nil {
			progress(offset, device.SizeBytes())
		}
		if g := b.Group(group); g.draining(name) && slices.Contains(g.PendingZero(), name) {
			return errLeaving
		}
		return nil
	})
}

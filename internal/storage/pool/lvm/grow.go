package lvm

import (
	"context"
	"errors"
	"fmt"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// Grow implements pool.ResizableBackend.
func (b Backend) Grow(ctx context.Context, v ledger.Volume) error {
	err := b.grow(ctx, v)
	if g := b.Group(v.LVM.Group); err != nil && g.Err == nil && g.Volumes[v.LVM.Name].SizeBytes < v.GrowBytes {
		// The extents that were zeroed for it are freed at once, so that the next growth can have them.
		scratch := v.LVM.Name + scratchSuffix
		if _, exists := b.Group(v.LVM.Group).Volumes[scratch]; exists {
			// One that stays is pending zeroing, and is removed in the background.
			_ = b.change(b.Life, v.LVM.Group, func(s *session) error { return s.tool.Remove(b.Life, s.Name, scratch) })
		}
		return fmt.Errorf("%w; %w", err, pool.ErrUnchanged)
	}
	failpoint.GrowExtended.Reach()
	return err
}

func (b Backend) grow(ctx context.Context, v ledger.Volume) error {
	g := b.Group(v.LVM.Group)
	var zeroed lvm2.Space
	if g.Volumes[v.LVM.Name].SizeBytes < v.GrowBytes && !v.LVM.Thin && g.needsZeroing(v.LVM.Promise.Parts()) {
		var err error
		if zeroed, err = b.zeroNext(ctx, v); err != nil {
			return err
		}
	}
	failpoint.GrowAllocated.Reach()
	return b.change(b.Life, g.Name, func(s *session) error {
		ctx, space := b.Life, zeroed
		lv, err := s.existing(v.LVM.Name)
		switch {
		case err != nil:
			return err
		case lv.SizeBytes >= v.GrowBytes && s.active(lv):
			return s.tool.Refresh(ctx, s.Name, lv.Name) // lvm may have been killed before it told the kernel.
		case lv.SizeBytes >= v.GrowBytes:
			return nil
		case v.LVM.Thin:
			thin := s.Volumes[lv.ThinPool]
			_, err = s.backThin(ctx, s.thin().binOf(thin), shapeOf(thin), thin, v.GrowBytes-lv.SizeBytes)
		case zeroed.From != nil:
			err = s.tool.Remove(ctx, s.Name, lv.Name+scratchSuffix)
		case s.needsZeroing(v.LVM.Promise.Parts()):
			err = errors.New("a drain has just begun: try again")
		default:
			space, err = s.space(ctx, v, false)
		}
		if space.Bytes = v.GrowBytes; err != nil {
			return err
		}
		return s.tool.Extend(ctx, s.Name, lv.Name, space)
	})
}

// zeroNext zeroes the extents that a volume is to get, in a logical volume of
// their own, since a tenant could read them as soon as they were its.
func (b Backend) zeroNext(ctx context.Context, v ledger.Volume) (space lvm2.Space, _ error) {
	scratch := v.LVM.Name + scratchSuffix
	err := b.change(ctx, v.LVM.Group, func(s *session) (err error) {
		if _, exists := s.Volumes[scratch]; exists {
			if err := s.tool.Remove(ctx, s.Name, scratch); err != nil {
				return err
			}
		}
		if space, err = s.space(ctx, v, true); err != nil {
			return err
		}
		return s.tool.Create(ctx, s.Name, scratch, space, []string{pendingZeroTag})
	})
	if err != nil {
		return space, err
	}
	return space, b.zero(b.Life, v.LVM.Group, scratch, nil)
}

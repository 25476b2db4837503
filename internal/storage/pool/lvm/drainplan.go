package lvm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
)

// Move takes one logical volume off a disk.
type Move struct {
	Volume string
	From   model.DiskID
	To     []placement.Part
}

// drainPlanner says what a Group's drains move, and where to.
type drainPlanner struct{ Group }

func (g Group) drains() drainPlanner { return drainPlanner{g} }

// Discards returns what a drain removes from a disk instead of moving it: deleted volumes,
// and then the thin pools that hold nothing else.
func (g drainPlanner) Discards(id model.DiskID) []string {
	pendingZero := g.PendingZero()
	names, occupied := slices.Clone(pendingZero), map[string]bool{}
	for name, lv := range g.Volumes {
		occupied[lv.ThinPool] = occupied[lv.ThinPool] || !slices.Contains(pendingZero, name)
	}
	for _, pool := range g.thin().thinPools() {
		if !occupied[pool.Name] {
			names = append(names, pool.Name)
		}
	}
	return slices.DeleteFunc(names, func(name string) bool { return !slices.Contains(g.DisksOf(name), id) })
}

// planDrains plans the drains of all the disks that are leaving, or says why they cannot be done.
func (g drainPlanner) planDrains() (moves []Move, left []placement.Disk, _ error) {
	left = g.free()
	taken := map[string][]placement.Part{}
	for _, d := range g.Members {
		if !d.Member.Leaving() {
			continue
		}
		for _, lv := range g.cargo(d) {
			if pv, _ := g.Disk(d.Member.UUID); pv.Missing {
				return nil, nil, fmt.Errorf("it is %w, and holds %s: put it back, or delete the claims", model.ErrMissing, g.describe(g.On(d.ID)))
			}
			if err := g.Frozen(); err != nil {
				return nil, nil, err
			}
			to, err := g.destination(lv, lv.Extents[d.Member.UUID], g.alike(left, g.physical(string(d.ID)).SectorBytes), taken[lv.Name])
			if err != nil {
				return nil, nil, err
			}
			moves, left, taken[lv.Name] = append(moves, Move{lv.Name, d.ID, to}), placement.Take(left, to, ""), append(taken[lv.Name], to...)
			for _, spread := range g.spreads(lv) {
				left = placement.Take(left, []placement.Part{{Disk: to[0].Disk}}, spread)
			}
		}
	}
	return moves, left, nil
}

// cargo returns the logical volumes that have yet to move off a disk, the largest first.
func (g drainPlanner) cargo(d ledger.Disk) (volumes []lvm2.Volume) {
	discards := g.Discards(d.ID)
	for name, lv := range g.Volumes {
		if lv.Extents[d.Member.UUID] > 0 && !g.leaves(lv, d) && !slices.Contains(discards, name) {
			volumes = append(volumes, lv)
		}
	}
	slices.SortFunc(volumes, func(a, b lvm2.Volume) int {
		return cmp.Or(cmp.Compare(b.Extents[d.Member.UUID], a.Extents[d.Member.UUID]), cmp.Compare(a.Name, b.Name))
	})
	return volumes
}

// tenants returns the volumes that a logical volume is, or is the thin pool of.
func (g drainPlanner) tenants(lv lvm2.Volume) (volumes []ledger.Volume) {
	for name, v := range g.records() {
		if name == lv.Name || g.Volumes[name].ThinPool == lv.Name {
			volumes = append(volumes, v)
		}
	}
	return volumes
}

func (g drainPlanner) spreads(lv lvm2.Volume) (keys []string) {
	for _, v := range g.tenants(lv) {
		if v.Spread != "" {
			keys = append(keys, v.Spread)
		}
	}
	return keys
}

// destination takes the fullest disk that will do, which leaves space for the rest.
// It keeps stripes apart, and spread claims too.
func (g drainPlanner) destination(lv lvm2.Volume, bytes int64, free []placement.Disk, taken []placement.Part) ([]placement.Part, error) {
	l, own, keys := shapeOf(lv), g.DisksOf(lv.Name), g.spreads(lv)
	open := placement.Emptiest(slices.DeleteFunc(slices.Clone(free), func(d placement.Disk) bool {
		if slices.Contains(own, model.DiskID(d.ID)) || slices.ContainsFunc(taken, func(p placement.Part) bool { return p.Disk == d.ID }) {
			return l.Stripes > 0
		}
		return slices.ContainsFunc(strings.Fields(d.Spread), func(key string) bool { return slices.Contains(keys, key) })
	}))
	for i := range slices.Backward(open) {
		if parts := placement.Divide(placement.Layout{Span: l.Span}, open[i:], bytes); parts != nil {
			return parts, nil
		}
	}
	var names []string
	for _, v := range g.tenants(lv) {
		names = append(names, v.Name)
	}
	capacity := placement.Pool{Kind: placement.LVM, LVM: placement.Layout{Span: l.Span}, Disks: open}.LargestBytes()
	return nil, fmt.Errorf("there is no space for %s: that needs %s, and the disks that may take it have %s at most; add a disk to the pool, or delete claims",
		cmp.Or(g.describe(names), "logical volume "+lv.Name), units.Exact(bytes), units.Exact(capacity))
}

// describe names a few volumes by their claims.
func (g drainPlanner) describe(volumes []string) string {
	const named = 4
	var names []string
	for _, name := range slices.Sorted(slices.Values(volumes)) {
		if v := g.State.Volumes.Get(name); v.ClaimName != "" {
			name = v.ClaimNamespace + "/" + v.ClaimName
		}
		names = append(names, name)
	}
	return units.List(names, named)
}

// Load returns the bytes that a drain has yet to copy off a disk.
func (g drainPlanner) Load(d ledger.Disk) (bytes int64) {
	for _, lv := range g.cargo(d) {
		bytes += lv.Extents[d.Member.UUID]
	}
	if pv, _ := g.Disk(d.Member.UUID); pv.Path != "" && pv.Path == g.Move.From {
		bytes += g.Move.LeftBytes
	}
	return bytes
}

// Awaited says which volume is about to get extents of a disk, if any is.
func (g drainPlanner) Awaited(id model.DiskID) error {
	for _, v := range g.records() {
		busy := v.Phase == ledger.Reserved || v.GrowBytes != 0
		if busy && slices.ContainsFunc(g.seats(v), func(p placement.Part) bool { return p.Disk == string(id) || p.Disk == sharedBin }) {
			return fmt.Errorf("volume %s is being made or grown on it", v.Name)
		}
	}
	return nil
}

// Move carries out a move, or with a nil one finishes any that was interrupted.
// Other changes go on meanwhile.
func (b Client) Move(ctx context.Context, group string, move *Move) (err error) {
	g := b.Group(group)
	if move == nil {
		err = b.resumeMove(ctx, g)
	} else {
		var to []string
		for _, part := range move.To {
			to = append(to, g.physical(part.Disk).Path)
		}
		err = b.tool(g).Move(ctx, move.Volume, g.physical(string(move.From)).Path, to)
	}
	// A move that ctx has ended may have been killed with a device suspended.
	return errors.Join(err, b.Repair(context.WithoutCancel(ctx), group))
}

// resumeMove first activates what is moving: after a reboot, lvm moves nothing until then.
func (b Client) resumeMove(ctx context.Context, g Group) error {
	err := b.change(ctx, g.Name, func(s *session) (err error) {
		s.current = true
		for name, lv := range s.Volumes {
			if lv.Moving {
				err = errors.Join(err, s.activate(ctx, name))
			}
		}
		return err
	})
	if err != nil {
		return err
	}
	return b.tool(g).ResumeMove(ctx)
}

// Release takes an empty or a missing disk out of its group. The last one takes the group with it.
func (b Client) Release(ctx context.Context, d ledger.Disk) error {
	return b.change(ctx, d.Owner.Group, func(s *session) error {
		pv, member := s.Disk(d.Member.UUID)
		switch {
		case s.Err != nil:
			return s.Err
		case !member:
			return nil
		case pv.Path == "":
			return s.tool.RemoveMissing(ctx, s.Name)
		case len(s.Disks) == 1:
			return s.tool.RemoveGroup(ctx, s.Name)
		}
		return s.tool.RemoveDisk(ctx, s.Name, pv.Path)
	})
}

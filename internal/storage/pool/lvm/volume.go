package lvm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// Create implements pool.Backend. On clean extents it runs lvm once, and its
// tags are final from the start: a record that is rebuilt from them is never formatted.
func (b Backend) Create(ctx context.Context, v ledger.Volume) error {
	lv, fresh, err := b.allocate(ctx, v, false)
	if err != nil {
		return err
	}
	failpoint.CreateAllocated.Reach()
	if has(lv, pendingZeroTag) {
		if err := b.zero(b.Life, v.LVM.Group, lv.Name, nil); err != nil {
			return err
		}
		fresh = true
	}
	if v.FSType != "" && !v.Encrypted && !v.Receiving() {
		device, err := b.open(v)
		if err != nil {
			return err
		}
		defer device.Close()
		failpoint.CreateOpened.Reach()
		// An old copy of the ledger may call a volume Reserved that has been used since.
		if fresh || !filesystem.Made(v.FSType, device.Name()) {
			if err := pool.Format(context.WithoutCancel(ctx), v, device.Name()); err != nil {
				return err
			}
		}
	}
	failpoint.CreateFormatted.Reach()
	return b.finish(v, lv)
}

// allocate makes a volume's logical volume, unless it has one. That is pending zeroing
// until finish if its extents need zeroing, or if the caller has more to write.
func (b Backend) allocate(ctx context.Context, v ledger.Volume, unfinished bool) (lv lvm2.Volume, fresh bool, _ error) {
	err := b.change(ctx, v.LVM.Group, func(s *session) (err error) {
		s.current = true
		if made, exists := s.Volumes[v.LVM.Name]; exists {
			lv = made
			return nil
		}
		if err := s.Frozen(); err != nil {
			return err
		}
		lv, fresh = lvm2.Volume{Name: v.LVM.Name, SizeBytes: v.SizeBytes, Tags: volumeTags(v)}, true
		if unfinished || s.startsSoiled(v) {
			lv.Tags = append(lv.Tags, pendingZeroTag)
		}
		if v.LVM.Thin {
			return s.createThin(ctx, v, &lv)
		}
		return s.createThick(ctx, v, &lv)
	})
	return lv, fresh, err
}

func (s *session) createThick(ctx context.Context, v ledger.Volume, lv *lvm2.Volume) error {
	parts := v.LVM.Promise.Parts()
	space, err := s.space(ctx, v, false)
	if err != nil {
		return err
	}
	if err := s.tool.Create(ctx, s.Name, lv.Name, space, lv.Tags); err != nil {
		return err
	}
	lv.Extents = map[string]int64{}
	for _, part := range parts {
		lv.Extents[s.physical(part.Disk).UUID] = part.Bytes
	}
	s.note(*lv)
	return nil
}

// space returns a thick volume's Promise in lvm's terms. A volume that spans
// gets exact extents, or lvm would divide it among its disks in its own way.
func (s *session) space(ctx context.Context, v ledger.Volume, exact bool) (lvm2.Space, error) {
	parts := v.LVM.Promise.Parts()
	if exact = exact || v.LVM.Span && len(parts) > 1; exact {
		s.reload(ctx)
	}
	if err := s.Frozen(); err != nil {
		return lvm2.Space{}, err
	}
	return s.spaceOf(parts, v.LVM.Stripes, exact)
}

// note adds a new logical volume to the Report, which spares making a volume a
// second run of lvm. The disks' lists of free extents are stale afterwards.
func (s *session) note(lv lvm2.Volume) {
	s.backend.edit(s.Name, func(r *Report) {
		r.Volumes, r.Disks = maps.Clone(r.Volumes), slices.Clone(r.Disks)
		r.Volumes[lv.Name] = lv
		for i, d := range r.Disks {
			r.Disks[i].FreeBytes -= lv.Extents[d.UUID]
		}
	})
	s.Group = s.backend.Group(s.Name)
}

// finish makes a logical volume that was pending zeroing its volume's for good.
func (b Backend) finish(v ledger.Volume, lv lvm2.Volume) error {
	if !has(lv, pendingZeroTag) {
		return nil
	}
	defer failpoint.CreateLabelled.Reach()
	add, remove := []string(nil), []string{pendingZeroTag}
	// A snapshot's time is known only once it is written.
	if dated := tag("snapshot", fmt.Sprint(v.SnapshotAt)); v.SnapshotAt != 0 && !has(lv, dated) {
		add = append(add, dated)
		remove = append(remove, slices.DeleteFunc(slices.Clone(lv.Tags), func(t string) bool { return !strings.HasPrefix(t, tag("snapshot", "")) })...)
	}
	return b.change(b.Life, v.LVM.Group, func(s *session) error { return s.tool.Retag(b.Life, s.Name, lv.Name, add, remove) })
}

// finished says whether a volume's logical volume is all there.
func (b Backend) finished(v ledger.Volume) bool {
	lv, exists := b.Group(v.LVM.Group).Volumes[v.LVM.Name]
	return exists && !has(lv, pendingZeroTag)
}

// Locate implements pool.Backend. A volume that is not active has no path.
func (b Backend) Locate(v ledger.Volume) (string, error) {
	g := b.Group(v.LVM.Group)
	lv, exists := g.Volumes[v.LVM.Name]
	switch {
	case !exists && g.Err != nil:
		return "", fmt.Errorf("it is %w: %w", model.ErrMissing, g.Err)
	case !exists || has(lv, pendingZeroTag) && v.Phase == ledger.Ready:
		return "", fmt.Errorf("logical volume %s/%s is %w", g.Name, v.LVM.Name, model.ErrMissing)
	}
	tagged, _ := readTags(lv.Tags) // The tags that are readable will do.
	if err := cmp.Or(pool.CheckRole(v, roleOf(lv)), pool.CheckRollback(v, tagged.Rollback)); err != nil {
		return "", fmt.Errorf("it is %w: %w", model.ErrMissing, err)
	}
	if err := b.reachable(g, lv.Name); err != nil {
		return "", err
	}
	device, _ := b.Device(v)
	return device.Path, nil
}

// reachable says which disk a logical volume lacks, if any.
func (b Client) reachable(g Group, name string) error {
	for _, id := range g.DisksOf(name) {
		record, known := g.State.Disks[id]
		if !known || g.physical(string(id)).Missing {
			return fmt.Errorf("disk %s is %w", id, model.ErrMissing)
		}
		if _, err := b.Find(record); err != nil {
			return err
		}
	}
	return nil
}

// open activates a volume, and opens its device.
func (b Backend) open(v ledger.Volume) (*os.File, error) {
	if _, err := b.Locate(v); err != nil {
		// Its disk may have come back a moment ago.
		if err := b.Repair(b.Life, v.LVM.Group); err != nil {
			return nil, err
		}
		if _, err := b.Locate(v); err != nil {
			return nil, err
		}
	}
	device, err := b.activate(b.Life, v.LVM.Group, v.LVM.Name)
	if err != nil {
		return nil, err
	}
	return os.Open(device.Path)
}

func (b Client) activate(ctx context.Context, group, name string) (lvm2.Mapping, error) {
	device, err := b.kernel().Find(group, name)
	if !errors.Is(err, lvm2.ErrInactive) {
		return device, err
	}
	err = b.change(ctx, group, func(s *session) error {
		s.current = true
		return s.activate(ctx, name)
	})
	if err != nil {
		return device, err
	}
	return b.kernel().Find(group, name)
}

// Device implements pool.Backend.
func (b Backend) Device(v ledger.Volume) (blockdev.Node, error) {
	device, err := b.kernel().Find(v.LVM.Group, v.LVM.Name)
	if errors.Is(err, lvm2.ErrInactive) {
		err = model.ErrDetached
	}
	return device.Node, err
}

// RepairTarget implements pool.Locator.
func (b Backend) RepairTarget(v ledger.Volume) (path, prefix string) {
	device, _ := b.Device(v)
	return cmp.Or(device.Path, "/dev/"+v.LVM.Group+"/"+v.LVM.Name), ""
}

// Detach implements pool.Backend.
func (Backend) Detach(ledger.Volume) error { return nil }

// activate gives a logical volume its device, also if a reboot has interrupted its move.
func (s *session) activate(ctx context.Context, name string) error {
	thin := s.Volumes[cmp.Or(s.Volumes[name].ThinPool, name)]
	if _, inactive := s.tool.Fill(s.Name, thin.Name); thin.MetadataBytes == 0 || inactive == nil {
		return s.tool.Activate(ctx, s.Name, name)
	}
	if err := s.tool.AwaitCheck(ctx); err != nil {
		return err
	}
	// lvm 2.03.31 reads a thin pool's metadata before it has started the move's
	// device, which lies beneath that, and so fails with an I/O error.
	var unwoken error
	if thin.Moving {
		unwoken = s.tool.WakeMove(ctx, thin.Name, s.Move.From)
	}
	err := s.tool.Activate(ctx, s.Name, name)
	// A move that ends while the pool is inactive leaves its parts active, and in the way.
	if err != nil && s.tool.DeactivateParts(ctx, s.Name, thin.Name) == nil {
		err = s.tool.Activate(ctx, s.Name, name)
	}
	if err != nil {
		return errors.Join(unwoken, err)
	}
	return nil
}

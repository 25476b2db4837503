package lvm

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/storage/ledger"
)

// repair reads a group again, and puts right what a killed lvm or a disk that was
// away has left: devices that are suspended, or that map to a disk's old number.
// It also gives thin pools the extents that they lack, and starts their watch.
func (b Client) repair(ctx context.Context, group string) error {
	defer b.Measure(group)
	return b.change(ctx, group, func(s *session) error {
		s.reload(ctx)
		if s.current = true; s.Err != nil {
			return nil // The Report has it.
		}
		err := s.restoreDisks(ctx)
		if stale := s.stale(); len(stale) > 0 {
			err = errors.Join(err, s.tool.Refresh(ctx, group, stale...))
		}
		for _, thin := range s.thin().thinPools() {
			if s.thin().virtual(thin.Name) == 0 || b.reachable(s.Group, thin.Name) != nil || b.NoDriver {
				continue
			}
			if _, inactive := s.tool.Fill(group, thin.Name); inactive != nil {
				err = errors.Join(err, s.activate(ctx, thin.Name))
			}
			s.releaseMetadata(thin.Name)
			if s.Frozen() == nil && !thin.Moving {
				_, failure := s.backThin(ctx, s.thin().binOf(thin), shapeOf(thin), thin, 0)
				err = errors.Join(err, failure)
			}
		}
		return err
	})
}

func (s *session) restoreDisks(ctx context.Context) (err error) {
	for _, d := range s.Disks {
		if d.Missing && d.Path != "" {
			err = errors.Join(err, s.tool.RestoreDisk(ctx, s.Name, d.Path))
			s.reload(ctx)
		}
	}
	return err
}

// stale returns berth's active logical volumes whose devices need loading again.
func (s *session) stale() (names []string) {
	// A disk that nothing holds is beneath no device, whatever is active.
	unheld := map[string]bool{}
	for _, record := range s.Members {
		if d, err := s.backend.Find(record); err == nil {
			holders, _ := os.ReadDir(filepath.Join(s.backend.Host.Sys, "class/block", d.Name, "holders"))
			unheld[record.Member.UUID] = len(holders) == 0
		}
	}
	records := s.records()
	for _, name := range slices.Sorted(maps.Keys(s.Volumes)) {
		lv := s.Volumes[name]
		if _, recorded := records[name]; !recorded && !has(lv, pendingZeroTag) && !has(lv, thinPoolTag) {
			continue
		}
		adrift := false
		for uuid := range s.Extents(lv) {
			adrift = adrift || unheld[uuid] && !lv.Moving
		}
		if (adrift && s.active(lv) || s.tool.Suspended(s.Name, name)) && s.backend.reachable(s.Group, name) == nil {
			names = append(names, name)
		}
	}
	return names
}

func (s *session) active(lv lvm2.Volume) bool {
	_, err := s.tool.Find(s.Name, lv.Name)
	return err == nil
}

// backThin makes a thin pool, which is zero if it is yet to be made, as large as
// its volumes and that many more bytes, as far as there are extents. It returns its name.
func (s *session) backThin(ctx context.Context, bin string, l ledger.Logical, thin lvm2.Volume, more int64) (string, error) {
	_, size := s.thin().binDisks(bin, s.spare())
	for need := s.thin().virtual(thin.Name) + more; thin.SizeBytes < need; thin = s.Volumes[thin.Name] {
		plan := s.thin().back(bin, l, thin, s.spare(), max(need-thin.SizeBytes, size/growthSteps))
		if len(plan.data) == 0 {
			break
		}
		var err error
		if thin.Name != "" {
			err = s.extendThinPool(ctx, thin, l, plan)
		} else {
			thin.Name = uniqueName("thin", 4)
			err = s.createThinPool(ctx, thin.Name, l, plan, chunkBytes(bin, size))
		}
		if s.reload(context.WithoutCancel(ctx)); err != nil || s.Err != nil {
			return "", cmp.Or(err, s.Err)
		}
	}
	if thin.Name == "" {
		return "", errors.New("there is no space for a thin pool on " + bin)
	}
	return thin.Name, nil
}

func (s *session) createThinPool(ctx context.Context, name string, l ledger.Logical, plan backing, chunk int64) error {
	metadata, noMetadata := s.spaceOf(plan.metadata, 1, false)
	space, noData := s.spaceOf(plan.data[0], l.Stripes, false)
	if err := errors.Join(noMetadata, noData); err != nil {
		return err
	}
	if !slices.Contains(space.From, metadata.From[0]) {
		space.From = append(space.From, metadata.From[0])
	}
	return s.tool.CreateThinPool(ctx, s.Name, name, space, metadata.Bytes, chunk, append(volumeTags(ledger.Volume{LVM: l}), thinPoolTag))
}

// extendThinPool takes the first step of a plan.
func (s *session) extendThinPool(ctx context.Context, thin lvm2.Volume, l ledger.Logical, plan backing) error {
	parts, stripes, has, extend := plan.data[0], l.Stripes, thin.SizeBytes, s.tool.Extend
	if plan.metadata != nil {
		parts, stripes, has, extend = plan.metadata, 1, thin.MetadataBytes, s.tool.ExtendMetadata
	}
	space, err := s.spaceOf(parts, stripes, false)
	if space.Bytes += has; err != nil {
		return err
	}
	return extend(ctx, s.Name, thin.Name, space)
}

func (s *session) createThin(ctx context.Context, v ledger.Volume, lv *lvm2.Volume) (err error) {
	bin := v.LVM.Promise.Parts()[0].Disk
	if lv.ThinPool, err = s.backThin(ctx, bin, v.LVM, s.thin().poolIn(bin), v.SizeBytes); err != nil {
		return err
	}
	if err := s.tool.CreateThin(ctx, s.Name, lv.Name, lv.ThinPool, lv.SizeBytes, lv.Tags); err != nil {
		return err
	}
	s.note(*lv)
	return nil
}

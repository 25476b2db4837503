package storage

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/file"
	"berth.io/berth/internal/storage/pool/whole"
)

// errReplan means that the disks which were probed are no longer the ones to take.
var errReplan = errors.New("the space has changed")

// volumeName keeps a name fit to be a file's.
var volumeName = regexp.MustCompile(`^[a-zA-Z0-9][a-zA-Z0-9._-]{0,199}$`)

// Reserve sets space aside for all the demands or for none, durably, and returns
// their volumes in the same order. A demand whose volume exists takes no more
// space. It fails with a *placement.Misfit, ErrConflict, ErrInvalid or ErrReading, among
// other errors. Create makes a reserved volume, and Delete gives its space back.
func (c *Core) Reserve(ctx context.Context, demands []placement.Demand) ([]model.Volume, error) {
	records, err := c.reserve(ctx, demands)
	if err != nil {
		return nil, err
	}
	volumes := make([]model.Volume, len(records))
	for i, record := range records {
		volumes[i] = volumeOf(record, c.config.NodeID)
	}
	return volumes, nil
}

func (c *Core) reserve(ctx context.Context, demands []placement.Demand) (records []ledger.Volume, err error) {
	for _, d := range demands {
		if err := checkDemand(d); err != nil {
			return nil, fmt.Errorf("%w volume %q: %w", model.ErrInvalid, d.Name, err)
		}
	}
	if err := c.whenRead(ctx, func() (err error) { records, err = c.record(ctx, demands); return err }); err != nil {
		return nil, err
	}
	failpoint.CreateReserved.Reach()
	return records, nil
}

// record puts the demands' volumes in the ledger.
func (c *Core) record(ctx context.Context, demands []placement.Demand) (records []ledger.Volume, err error) {
	// The first pass holds no disk, and only learns which to probe.
	var disks []model.DiskID
	for err = errReplan; errors.Is(err, errReplan); {
		err = c.take(ctx, disks, func(view *View) (err error) {
			probed := disks
			if disks, err = view.place(demands); err != nil {
				return err
			}
			if slices.ContainsFunc(disks, func(id model.DiskID) bool { return !slices.Contains(probed, id) }) {
				return errReplan
			}
			for _, d := range demands {
				records = append(records, view.state.Volumes[d.Name])
			}
			return nil
		})
	}
	return records, err
}

func checkDemand(d placement.Demand) error {
	if !volumeName.MatchString(d.Name) {
		return errors.New("a name is at most 200 letters, digits, '.', '_' and '-', and starts with a letter or digit")
	}
	return cmp.Or(placement.CheckFilesystem(d.FSType), d.CheckSize())
}

// take locks the disks, probes those that have no record, and lets change edit
// the ledger through a View that has those verdicts.
func (c *Core) take(ctx context.Context, disks []model.DiskID, change func(*View) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	release, err := c.diskLocks.Lock(ctx, disks...)
	if err != nil {
		return err
	}
	defer release()
	for _, id := range disks {
		if d, err := c.surveyed().snapshot.Find(id); err == nil {
			c.probeLocked(ctx, d)
		}
	}
	if err := ctx.Err(); err != nil {
		return err
	}
	return c.commit(func(state ledger.State) error {
		view := c.View()
		view.state = state
		return change(view)
	})
}

// place adds the demands' volumes to v's state, and returns the disks that they take.
func (v *View) place(demands []placement.Demand) (disks []model.DiskID, err error) {
	var request placement.Request
	for _, d := range demands {
		switch record, exists := v.state.Volumes[d.Name]; {
		case !exists:
			if err := v.checkSource(d); err != nil {
				return nil, err
			}
			if d, err = v.pin(d); err != nil {
				return nil, err
			}
			request.Claims = append(request.Claims, d)
		case record.Phase == ledger.Deleting:
			return nil, fmt.Errorf("volume %q %w, and is being deleted", d.Name, model.ErrConflict)
		case record.Source != d.Source || record.Encrypted != d.Encrypted || (record.SnapshotAt != 0) != d.Snapshot:
			return nil, fmt.Errorf("volume %q %w, with another source or other encryption", d.Name, model.ErrConflict)
		case record.Pool != d.Pool || record.FSType != d.FSType || !d.Accepts(record.SizeBytes):
			return nil, fmt.Errorf("volume %q %w, with %d bytes in pool %q and the filesystem %q", d.Name, model.ErrConflict, record.SizeBytes, record.Pool, record.FSType)
		}
	}
	if len(request.Claims) == 0 {
		return nil, nil
	}
	plan, err := v.fitRead(request)
	if err != nil {
		return nil, err
	}
	for _, planned := range plan.Volumes {
		record, err := v.newVolume(planned)
		if err != nil {
			return nil, err
		}
		if v.state.Volumes[record.Name] = record; record.Kind == placement.Whole {
			disks = append(disks, record.Disk)
		}
	}
	return disks, nil
}

// newVolume returns the record of a planned volume, and in v's state gives it its whole disk.
func (v *View) newVolume(planned placement.Volume) (ledger.Volume, error) {
	record := ledger.Volume{
		Name: planned.Name, ClaimNamespace: planned.ClaimNamespace, ClaimName: planned.ClaimName, Class: planned.Class,
		Pool: planned.Pool, SizeBytes: planned.SizeBytes, FSType: planned.FSType, Phase: ledger.Reserved,
		Encrypted: planned.Encrypted, Limits: planned.Limits, Source: planned.Source, Due: ledger.Due{Format: planned.Encrypted},
	}
	if planned.Snapshot {
		record.SnapshotAt = time.Now().UnixNano()
	}
	if p := v.pool(planned.Pool); p.Spec.File != nil {
		record.Kind, record.ID, record.Directory = placement.File, rand.Text(), filepath.Clean(p.Spec.File.Directory)
		if err := file.Vacant(record); err != nil {
			return record, fmt.Errorf("volume %q %w: %w", record.Name, model.ErrConflict, err)
		}
	} else if p.Spec.LVM != nil {
		record.Spread = planned.Spread
		v.group(v.groupOf(*p)).Place(&record, *p.Spec.LVM, planned.Parts)
		if err := v.checkExtents(record); err != nil {
			return record, err
		}
	} else {
		record.Kind, record.Disk = placement.Whole, model.DiskID(planned.Disk)
		disk := v.record(record.Disk)
		disk.Owner, disk.Content = model.Owner{Door: v1alpha1.DoorCSI, Volume: record.Name}, ledger.Used
		v.state.PutDisk(disk)
	}
	return record, nil
}

// record returns a spare or recorded disk's record, which is new if it has none.
func (v *View) record(id model.DiskID) ledger.Disk {
	if record, recorded := v.state.Disks[id]; recorded {
		return record
	}
	d, _ := v.snapshot.Find(id)
	record := ledger.Disk{ID: id, SizeBytes: d.SizeBytes, Content: ledger.Blank, Attachment: whole.Attachment(d), Seen: v.config.Inventory.Glance(d)}
	if p := v.poolOf(id); p != nil {
		if record.Pool = p.Name; p.Spec.Whole != nil {
			record.AfterUse = p.Spec.Whole.AfterUse
		}
	}
	return record
}

package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// errReplan means that the disks which were probed are no longer the ones to take.
var errReplan = errors.New("the space has changed")

// Reserve sets space aside for all the demands or for none, durably, and returns
// their volumes in the same order. A demand whose volume exists takes no more
// space. It fails with a *placement.Misfit, model.ErrConflict, model.ErrInvalid or model.ErrReading, among
// other errors. Create makes a reserved volume, and Delete gives its space back.
func (m *Manager) Reserve(ctx context.Context, demands []placement.Demand) ([]model.Volume, error) {
	records, err := m.reserve(ctx, demands)
	if err != nil {
		return nil, err
	}
	volumes := make([]model.Volume, len(records))
	for i, record := range records {
		volumes[i] = record.Model(m.NodeID)
	}
	return volumes, nil
}

func (m *Manager) reserve(ctx context.Context, demands []placement.Demand) (records []ledger.Volume, err error) {
	demands = slices.Clone(demands)
	for i, d := range demands {
		if err := checkDemand(d); err != nil {
			return nil, fmt.Errorf("%w volume %q: %w", model.ErrInvalid, d.Name, err)
		}
		if _, cancelled := m.cancelled.Load(d.Name); cancelled {
			return nil, fmt.Errorf("the copy to volume %q was %w", d.Name, model.ErrCancelled)
		}
		demands[i].DataBytes = max(d.DataBytes, m.dataBytes(d))
	}
	if err := m.Disks.Reads.Await(ctx, func() (err error) { records, err = m.record(ctx, demands); return err }); err != nil {
		return nil, err
	}
	failpoint.CreateReserved.Reach()
	return records, nil
}

// dataBytes returns how much data a snapshot that has yet to be reserved would have now, or zero if only copying it tells.
func (m *Manager) dataBytes(d placement.Demand) (bytes int64) {
	volumes := m.Ledger.State().Volumes
	source := volumes.Get(d.Source)
	if measurable, ok := m.pools.Of(source).(pool.Measurable); ok && d.Snapshot && volumes.Get(d.Name).Name == "" {
		bytes, _ = measurable.DataBytes(source) // The copy reports a source that cannot be read.
	}
	return bytes
}

// record puts the demands' volumes in the ledger.
func (m *Manager) record(ctx context.Context, demands []placement.Demand) (records []ledger.Volume, err error) {
	// The first pass holds no disk, and only learns which to probe.
	var taken []model.DiskID
	for err = errReplan; errors.Is(err, errReplan); {
		err = m.Disks.Take(ctx, taken, func(view *disks.View) (err error) {
			probed := taken
			if taken, err = place(m.pools.Look(view), demands); err != nil {
				return err
			}
			if slices.ContainsFunc(taken, func(id model.DiskID) bool { return !slices.Contains(probed, id) }) {
				return errReplan
			}
			for _, d := range demands {
				records = append(records, view.State.Volumes.Get(d.Name))
			}
			return nil
		})
	}
	return records, err
}

func checkDemand(d placement.Demand) error {
	if !ledger.ValidName.MatchString(d.Name) {
		return errors.New("a name is at most 200 letters, digits, '.', '_' and '-', and starts with a letter or digit")
	}
	return cmp.Or(placement.CheckFilesystem(d.FSType), d.CheckSize())
}

// place adds the demands' volumes to v's state, and returns the disks that they take.
func place(v pool.View, demands []placement.Demand) (taken []model.DiskID, err error) {
	var request placement.Request
	for _, d := range demands {
		switch record, exists := v.State.Volumes.Lookup(d.Name); {
		case !exists:
			if d, err = fromSource(v, d); err != nil {
				return nil, err
			}
			if p := v.Pool(d.Pool); p != nil {
				if d, err = v.For(*p).Constrain(d); err != nil {
					return nil, err
				}
			}
			request.Claims = append(request.Claims, d)
		case record.Phase == ledger.Deleting:
			return nil, fmt.Errorf("volume %q %w, and is being deleted", d.Name, model.ErrConflict)
		case record.Transfer != d.Incoming.Transfer && record.Arriving(),
			record.Source != cmp.Or(d.Source, d.Incoming.CopyOf) || record.Encrypted != d.Encrypted || (record.SnapshotAt != 0) != d.Snapshot:
			return nil, fmt.Errorf("volume %q %w, with another source or other encryption", d.Name, model.ErrConflict)
		case record.Pool != d.Pool || record.FSType != d.FSType || !d.Accepts(record.SizeBytes):
			return nil, fmt.Errorf("volume %q %w, with %d bytes in pool %q and the filesystem %q", d.Name, model.ErrConflict, record.SizeBytes, record.Pool, record.FSType)
		}
	}
	if len(request.Claims) == 0 {
		return nil, nil
	}
	plan, err := fitRead(v, request)
	if err != nil {
		return nil, err
	}
	for _, planned := range plan.Volumes {
		record := newVolume(planned, pool.KindOf(*v.Pool(planned.Pool)))
		if err := checkOnlyCopy(v.State, record); err != nil {
			return nil, err
		}
		ids, err := v.Of(record).Place(&record, planned)
		if err != nil {
			return nil, err
		}
		record.Source = cmp.Or(record.Source, planned.Incoming.CopyOf)
		v.State.Volumes.Put(record)
		taken = append(taken, ids...)
	}
	return taken, nil
}

// fromSource returns a copy's demand with what its source adds to that. It refuses one that cannot be made.
func fromSource(v pool.View, d placement.Demand) (placement.Demand, error) {
	if d.Source == "" || placement.Outside(d.Source) {
		return d, nil
	}
	source := v.State.Volumes.Get(d.Source)
	if source.Phase != ledger.Ready {
		return d, fmt.Errorf("the source of %q, %q, is %w", d.Name, d.Source, model.ErrNotFound)
	}
	if source.Role != "" {
		return d, fmt.Errorf("the source of %q, %q, is %w: it is moving", d.Name, d.Source, model.ErrInUse)
	}
	if source.Rollback.To != "" {
		return d, fmt.Errorf("the source of %q, %q, is %w: it is being rolled back", d.Name, d.Source, model.ErrInUse)
	}
	d, err := d.From(source.Model("").Origin())
	if err != nil {
		return d, fmt.Errorf("%w volume %q: %w", model.ErrInvalid, d.Name, err)
	}
	if pool.CountsSectors(source) {
		d.SectorBytes = v.Of(source).SectorBytes(source)
	}
	return d, nil
}

// fitRead is placement.Fit, but fails with model.ErrReading rather than give a raw volume a disk
// that has yet to be read. If that is far off, it prefers one that has been.
func fitRead(v pool.View, request placement.Request) (placement.Plan, error) {
	capacity := v.Capacity()
	plan, err := placement.Fit(capacity, request)
	for _, planned := range plan.Volumes {
		if err == nil {
			err = v.For(*v.Pool(planned.Pool)).Proven(planned)
		}
	}
	if u, waits := errors.AsType[*disks.Unread](err); !waits || u.Short() {
		return plan, err
	}
	for i, p := range capacity.Pools {
		capacity.Pools[i].Disks = slices.DeleteFunc(p.Disks, func(d placement.Disk) bool { return v.Readers[p.Kind].Proven(placement.Volume{Disk: d.ID}) != nil })
	}
	if other, misfit := placement.Fit(capacity, request); misfit == nil {
		return other, nil
	}
	return plan, err
}

// newVolume returns the record of a planned volume, before its pool has placed it.
func newVolume(planned placement.Volume, kind placement.Kind) ledger.Volume {
	record := ledger.Volume{
		Description: ledger.Description{
			Name: planned.Name, ClaimNamespace: planned.ClaimNamespace, ClaimName: planned.ClaimName, Class: planned.Class, Pool: planned.Pool,
			SizeBytes: planned.SizeBytes, FSType: planned.FSType, Encrypted: planned.Encrypted, Limits: planned.Limits, Source: planned.Source,
		},
		Kind: kind, Phase: ledger.Reserved, Due: ledger.Due{Format: planned.Encrypted, Permit: planned.FSType != "" && planned.Source == ""},
	}
	if in := planned.Incoming; in.Transfer != "" {
		record.Role, record.Transfer, record.Of, record.Epoch, record.Due = cmp.Or(model.Role(in.Role), model.Incoming), in.Transfer, in.Of, in.Epoch, ledger.Due{}
	}
	if planned.Snapshot {
		record.SnapshotAt = time.Now().UnixNano()
	}
	return record
}

package whole

import (
	"fmt"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

type reader struct{ pool.Base }

// Look implements pool.Backend.
func (*Pool) Look(view *disks.View) pool.Reader {
	return reader{pool.Base{View: view, Locator: locator{view.Finder(), func() ledger.State { return view.State }}}}
}

func (v reader) Capacity(p v1alpha1.Pool) placement.Pool {
	capacity := placement.Pool{Name: p.Name, Kind: placement.Whole, Via: p.Spec.Whole.Via}
	for _, d := range v.Snapshot.Disks {
		record := v.State.Disks[d.ID]
		switch spare := v.Spare(p.Name, d); {
		case spare && record.Content == ledger.Wiping:
			capacity.Wiping++
		case spare:
			capacity.Disks = append(capacity.Disks, placement.Disk{ID: string(d.ID), Bytes: d.SizeBytes, Kept: record.Content == ledger.Used})
		case v.Unallocated().Spare(p.Name, d):
		case record.Pool != p.Name || record.SetAside != "" || record.Drained || record.Owner.Group != "":
			continue
		case record.Owner.UID != "" && record.ReservedAt == 0 && v.Kubelet.OwnerLeft(record), record.Tenancy.Phase == model.Ended && v.Kubelet.Strayed(record) == nil:
			capacity.Wiping++
		}
		capacity.CapacityBytes += d.SizeBytes
	}
	if capacity.CapacityBytes == 0 {
		capacity.Problem = v.WhyEmpty(p.Name)
	}
	return capacity
}

func (v reader) Proven(planned placement.Volume) error {
	if planned.FSType != "" || planned.Encrypted {
		return nil
	}
	return v.CheckZeros(model.DiskID(planned.Disk))
}

func (v reader) Place(record *ledger.Volume, planned placement.Volume) ([]model.DiskID, error) {
	record.Disk = model.DiskID(planned.Disk)
	disk := v.Record(record.Disk)
	disk.Owner, disk.Content = model.Owner{Door: v1alpha1.DoorCSI, Volume: record.Name}, ledger.Used
	v.State.PutDisk(disk)
	return []model.DiskID{record.Disk}, nil
}

func (reader) Grow(record ledger.Volume, _ placement.Demand) (ledger.Volume, error) {
	return record, fmt.Errorf("it is a whole disk of %s", units.Exact(record.SizeBytes))
}

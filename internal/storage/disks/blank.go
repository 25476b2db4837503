package disks

import (
	"errors"
	"fmt"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/poolspec"
	"berth.io/berth/internal/storage/ledger"
)

// shortRead is the most that a request waits to have read, rather than fail with model.ErrReading.
const shortRead = units.Gi

// Unread is a model.ErrReading that names its disk.
type Unread struct {
	ID                   model.DiskID
	DoneBytes, SizeBytes int64
	Obstacle             error
}

func (u *Unread) Error() string {
	if u.Obstacle != nil {
		return fmt.Sprintf("disk %s is %v; waiting: %v", u.ID, model.ErrReading, u.Obstacle)
	}
	return fmt.Sprintf("disk %s is %v (%d%%)", u.ID, model.ErrReading, percent(u.DoneBytes, u.SizeBytes))
}

func (*Unread) Unwrap() error { return model.ErrReading }

// Short says whether the read is about to end.
func (u *Unread) Short() bool { return u.SizeBytes-u.DoneBytes <= shortRead && u.Obstacle == nil }

func percent(done, size int64) int64 { return min(100, done/max(1, size/100)) }

// CheckZeros says why a pod cannot have a blank disk raw yet, if it cannot.
func (v *View) CheckZeros(id model.DiskID) error {
	d, err := v.Snapshot.Find(id)
	if err != nil {
		return fmt.Errorf("disk %s is %w", id, model.ErrMissing)
	}
	switch r := v.Inventory.Reading(d); {
	case r.Zeros(), v.waived(id):
		return nil
	case r.HasData:
		return fmt.Errorf("%s is %w: %s", d.Path, model.ErrUnavailable, v.whyNotBlank(d))
	default:
		return &Unread{id, r.ZeroBytes, r.SizeBytes, v.Obstacles[id]}
	}
}

// CheckRaw says why a new holder cannot have the disk without a filesystem, if it cannot.
func (v *View) CheckRaw(record ledger.Disk) error {
	if record.Content == ledger.Blank {
		return v.CheckZeros(record.ID)
	}
	if record.Unread {
		return fmt.Errorf("disk %s is %w as a raw device: it keeps a filesystem that was made before the disk was read in full; berth disk wipe frees it",
			record.ID, model.ErrUnavailable)
	}
	return nil
}

// whyNotBlank says what keeps a disk that probes find blank from being taken, or returns "".
func (v *View) whyNotBlank(d inventory.Disk) string {
	r := v.Inventory.LastReading(d)
	switch suspicion := v.suspicion(d, r); {
	case r.HasData && (suspicion != "" || !v.waived(d.ID)):
		return fmt.Sprintf("it holds data at byte %d, which this root has no record of; copy what you need from it, and use berth disk wipe", r.DataAt)
	case suspicion != "" && !v.Preview:
		return fmt.Sprintf("it is being read in full (%d%%), since %s", percent(r.ZeroBytes, r.SizeBytes), suspicion)
	}
	return ""
}

// suspicion says why not even a filesystem may be made on a disk before it has been read in full, or returns "".
func (v *View) suspicion(d inventory.Disk, r inventory.Reading) string {
	if _, recorded := v.State.Disks[d.ID]; recorded || r.Zeros() {
		return ""
	}
	if r.Suspect {
		return "it may have had a holder of which this root has lost the record"
	}
	for id, record := range v.State.Disks {
		if record.SizeBytes != d.SizeBytes || record.Content != ledger.Used || record.Label != "" || record.Owner.Group != "" {
			continue
		}
		if _, err := v.Snapshot.Find(id); err != nil {
			return "a raw disk of its size is away, and may have come back with a new ID"
		}
	}
	return ""
}

// whyAside is whyNotBlank for a disk that a probe has no more to say against.
func (v *View) whyAside(d inventory.Disk) string {
	if v.seemsBlank(d) || v.Verdicts[d.ID].Cause == inventory.UnrecognizedData && v.Inventory.LastReading(d).Buried() {
		return v.whyNotBlank(d)
	}
	return ""
}

// ToRead says whether the full read of a disk has yet to end.
func (v *View) ToRead(d inventory.Disk) bool {
	record, recorded := v.State.Disks[d.ID]
	p, r := v.PoolOf(d.ID), v.Inventory.LastReading(d)
	if recorded {
		if _, err := Identify(v.Snapshot, record); err != nil || d.Fault != "" {
			return false
		}
	}
	switch {
	case record.Owner.Group != "":
		return v.Groups.ToRead(v, record)
	case r.Zeros() || r.HasData:
		return false
	case recorded:
		return record.Content == ledger.Blank && record.Owner.Door != "" && !v.waived(d.ID)
	}
	return v.seemsBlank(d) && v.Cleared(d.ID) && (v.suspicion(d, r) != "" || len(poolspec.Doors(p)) > 0 && !v.waived(d.ID))
}

// CheckBlank reports the disks in which a full read has met data.
func (v *View) CheckBlank(found *model.Findings) {
	for _, d := range v.Snapshot.Disks {
		record, recorded := v.State.Disks[d.ID]
		reason := whyMemberIsAside(record)
		if (!recorded || record.Content == ledger.Blank) && v.PoolOf(d.ID) != nil && v.Inventory.LastReading(d).Buried() {
			reason = v.whyNotBlank(d)
		}
		if reason != "" {
			found.Add("disk "+string(d.ID), errors.New("it is set aside: "+reason))
		}
	}
}

// whyMemberIsAside explains a disk whose free extents hold data, or returns "".
func whyMemberIsAside(record ledger.Disk) string {
	if record.Member.DataAt == 0 {
		return ""
	}
	return fmt.Sprintf("it holds data at byte %d, which berth did not write, so it takes no new volume; "+
		"copy what you need from it, and berth disk confirm lets berth zero it", record.Member.DataAt)
}

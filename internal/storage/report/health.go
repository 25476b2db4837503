package report

import (
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/fsck"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// Watched returns the attached disks whose health matters: those that a Pool
// selects, the ledger records or a pool lies on, and all beneath them.
func Watched(v pool.View) []inventory.Disk {
	matters := sets.New[model.DiskID]()
	for _, reader := range v.Readers {
		matters.Insert(reader.Watched()...)
	}
	for _, d := range v.Snapshot.Disks {
		if _, recorded := v.State.Disks[d.ID]; recorded || v.PoolOf(d.ID) != nil {
			matters.Insert(d.ID).Insert(d.Beneath...)
		}
	}
	return slices.DeleteFunc(slices.Clone(v.Snapshot.Disks), func(d inventory.Disk) bool { return !matters.Has(d.ID) })
}

// Watched describes the disks whose health berth watches. It opens no device.
func (v *View) Watched() []model.Disk { return v.DescribeAll(Watched(v.View), nil) }

// Risks lists what threatens the node's data. It opens no device and starts no process.
func (v *View) Risks() (risks []model.Risk) {
	for _, d := range Watched(v.View) {
		// A disk that is failing only because another beneath it is has the holder, so it is listed too.
		if d.Failing != "" {
			risks = append(risks, model.Risk{
				Cause: model.CauseDiskFailing, Disk: d.ID, Path: d.Path, Pool: v.Describe(d).Pool, Volumes: volumesOn(v, d.ID),
				Message: fmt.Sprintf("disk %s (%s) is failing: %s", d.Path, d.ID, d.Failing),
			})
		}
	}
	_, away, _ := v.LookUp(nil) // Only a name can be unknown.
	for _, d := range away {
		if d.Owner.Named() {
			risks = append(risks, model.Risk{
				Cause: model.CauseDiskMissing, Disk: d.ID, Pool: d.Pool, Volumes: volumesOn(v, d.ID), Message: fmt.Sprintf("disk %s is not attached", d.ID),
			})
		}
	}
	for _, reader := range v.All() {
		risks = append(risks, reader.Risks()...)
	}
	byPool := map[string][]string{}
	for record := range v.State.Volumes.All() {
		if record.Kept != "" {
			byPool[record.Pool] = append(byPool[record.Pool], kept(record))
		}
	}
	for name, messages := range byPool {
		slices.Sort(messages)
		risks = append(risks, model.Risk{Cause: model.CauseMoveMismatch, Pool: name, Message: strings.Join(messages, "; ")})
	}
	return risks
}

// kept explains a move's old copy that is not erased.
func kept(record ledger.Volume) string {
	return fmt.Sprintf("volume %s of %s/%s has moved, and its old copy is kept, because %s: check the data, and then run berth volume discard %s on this node",
		record.Of, record.ClaimNamespace, record.ClaimName, record.Kept, record.Name)
}

func volumesOn(v *View, id model.DiskID) []string {
	return v.State.ReadyVolumes(func(record ledger.Volume) bool { return slices.Contains(disksUnder(v, record), id) })
}

func disksUnder(v *View, record ledger.Volume) []model.DiskID {
	return append(v.Of(record).Disks(record), v.Of(record).Beneath(record)...)
}

// Health returns what is wrong with a volume, or model.ErrNotFound. It waits for no change that is under way.
func (v *View) Health(name string) (ailments []model.Ailment, _ error) {
	record := v.State.Volumes.Get(name)
	if record.Phase != ledger.Ready {
		return nil, fmt.Errorf("volume %q: %w", name, model.ErrNotFound)
	}
	if _, err := v.Of(record).Locate(record); err != nil {
		return []model.Ailment{{Reason: "Missing", Message: err.Error(), Inaccessible: true}}, nil
	}
	if message := v.FailingAmong(disksUnder(v, record)); message != "" {
		ailments = append(ailments, model.Ailment{Reason: string(model.CauseDiskFailing), Message: message})
	}
	if risk := v.Of(record).Risk(record); risk != nil {
		ailments = append(ailments, model.Ailment{Reason: string(model.CauseThinPoolFilling), Message: risk.Error()})
	}
	if err := fsck.VolumeErrors(v.Of(record), record); err != nil {
		ailments = append(ailments, model.Ailment{Reason: "FilesystemErrors", Message: err.Error(), Inaccessible: record.Due.Repair})
	}
	device, err := pool.DeviceOf(v.Of(record), record)
	if err != nil {
		return ailments, nil
	}
	if err := pool.CheckLimits(record, device); err != nil {
		ailments = append(ailments, model.Ailment{Reason: "LimitsNotEnforced", Message: err.Error()})
	}
	if record.FSType != "" && record.Due.Fill && !record.Rebuilt && pool.InUse(device) {
		ailments = append(ailments, model.Ailment{Reason: "FilesystemNotGrown", Message: "its filesystem grows to " + units.Bytes(record.SizeBytes) + " when it is next mounted"})
	}
	return ailments, nil
}

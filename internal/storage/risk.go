package storage

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/file"
)

// filling is the Fill at which a file pool's volumes are at risk.
const filling = 0.9

// Risks lists what threatens the node's data. It opens no device and starts no process.
func (v *View) Risks() (risks []model.Risk) {
	for _, d := range v.watched() {
		// A disk that is failing only because another beneath it is has the holder, so it is listed too.
		if d.Failing != "" {
			risks = append(risks, model.Risk{
				Cause: model.CauseDiskFailing, Disk: d.ID, Path: d.Path, Pool: v.describe(d).Pool, Volumes: v.volumesOn(d.ID),
				Message: fmt.Sprintf("disk %s (%s) is failing: %s", d.Path, d.ID, d.Failing),
			})
		}
	}
	_, away, _ := v.lookUp(nil) // Only a name can be unknown.
	for _, d := range away {
		if d.Owner.Named() {
			risks = append(risks, model.Risk{
				Cause: model.CauseDiskMissing, Disk: d.ID, Pool: d.Pool, Volumes: v.volumesOn(d.ID), Message: fmt.Sprintf("disk %s is not attached", d.ID),
			})
		}
	}
	for _, p := range v.pools {
		if p.Spec.File == nil || v.config.checkDirectory(filepath.Clean(p.Spec.File.Directory), v.state.Volumes) != nil {
			continue
		}
		capacity := file.Capacity(p, v.state.Volumes, noReserve)
		if fill, measured := v.Fill(capacity); measured && fill >= filling {
			risks = append(risks, model.Risk{
				Cause: model.CauseFilesystemFilling, Pool: capacity.Name, Volumes: v.volumesWhere(func(record ledger.Volume) bool { return record.Pool == capacity.Name }),
				Message: fmt.Sprintf("the filesystem under pool %q is %.0f%% full, with %s to spare", capacity.Name, 100*fill, units.Bytes(capacity.FilesystemBytes)),
			})
		}
	}
	return append(risks, v.thinRisks()...)
}

// thinRisks has one Risk for each Pool, however many of its thin pools are filling.
func (v *View) thinRisks() (risks []model.Risk) {
	for _, record := range v.state.SortedVolumes() {
		err := v.risk(record)
		if err == nil {
			continue
		}
		i := slices.IndexFunc(risks, func(r model.Risk) bool { return r.Pool == record.Pool })
		if i < 0 {
			i, risks = len(risks), append(risks, model.Risk{Cause: model.CauseThinPoolFilling, Pool: record.Pool, Message: fmt.Sprintf("in pool %q", record.Pool)})
		}
		if record.SnapshotAt == 0 {
			risks[i].Volumes = append(risks[i].Volumes, record.Name)
		}
		if !strings.Contains(risks[i].Message, err.Error()) {
			risks[i].Message += ", " + err.Error()
		}
	}
	return risks
}

// Fill returns the part of the filesystem under a file pool that is used or promised, from 0 to 1.
func (v *View) Fill(capacity placement.Pool) (fill float64, measured bool) {
	p := v.pool(capacity.Name)
	if p == nil || p.Spec.File == nil || capacity.Filesystem == "" {
		return 0, false
	}
	bytes, _, err := filesystem.Usage(p.Spec.File.Directory)
	if err != nil || bytes.Total <= 0 {
		return 0, false
	}
	return 1 - float64(file.Capacity(*p, v.state.Volumes, noReserve).FilesystemBytes)/float64(bytes.Total), true
}

func (v *View) volumesWhere(matches func(ledger.Volume) bool) (names []string) {
	for _, record := range v.state.SortedVolumes() {
		if record.Phase == ledger.Ready && record.SnapshotAt == 0 && matches(record) {
			names = append(names, record.Name)
		}
	}
	return names
}

func (v *View) volumesOn(id model.DiskID) []string {
	on := map[string]bool{}
	for directory := range v.directories() {
		on[directory] = slices.Contains(v.config.Inventory.Under(v.snapshot, directory), id)
	}
	return v.volumesWhere(func(record ledger.Volume) bool { return on[record.Directory] || slices.Contains(v.disksOf(record), id) })
}

// disksOf returns the recorded disks that a volume lies on.
func (v *View) disksOf(record ledger.Volume) []model.DiskID {
	if record.Kind == placement.LVM {
		if ids := v.group(record.LVM.Group).Beneath(record.LVM.Name); len(ids) > 0 {
			return ids
		}
	}
	if record.Disk == "" {
		return nil
	}
	return []model.DiskID{record.Disk}
}

// directories returns those of file pools and file volumes, each with its pool.
func (v *View) directories() map[string]string { return directoriesOf(v.pools, v.state) }

// failingAmong describes the first of these disks that is failing, if any is.
func (v *View) failingAmong(ids []model.DiskID) string {
	for _, id := range ids {
		if reason := v.failing(id); reason != "" {
			return fmt.Sprintf("its disk %s is failing: %s", id, reason)
		}
	}
	return ""
}

// diskAilments says whether a volume lies on a failing disk.
func (v *View) diskAilments(record ledger.Volume) []model.Ailment {
	ids := v.disksOf(record)
	if record.Kind == placement.File {
		ids = v.config.Inventory.Under(v.snapshot, record.Directory)
	}
	if message := v.failingAmong(ids); message != "" {
		return []model.Ailment{{Reason: string(model.CauseDiskFailing), Message: message}}
	}
	return nil
}

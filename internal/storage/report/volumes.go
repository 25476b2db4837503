package report

import (
	"os"

	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/fsck"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// Records lists the volumes by name, as the ledger has them. It touches no disk.
func (v *View) Records() (volumes []model.Volume) {
	for _, record := range v.State.SortedVolumes() {
		volumes = append(volumes, record.Model(v.NodeID))
	}
	return volumes
}

// Volumes lists the volumes by name, with their use.
func (v *View) Volumes() ([]model.Volume, error) {
	mounts, err := filesystem.ReadTable()
	if err != nil {
		return nil, err
	}
	volumes := []model.Volume{}
	for _, record := range v.State.SortedVolumes() {
		volume := record.Model(v.NodeID)
		if record.Phase == ledger.Ready {
			measure(v, &volume, record, mounts)
		}
		volumes = append(volumes, volume)
	}
	return volumes, nil
}

func measure(v *View, volume *model.Volume, record ledger.Volume, mounts filesystem.Table) {
	reader := v.Of(record)
	path, err := reader.Locate(record)
	if err != nil {
		volume.State, volume.Reason = model.VolumeMissing, err.Error()
		return
	}
	if record.Receiving() {
		return
	}
	if record.Rollback.To != "" {
		volume.State = model.VolumeRollingBack
		return
	}
	if risk := reader.Risk(record); risk != nil {
		volume.Reason = risk.Error()
	}
	if record.Due.Repair && record.FSType != "" {
		volume.Reason = fsck.VolumeErrors(reader, record).Error()
	}
	if device, err := pool.DeviceOf(reader, record); err == nil {
		if err := pool.CheckLimits(record, device); err != nil {
			volume.Reason = err.Error()
		}
		if len(mounts.Of(device)) > 0 {
			volume.State = model.VolumeInUse
		}
		for _, mount := range mounts.Reachable(device) {
			if info, err := os.Stat(mount); err == nil && info.IsDir() {
				bytes, _, _ := filesystem.Usage(mount)
				volume.UsedBytes = bytes.Used
				return
			}
		}
	}
	if record.FSType != "" && !record.Encrypted {
		used, _ := filesystem.UsedAtRest(record.FSType, path) // Check reports a failure.
		volume.UsedBytes = min(max(0, used), record.SizeBytes)
	}
}

// VolumeNames returns the names of the volumes that Capacity allows for.
func (v *View) VolumeNames() []string { return v.State.Volumes.Names() }

// DisksOf returns, sorted, the disks that a volume has a part on. There are none
// for a file volume, nor for one on several disks whose group cannot be read.
func (v *View) DisksOf(volume string) (ids []string) {
	if record, exists := v.State.Volumes.Lookup(volume); exists {
		for _, id := range v.Of(record).Disks(record) {
			ids = append(ids, string(id))
		}
	}
	return ids
}

// LabelBinding returns whom a volume's own label names, if it has one that can be read.
func (v *View) LabelBinding(name string) (model.Binding, bool) {
	if record, exists := v.State.Volumes.Lookup(name); exists {
		return v.Of(record).Binding(record)
	}
	return model.Binding{}, false
}

// Unerasable says what would become of a volume's data if it were deleted now,
// where that is not erasure. Otherwise it returns "".
func (v *View) Unerasable(name string) string {
	if record, exists := v.State.Volumes.Lookup(name); exists {
		return v.Of(record).Unerasable(record)
	}
	return ""
}

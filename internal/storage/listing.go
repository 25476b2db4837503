package storage

import (
	"fmt"
	"os"
	"time"

	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

func volumeOf(v ledger.Volume, node string) model.Volume {
	volume := model.Volume{
		Name: v.Name, ClaimNamespace: v.ClaimNamespace, ClaimName: v.ClaimName, Class: v.Class, Pool: v.Pool, Node: node,
		SizeBytes: v.SizeBytes, FSType: v.FSType, State: model.VolumeState(v.Phase), Disk: string(v.Disk), Rebuilt: v.Rebuilt,
		Encrypted: v.Encrypted, Limits: v.Limits, CopyOf: v.Source, UnitBytes: v.LVM.UnitBytes, FillDue: v.Due.Fill && v.SnapshotAt == 0, Rebinding: v.Rebinding,
	}
	if v.SnapshotAt != 0 {
		volume.SnapshotTime = time.Unix(0, v.SnapshotAt).UTC()
	}
	return volume
}

// Volume returns one volume as the ledger has it, or ErrNotFound.
func (c *Core) Volume(name string) (model.Volume, error) {
	v, exists := c.ledger.State().Volumes[name]
	if !exists {
		return model.Volume{}, fmt.Errorf("volume %q: %w", name, model.ErrNotFound)
	}
	return volumeOf(v, c.config.NodeID), nil
}

// Records lists the volumes by name, as the ledger has them. It touches no disk.
func (v *View) Records() (volumes []model.Volume) {
	for _, record := range v.state.SortedVolumes() {
		volumes = append(volumes, volumeOf(record, v.config.NodeID))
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
	for _, record := range v.state.SortedVolumes() {
		volume := volumeOf(record, v.config.NodeID)
		if record.Phase == ledger.Ready {
			v.measure(&volume, record, mounts)
		}
		volumes = append(volumes, volume)
	}
	return volumes, nil
}

func (v *View) measure(volume *model.Volume, record ledger.Volume, mounts filesystem.Table) {
	pool := v.backend(record)
	path, err := pool.Locate(record)
	if err != nil {
		volume.State, volume.Reason = model.VolumeMissing, err.Error()
		return
	}
	if risk := v.risk(record); risk != nil {
		volume.Reason = risk.Error()
	}
	if record.Due.Repair && record.FSType != "" {
		volume.Reason = v.filesystemErrors(record).Error()
	}
	if device, err := deviceOf(pool, record); err == nil {
		if err := checkLimits(record, device); err != nil {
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

package storage

import (
	"fmt"
	"os"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/filesystem"
	"berth.io/berth/internal/ledger"
	"berth.io/berth/internal/placement"
)

// VolumeState is what can be done with a volume.
type VolumeState string

// The states of a volume.
const (
	VolumeReserved = VolumeState(ledger.Reserved)
	VolumeReady    = VolumeState(ledger.Ready)
	VolumeDeleting = VolumeState(ledger.Deleting)
	// VolumeInUse is ready, and mounted. Only a listing says so.
	VolumeInUse VolumeState = "InUse"
	// VolumeMissing is ready, but its file or disk is away. Only a listing says so.
	VolumeMissing VolumeState = "Missing"
)

// Volume is one volume, as people and doors see it.
type Volume struct {
	// Name is the PersistentVolume's, and the CSI handle.
	Name           string `json:"name"`
	ClaimNamespace string `json:"claimNamespace,omitempty"`
	ClaimName      string `json:"claimName,omitempty"`
	Class          string `json:"class,omitempty"`
	Pool           string `json:"pool"`
	Node           string `json:"node,omitempty"`
	SizeBytes      int64  `json:"sizeBytes"`
	// UsedBytes is set only in a listing, and is zero for a raw block volume.
	UsedBytes int64 `json:"usedBytes"`
	// FSType is empty for a raw block volume.
	FSType string      `json:"fsType,omitempty"`
	State  VolumeState `json:"state"`
	// Reason says why a volume is Missing, or what is wrong with one that is InUse.
	Reason string `json:"reason,omitempty"`
	// Disk is the identity of its disk, if it lies on just one.
	Disk string `json:"disk,omitempty"`
	// Rebuilt says that the volume was found again after the ledger was lost.
	// A PersistentVolume that is made for it must be Retain.
	Rebuilt bool `json:"rebuilt,omitempty"`

	// UnitBytes is what an lvm pool rounded its size up to a multiple of.
	UnitBytes int64 `json:"-"`
	// Rebinding says that its label, tags or mirror may still name its last claim.
	Rebinding bool `json:"-"`
	// FillDue says that its filesystem may be smaller than it is, until it is next staged.
	FillDue bool `json:"-"`

	Encrypted bool               `json:"encrypted,omitempty"`
	Limits    placement.IOLimits `json:"limits,omitzero"`
	// CopyOf is the volume or snapshot that it began as a copy of.
	CopyOf string `json:"copyOf,omitempty"`
	// SnapshotTime is set only in a snapshot, whose ClaimName is its VolumeSnapshot's.
	SnapshotTime time.Time `json:"snapshotTime,omitzero"`
}

func volumeOf(v ledger.Volume, node string) Volume {
	volume := Volume{
		Name: v.Name, ClaimNamespace: v.ClaimNamespace, ClaimName: v.ClaimName, Class: v.Class, Pool: v.Pool, Node: node,
		SizeBytes: v.SizeBytes, FSType: v.FSType, State: VolumeState(v.Phase), Disk: string(v.Disk), Rebuilt: v.Rebuilt,
		Encrypted: v.Encrypted, Limits: v.Limits, CopyOf: v.Source, UnitBytes: v.LVM.UnitBytes, FillDue: v.Due.Fill && v.SnapshotAt == 0, Rebinding: v.Rebinding,
	}
	if v.SnapshotAt != 0 {
		volume.SnapshotTime = time.Unix(0, v.SnapshotAt).UTC()
	}
	return volume
}

// IsSnapshot says whether it is only kept to restore from.
func (v Volume) IsSnapshot() bool { return !v.SnapshotTime.IsZero() }

// Origin returns what placing a copy of it takes.
func (v Volume) Origin() placement.Origin {
	return placement.Origin{Name: v.Name, Node: v.Node, Pool: v.Pool, SizeBytes: v.SizeBytes, FSType: v.FSType, Encrypted: v.Encrypted, UnitBytes: v.UnitBytes}
}

// Source returns what a PersistentVolume needs in order to refer to the volume.
func (v Volume) Source() corev1.PersistentVolumeSource {
	return corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{
		Driver:           v1alpha1.CSIDriverName,
		VolumeHandle:     v.Name,
		FSType:           v.FSType,
		VolumeAttributes: map[string]string{v1alpha1.PoolParameter: v.Pool},
	}}
}

// KeySecret returns the Secret that a class names for the volume, or nil.
func (v Volume) KeySecret(class *storagev1.StorageClass) *corev1.SecretReference {
	name, namespace := class.Parameters[placement.SecretNameParameter], class.Parameters[placement.SecretNamespaceParameter]
	if name == "" {
		return nil
	}
	fill := strings.NewReplacer("${pvc.name}", v.ClaimName, "${pvc.namespace}", v.ClaimNamespace, "${pv.name}", v.Name).Replace
	return &corev1.SecretReference{Name: fill(name), Namespace: fill(namespace)}
}

// Volume returns one volume as the ledger has it, or ErrNotFound.
func (c *Core) Volume(name string) (Volume, error) {
	v, exists := c.ledger.State().Volumes[name]
	if !exists {
		return Volume{}, fmt.Errorf("volume %q: %w", name, ErrNotFound)
	}
	return volumeOf(v, c.config.NodeID), nil
}

// Records lists the volumes by name, as the ledger has them. It touches no disk.
func (v *View) Records() (volumes []Volume) {
	for _, record := range v.state.SortedVolumes() {
		volumes = append(volumes, volumeOf(record, v.config.NodeID))
	}
	return volumes
}

// Volumes lists the volumes by name, with their use.
func (v *View) Volumes() ([]Volume, error) {
	mounts, err := filesystem.ReadTable()
	if err != nil {
		return nil, err
	}
	volumes := []Volume{}
	for _, record := range v.state.SortedVolumes() {
		volume := volumeOf(record, v.config.NodeID)
		if record.Phase == ledger.Ready {
			v.measure(&volume, record, mounts)
		}
		volumes = append(volumes, volume)
	}
	return volumes, nil
}

func (v *View) measure(volume *Volume, record ledger.Volume, mounts filesystem.Table) {
	pool := v.backend(record)
	path, err := pool.Locate(record)
	if err != nil {
		volume.State, volume.Reason = VolumeMissing, err.Error()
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
			volume.State = VolumeInUse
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

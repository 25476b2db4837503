// Package model has the plain types and errors in which every layer speaks of a node's
// storage. The packages below it decide things. None of them does I/O.
package model

import (
	"cmp"
	"time"

	"berth.io/berth/internal/model/placement"
)

// VolumeState is what can be done with a volume.
type VolumeState string

// The states of a volume.
const (
	VolumeReserved VolumeState = "Reserved"
	VolumeReady    VolumeState = "Ready"
	VolumeDeleting VolumeState = "Deleting"
	// VolumeIncoming is a copy that is not the volume yet, and VolumeRetired one that no longer is.
	VolumeIncoming VolumeState = "Incoming"
	VolumeRetired  VolumeState = "Retired"
	// VolumeStandby is a copy of another node's volume, or that copy's journal.
	VolumeStandby VolumeState = "Standby"
	// VolumeInUse is ready, and mounted. Only a listing says so.
	VolumeInUse VolumeState = "InUse"
	// VolumeRollingBack is ready, but is being overwritten with a snapshot. Only a listing says so.
	VolumeRollingBack VolumeState = "RollingBack"
	// VolumeMissing is ready, but its file or disk is away. Only a listing says so.
	VolumeMissing VolumeState = "Missing"
)

// Role says why a copy of a volume cannot be staged. The one that can has none.
type Role string

// The roles. A move's new copy is Incoming and then Received, and its old one Sealed and then Retired.
const (
	// Incoming is being written, and Received has all that its source had.
	Incoming Role = "Incoming"
	Received Role = "Received"
	// Sealed is the volume still, and no longer changes.
	Sealed Role = "Sealed"
	// Retired has been replaced.
	Retired Role = "Retired"
	// Standby is a copy of another node's volume, and Journal has the changes of its next refresh.
	Standby Role = "Standby"
	Journal Role = "Journal"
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

	// Epoch counts the times that it has moved.
	Epoch int64 `json:"epoch,omitempty"`
	// Role is set while a move or another node's copy has it, and Transfer then names that. It cannot be staged.
	Role     Role   `json:"role,omitempty"`
	Transfer string `json:"transfer,omitempty"`
	// Of is the volume that it is to become or once was, if it does not have that one's name.
	Of string `json:"of,omitempty"`
	// LastBackup is the moment that its newest backup shows. Only a listing has it.
	LastBackup time.Time `json:"lastBackup,omitzero"`
	// Standby is set only in a cluster's listing.
	Standby StandbyState `json:"standby,omitzero"`

	// RollingBackTo is the snapshot that it is being overwritten with. RollbackID names that rollback, or else the last.
	RollingBackTo string `json:"rollingBackTo,omitempty"`
	RollbackID    string `json:"-"`
	// UnitBytes is what an lvm pool rounded its size up to a multiple of.
	UnitBytes int64 `json:"-"`
	// HeldBytes is what a snapshot takes of a file pool, or zero if that is its size.
	HeldBytes int64 `json:"-"`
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

// IsSnapshot says whether it is only kept to restore from.
func (v Volume) IsSnapshot() bool { return !v.SnapshotTime.IsZero() }

// temporaryClass marks a temporary snapshot in its record and its label. No StorageClass can have that name.
const temporaryClass = "berth.io/temporary"

// Temporary says whether it is a snapshot that only the running agent needs, such as to read a backup from.
func (v Volume) Temporary() bool { return v.IsSnapshot() && v.Class == temporaryClass }

// Origin returns what placing a copy of it takes.
func (v Volume) Origin() placement.Origin {
	return placement.Origin{Name: v.Name, Node: v.Node, Pool: v.Pool, SizeBytes: v.SizeBytes, FSType: v.FSType, Encrypted: v.Encrypted, UnitBytes: v.UnitBytes}
}

// Binding says whom a volume is for: a claim, or for a snapshot a VolumeSnapshot.
type Binding struct {
	Namespace, Name, Class string
}

func (b Binding) String() string { return b.Namespace + "/" + b.Name }

// Binding returns whom the volume's record names.
func (v Volume) Binding() Binding { return Binding{v.ClaimNamespace, v.ClaimName, v.Class} }

// SnapshotRequest asks for a snapshot.
type SnapshotRequest struct {
	// Name is the CSI handle, and Source the volume's.
	Name, Source string
	// Pool is where it is kept. The default is its source's.
	Pool string
	// ObjectNamespace and ObjectName are the VolumeSnapshot's.
	ObjectNamespace, ObjectName string
	// Temporary says that no object is to have it, and that the next start erases it.
	Temporary bool
}

// Demand returns what the snapshot needs, if its source is origin.
func (r SnapshotRequest) Demand(origin placement.Origin) placement.Demand {
	d := placement.SnapshotOf(origin, r.Name, r.Pool)
	if d.ClaimNamespace, d.ClaimName = r.ObjectNamespace, r.ObjectName; r.Temporary {
		d.Class = temporaryClass
	}
	return d
}

// Eviction says what a kubelet keeps free by evicting pods: the lesser of Bytes
// and Percent, of those that are set.
type Eviction struct {
	// Paths lie on the filesystems that it watches.
	Paths   []string `json:"paths,omitempty"`
	Bytes   int64    `json:"bytes,omitempty"`
	Percent float64  `json:"percent,omitempty"`
}

// Destination returns the demand for the copy that a transfer makes of the volume in a pool.
func (v Volume) Destination(transfer, pool string) placement.Demand {
	return placement.Demand{
		Name: IncomingName(transfer), ClaimNamespace: v.ClaimNamespace, ClaimName: v.ClaimName, Class: v.Class, Pool: pool, Bytes: v.SizeBytes,
		FSType: v.FSType, Encrypted: v.Encrypted, Limits: v.Limits, Snapshot: v.IsSnapshot(), DataBytes: cmp.Or(v.HeldBytes, v.SizeBytes),
		Incoming: placement.Incoming{Transfer: transfer, Of: v.Name, Epoch: v.Epoch + 1, CopyOf: v.CopyOf},
	}
}

// IncomingName is what a node calls a move's new copy until the move is committed.
func IncomingName(transfer string) string { return "incoming-" + transfer }

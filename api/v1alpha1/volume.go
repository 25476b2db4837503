package v1alpha1

import (
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// VolumeNodeField is the selectable field that holds a Volume's node ID.
const VolumeNodeField = "spec.node"

// Volume is one volume or snapshot on one node, named by its CSI handle. The
// controller writes the spec, and the node's agent the status. Deleting the
// object erases nothing.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster,categories=berth,shortName=bvol
// +kubebuilder:metadata:annotations={"helm.sh/resource-policy=keep","argocd.argoproj.io/sync-options=Prune=false,Delete=false"}
// +kubebuilder:subresource:status
// +kubebuilder:selectablefield:JSONPath=`.spec.node`
// +kubebuilder:selectablefield:JSONPath=`.spec.pool`
// +kubebuilder:printcolumn:name=Node,type=string,JSONPath=`.spec.node`
// +kubebuilder:printcolumn:name=Pool,type=string,JSONPath=`.spec.pool`
// +kubebuilder:printcolumn:name=Size,type=string,JSONPath=`.status.size`
// +kubebuilder:printcolumn:name=Phase,type=string,JSONPath=`.status.phase`
// +kubebuilder:printcolumn:name=Namespace,type=string,JSONPath=`.spec.claimNamespace`
// +kubebuilder:printcolumn:name=Claim,type=string,JSONPath=`.spec.claimName`
// +kubebuilder:printcolumn:name=Disk,type=string,JSONPath=`.status.disk`,priority=1
// +kubebuilder:printcolumn:name=Message,type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].message`,priority=1
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=`.metadata.creationTimestamp`
type Volume struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   VolumeSpec   `json:"spec"`
	Status VolumeStatus `json:"status,omitzero,omitempty"`
}

// VolumeSpec is what was asked for.
//
// +kubebuilder:validation:XValidation:rule=`has(self.fsType) == has(oldSelf.fsType) && (!has(self.fsType) || self.fsType == oldSelf.fsType)`,message="fsType cannot change"
// +kubebuilder:validation:XValidation:rule=`has(self.source) == has(oldSelf.source) && (!has(self.source) || self.source == oldSelf.source) && has(self.snapshot) == has(oldSelf.snapshot)`,message="a volume cannot change its source, or whether it is a snapshot"
// +kubebuilder:validation:XValidation:rule=`self.?encrypted == oldSelf.?encrypted`,message="encrypted cannot change"
// +kubebuilder:validation:XValidation:rule=`self.?published.orValue(false) || !oldSelf.?published.orValue(false)`,message="a published volume stays published"
// +kubebuilder:validation:XValidation:rule=`self.?erase.orValue(false) || !oldSelf.?erase.orValue(false)`,message="erase cannot be withdrawn"
// +kubebuilder:validation:XValidation:rule=`self.node == oldSelf.node || self.?epoch != oldSelf.?epoch`,message="a volume cannot change node, but by a VolumeMove"
// +kubebuilder:validation:XValidation:rule=`self.pool == oldSelf.pool || self.?epoch != oldSelf.?epoch`,message="a volume cannot change pool, but by a VolumeMove"
// +kubebuilder:validation:XValidation:rule=`self.?epoch == oldSelf.?epoch || has(oldSelf.move) && self.?epoch.orValue(0) == oldSelf.?epoch.orValue(0) + 1`,message="only a VolumeMove changes the epoch"
type VolumeSpec struct {
	// Node is the ID of the node that holds the volume.
	//
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=253
	Node string `json:"node"`
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=63
	Pool string `json:"pool"`
	// Bytes is the least size that it is made with, before rounding.
	//
	// +kubebuilder:validation:Minimum=0
	// +kubebuilder:validation:XValidation:rule=`self == oldSelf`,message="a volume cannot change size"
	Bytes int64 `json:"bytes"`
	// LimitBytes is the greatest size, if there is one.
	//
	// +kubebuilder:validation:Minimum=0
	LimitBytes int64 `json:"limitBytes,omitempty"`
	// FSType is unset for a raw block volume.
	//
	// +kubebuilder:validation:Enum=ext4;xfs;btrfs
	FSType string `json:"fsType,omitempty"`
	// Encrypted puts LUKS beneath the filesystem or raw device.
	Encrypted bool     `json:"encrypted,omitempty"`
	Limits    IOLimits `json:"limits,omitzero,omitempty"`
	// SectorBytes is the sector size that the content of a raw or encrypted backup counts in.
	SectorBytes int32 `json:"sectorBytes,omitempty"`
	// Source is the Volume that it starts as a copy of, or backup:POLICY:ID:CLAIM. SourceNode is set if that was on another node.
	Source     string `json:"source,omitempty"`
	SourceNode string `json:"sourceNode,omitempty"`
	// Epoch counts the times that it has moved. A node's copy with an earlier one is not the volume.
	Epoch int64 `json:"epoch,omitempty"`
	// Move is the UID of the VolumeMove that has it. It is not erased or grown meanwhile.
	Move types.UID `json:"move,omitempty"`
	// Standby is set if its claim or class asks for a copy on another node.
	Standby *VolumeStandby `json:"standby,omitempty"`
	// Rollback takes it back to one of its snapshots, once.
	Rollback *VolumeRollback `json:"rollback,omitempty"`
	// Snapshot is set if it is only kept to restore from.
	Snapshot *SnapshotObject `json:"snapshot,omitempty"`
	// GrowBytes asks the agent for at least that size. It is unset again once
	// the status has the answer.
	//
	// +kubebuilder:validation:Minimum=0
	GrowBytes int64 `json:"growBytes,omitempty"`

	ClaimNamespace string `json:"claimNamespace,omitempty"`
	ClaimName      string `json:"claimName,omitempty"`
	Class          string `json:"class,omitempty"`
	// BoundBy is set once the claim, or the VolumeSnapshot, has been brought up to
	// date with another object. Only then does the node's record follow it.
	BoundBy *BoundBy `json:"boundBy,omitempty"`
	// Spread is equal in the Volumes that must not share a disk.
	//
	// +kubebuilder:validation:Pattern=`^[0-9a-f]{8}$`
	Spread string `json:"spread,omitempty"`
	// Group ties together the Volumes of one pod, which get space all or none, or the snapshots that are taken at one moment.
	Group *VolumeGroup `json:"group,omitempty"`

	// Published means that Kubernetes has been told of the volume, so it may hold
	// data. It is then never made afresh, and never collected as a leftover.
	Published bool `json:"published,omitempty"`
	// Erase tells the agent to destroy the data. Nothing else does.
	Erase bool `json:"erase,omitempty"`
	// Cancelled means that this snapshot, clone or restore is not to be made. It has no effect on one that is finished,
	// and unsetting it does not bring back one that has been refused.
	Cancelled bool `json:"cancelled,omitempty"`
	// Forgotten means that an operator has given the volume up with its hardware.
	// If that returns, its data is set aside.
	Forgotten bool `json:"forgotten,omitempty"`
}

// BoundBy says what has given a volume to its present holder.
type BoundBy struct {
	// Name is that of a PersistentVolume, or for a snapshot a VolumeSnapshotContent.
	Name string `json:"name"`
	// VolumeUID is the UID of the Volume, so that a copy restored from a backup changes no record.
	VolumeUID types.UID `json:"volumeUID"`
}

// SnapshotObject names the VolumeSnapshot that has a snapshot.
type SnapshotObject struct {
	Namespace string `json:"namespace,omitempty"`
	Name      string `json:"name,omitempty"`
}

// Growth is an agent's answer to GrowBytes.
type Growth struct {
	// Generation is that of the spec which it answers.
	Generation int64 `json:"generation"`
	// Failure says why the volume has not grown.
	Failure string `json:"failure,omitempty"`
	// Refused says that it cannot have that size, and that nothing changed.
	Refused bool `json:"refused,omitempty"`
	// Deferred says why its filesystem grows only when it is next mounted.
	Deferred string `json:"deferred,omitempty"`
}

// VolumeGroup is the same in all Volumes that are admitted together.
type VolumeGroup struct {
	ID string `json:"id"`
	// Size is how many they are.
	//
	// +kubebuilder:validation:Minimum=1
	Size int `json:"size"`
}

// VolumePhase is how far a volume's life has come.
//
// +kubebuilder:validation:Enum=Pending;Ready;Refused;Lost;Erased;SetAside
type VolumePhase string

// The phases. A Volume that no agent has answered has none.
const (
	// VolumePending has not been made yet.
	VolumePending VolumePhase = "Pending"
	// VolumeReady is in its node's ledger. The condition says whether its storage is there.
	VolumeReady VolumePhase = "Ready"
	// VolumeRefused holds nothing on its node, and never will.
	VolumeRefused VolumePhase = "Refused"
	// VolumeLost was once ready, and its node has no record of it now.
	VolumeLost VolumePhase = "Lost"
	// VolumeErased has been destroyed, as its spec asked.
	VolumeErased VolumePhase = "Erased"
	// VolumeSetAside was forgotten, and its node has taken note.
	VolumeSetAside VolumePhase = "SetAside"
)

// Reasons of a Volume's Ready condition, on which the controller acts.
const (
	// ReasonNoRoom is a refusal that another node might not give.
	ReasonNoRoom = "NoRoom"
	// ReasonInUse means that the volume cannot be erased, or copied, while it is staged.
	ReasonInUse = "InUse"
	// ReasonCancelled is the refusal of a copy that an operator has cancelled. It is not tried again.
	ReasonCancelled = "Cancelled"
	// ReasonInterrupted is the refusal of a copy whose agent stopped before it was finished.
	ReasonInterrupted = "Interrupted"
	// ReasonEraseFailed means that the volume is not erased yet, for any other reason.
	ReasonEraseFailed = "EraseFailed"
)

// VolumeStatus is what the node's agent has done.
type VolumeStatus struct {
	Phase VolumePhase `json:"phase,omitempty"`
	// Size is the size that the volume has.
	Size *resource.Quantity `json:"size,omitempty"`
	// Epoch is that of the copy which this status describes.
	Epoch int64 `json:"epoch,omitempty"`
	// UnitBytes is what an lvm pool rounded that up to a multiple of.
	UnitBytes int64 `json:"unitBytes,omitempty"`
	// HeldBytes is what a snapshot takes of a file pool, unless that is its size.
	HeldBytes int64 `json:"heldBytes,omitempty"`
	// FilledBytes is the size that its filesystem is known to have been grown to.
	FilledBytes int64 `json:"filledBytes,omitempty"`
	// Claim is whom the node's own record names, as namespace/name: a claim, or for a
	// snapshot a VolumeSnapshot. It has no name while the node knows only the namespace.
	Claim string `json:"claim,omitempty"`
	// UsedBytes is how much of a filesystem is used. It is brought up to date rarely.
	UsedBytes int64 `json:"usedBytes,omitempty"`
	// Disk is the identity of its disk, if it lies on just one.
	Disk string `json:"disk,omitempty"`
	// Disks are the identities of its disks, if it lies on several.
	Disks []string `json:"disks,omitempty"`
	// SnapshotTime is when a snapshot was taken.
	SnapshotTime *metav1.MicroTime `json:"snapshotTime,omitempty"`
	Growth       *Growth           `json:"growth,omitempty"`
	// RollbackID names the rollback that the condition RolledBack is about.
	RollbackID string `json:"rollbackID,omitempty"`
	// Conditions holds Ready, and RolledBack.
	//
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// IOLimits caps what all pods together do to one volume. Zero is no limit.
type IOLimits struct {
	ReadIOPS            int64 `json:"readIOPS,omitempty"`
	WriteIOPS           int64 `json:"writeIOPS,omitempty"`
	ReadBytesPerSecond  int64 `json:"readBytesPerSecond,omitempty"`
	WriteBytesPerSecond int64 `json:"writeBytesPerSecond,omitempty"`
}

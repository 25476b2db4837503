package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// The names by which manifests and programs refer to moves.
const (
	// OnDrainParameter with the value OnDrainMove has kubectl drain move a StorageClass's volumes. The default is OnDrainStay.
	OnDrainParameter = "onDrain"
	OnDrainMove      = "Move"
	OnDrainStay      = "Stay"
	// OnDrainAnnotation on a Node, with the value OnDrainStay, has its drains move nothing, whatever the classes say.
	OnDrainAnnotation = "berth.io/on-drain"
	// MoveFinalizer keeps a VolumeMove until it has been finished or undone.
	MoveFinalizer = "berth.io/move"
	// ConditionComplete and ConditionFailed say how a VolumeMove has ended.
	ConditionComplete = "Complete"
	ConditionFailed   = "Failed"
)

// VolumeMove takes a claim's volume to another node or pool. The data is copied while its pod runs, and the
// pod is evicted only for the last changes. Deleting the object cancels a move that is not committed yet.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster,categories=berth,shortName=bmove
// +kubebuilder:metadata:annotations={"helm.sh/resource-policy=keep","argocd.argoproj.io/sync-options=Prune=false,Delete=false"}
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name=Namespace,type=string,JSONPath=`.spec.claimNamespace`
// +kubebuilder:printcolumn:name=Claim,type=string,JSONPath=`.spec.claimName`
// +kubebuilder:printcolumn:name=From,type=string,JSONPath=`.status.sourceNode`
// +kubebuilder:printcolumn:name=To,type=string,JSONPath=`.status.node`
// +kubebuilder:printcolumn:name=Phase,type=string,JSONPath=`.status.phase`
// +kubebuilder:printcolumn:name=Progress,type=string,JSONPath=`.status.progress`
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=`.metadata.creationTimestamp`
// +kubebuilder:printcolumn:name=Message,type=string,JSONPath=`.status.message`
type VolumeMove struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   VolumeMoveSpec   `json:"spec"`
	Status VolumeMoveStatus `json:"status,omitzero,omitempty"`
}

// VolumeMoveSpec names a claim, or else a Volume.
//
// +kubebuilder:validation:XValidation:rule=`has(self.claimName) == has(self.claimNamespace) && has(self.claimName) != has(self.volume)`,message="set either claimNamespace and claimName, or volume"
// +kubebuilder:validation:XValidation:rule=`has(self.claimNamespace) == has(oldSelf.claimNamespace) && (!has(self.claimNamespace) || self.claimNamespace == oldSelf.claimNamespace) && has(self.claimName) == has(oldSelf.claimName) && (!has(self.claimName) || self.claimName == oldSelf.claimName) && has(self.volume) == has(oldSelf.volume) && (!has(self.volume) || self.volume == oldSelf.volume)`,message="what moves cannot change: make another VolumeMove"
// +kubebuilder:validation:XValidation:rule=`has(self.node) == has(oldSelf.node) && (!has(self.node) || self.node == oldSelf.node) && has(self.pool) == has(oldSelf.pool) && (!has(self.pool) || self.pool == oldSelf.pool)`,message="where it moves to cannot change: make another VolumeMove"
// +kubebuilder:validation:XValidation:rule=`self.?cancelled.orValue(false) || !oldSelf.?cancelled.orValue(false)`,message="a cancelled move stays cancelled"
// +kubebuilder:validation:XValidation:rule=`has(self.promote) == has(oldSelf.promote)`,message="promote cannot be added or removed: make another VolumeMove"
// +kubebuilder:validation:XValidation:rule=`!has(self.promote) || !has(self.pool)`,message="a standby is promoted in its own pool: unset pool"
type VolumeMoveSpec struct {
	// ClaimNamespace and ClaimName name the claim. On the way to another node, the other claims of its pods go with it.
	//
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=63
	ClaimNamespace string `json:"claimNamespace,omitempty"`
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=253
	ClaimName string `json:"claimName,omitempty"`
	// Volume names a snapshot, or a volume that has no claim.
	//
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=253
	Volume string `json:"volume,omitempty"`
	// Node is the name or ID of the node to move to. Unset, it is the volume's own node if that
	// has the Pool and the volume is in another. Otherwise it is the emptiest node that will do.
	//
	// +kubebuilder:validation:MaxLength=253
	Node string `json:"node,omitempty"`
	// Pool is the Pool to move to. The default is the one that the volume is in.
	//
	// +kubebuilder:validation:MaxLength=63
	Pool string `json:"pool,omitempty"`
	// BytesPerSecond limits the copy until its pods are evicted. It can be changed at any time. Zero is no limit.
	//
	// +kubebuilder:validation:Minimum=0
	BytesPerSecond int64 `json:"bytesPerSecond,omitempty"`
	// Force lets the move evict a pod that has no controller to make it again.
	Force bool `json:"force,omitempty"`
	// Promote copies nothing, and makes the volumes' standbys the volumes.
	Promote *Promotion `json:"promote,omitempty"`
	// Cancelled undoes the move, unless it is committed.
	Cancelled bool `json:"cancelled,omitempty"`
}

// MovePhase is how far a move has come.
//
// +kubebuilder:validation:Enum=Pending;Copying;CuttingOver;Finishing;Undoing;Succeeded;Failed
type MovePhase string

// The phases.
const (
	// MovePending has not been planned yet, or waits for its volumes or for room.
	MovePending MovePhase = "Pending"
	MoveCopying MovePhase = "Copying"
	// MoveCuttingOver evicts the pods, and copies the last changes.
	MoveCuttingOver MovePhase = "CuttingOver"
	// MoveFinishing is committed. It verifies and erases the old copies.
	MoveFinishing MovePhase = "Finishing"
	// MoveUndoing has failed or was cancelled, and gives the volumes back to their pods.
	MoveUndoing   MovePhase = "Undoing"
	MoveSucceeded MovePhase = "Succeeded"
	MoveFailed    MovePhase = "Failed"
)

// MoveOutcome says which copy is the volume, for good.
//
// +kubebuilder:validation:Enum=Committed;Aborted
type MoveOutcome string

// The outcomes.
const (
	MoveCommitted MoveOutcome = "Committed"
	MoveAborted   MoveOutcome = "Aborted"
)

// VolumeMoveStatus is the controller's record of a move.
//
// +kubebuilder:validation:XValidation:rule=`!has(oldSelf.outcome) || has(self.outcome) && self.outcome == oldSelf.outcome`,message="the outcome of a move cannot change"
type VolumeMoveStatus struct {
	Phase MovePhase `json:"phase,omitempty"`
	// Outcome is set once. A move that is Committed and has Failed has moved its volumes, and kept an old copy that the Message explains.
	Outcome MoveOutcome `json:"outcome,omitempty"`
	// Message says what the move waits for, or why it has failed.
	Message string `json:"message,omitempty"`
	// SourceNode and Node are the IDs of the nodes that it moves from and to.
	SourceNode string `json:"sourceNode,omitempty"`
	Node       string `json:"node,omitempty"`
	// Volumes are all that move together.
	//
	// +listType=map
	// +listMapKey=name
	Volumes []MovingVolume `json:"volumes,omitempty"`
	// Pods are those that used the volumes when the move was planned, or when it evicted them.
	Pods []MovingPod `json:"pods,omitempty"`
	// Notes say which snapshots stay behind and why, and what makes the pause longer.
	Notes []string `json:"notes,omitempty"`
	// DoneBytes of TotalBytes have been read, and SentBytes of those had to be sent. Progress is that as a percentage.
	DoneBytes  int64  `json:"doneBytes,omitempty"`
	TotalBytes int64  `json:"totalBytes,omitempty"`
	SentBytes  int64  `json:"sentBytes,omitempty"`
	Progress   string `json:"progress,omitempty"`
	// CutoverTime is when it began to evict, and OutcomeTime when its outcome was decided.
	CutoverTime *metav1.MicroTime `json:"cutoverTime,omitempty"`
	OutcomeTime *metav1.MicroTime `json:"outcomeTime,omitempty"`
	// Conditions has Complete or Failed, once the move has ended.
	//
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`
}

// Ended says whether nothing more is done for the move.
func (s VolumeMoveStatus) Ended() bool { return s.Phase == MoveSucceeded || s.Phase == MoveFailed }

// MovingVolume is one volume or snapshot of a move.
type MovingVolume struct {
	Name string `json:"name"`
	// ClaimNamespace, ClaimName and ClaimUID are unset unless a claim is bound to it.
	ClaimNamespace string    `json:"claimNamespace,omitempty"`
	ClaimName      string    `json:"claimName,omitempty"`
	ClaimUID       types.UID `json:"claimUID,omitempty"`
	Snapshot       bool      `json:"snapshot,omitempty"`
	SizeBytes      int64     `json:"sizeBytes"`
	// Pool and Epoch are what it has once it has moved.
	Pool  string `json:"pool"`
	Epoch int64  `json:"epoch"`
	// Transfer is the ID of its TransferOrders, and Digest sums up what was copied.
	Transfer string `json:"transfer"`
	Digest   string `json:"digest,omitempty"`
	// Standby is the ID of the copy that is promoted, and Moment when the volume was as that is.
	Standby string            `json:"standby,omitempty"`
	Moment  *metav1.MicroTime `json:"moment,omitempty"`
	// Switched says that its new node has made the new copy the volume, so that the old one can go.
	Switched bool `json:"switched,omitempty"`
	// PersistentVolumes are the names of those that refer to it.
	PersistentVolumes []string `json:"persistentVolumes,omitempty"`
	// Replacing is the JSON of a PersistentVolume that is being deleted and made again, since its node cannot be edited.
	Replacing string `json:"replacing,omitempty"`
}

// MovingPod is a pod that a move evicts.
type MovingPod struct {
	Namespace string    `json:"namespace"`
	Name      string    `json:"name"`
	UID       types.UID `json:"uid"`
}

// VolumeMoveList is a list of VolumeMoves.
//
// +kubebuilder:object:root=true
type VolumeMoveList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []VolumeMove `json:"items"`
}

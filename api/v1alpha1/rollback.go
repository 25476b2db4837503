package v1alpha1

import "k8s.io/apimachinery/pkg/types"

// VolumeRollback asks for a volume to get the bytes of one of its snapshots, in place. Its pods are evicted, and its
// present state is kept as a snapshot. It stays in the spec once it has ended, until another ID asks for another.
//
// +kubebuilder:validation:XValidation:rule=`self.id != oldSelf.id || self.snapshot == oldSelf.snapshot && self.keepAs == oldSelf.keepAs`,message="a rollback cannot change its snapshots: give it another id"
type VolumeRollback struct {
	// +kubebuilder:validation:Pattern=`^[a-z0-9]{8,32}$`
	// +kubebuilder:validation:MaxLength=32
	ID string `json:"id"`
	// VolumeUID and Epoch are the Volume's, so that neither a copy restored from a backup nor another node does it again.
	VolumeUID types.UID `json:"volumeUID"`
	Epoch     int64     `json:"epoch,omitempty"`
	// Snapshot is the Volume to go back to. It is on the same node.
	//
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=253
	Snapshot string `json:"snapshot"`
	// KeepAs names the VolumeSnapshot that gets the present state, in the claim's namespace.
	//
	// +kubebuilder:validation:Pattern=`^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$`
	// +kubebuilder:validation:MaxLength=253
	KeepAs string `json:"keepAs"`
	// KeepIn is that one's Pool. The default is the volume's if it fits there, and otherwise the snapshot's.
	//
	// +kubebuilder:validation:MaxLength=63
	KeepIn string `json:"keepIn,omitempty"`
	// Force lets it evict a pod that has no controller to make it again.
	Force bool `json:"force,omitempty"`
	// GraceSeconds is how long the pods may take to stop. Five minutes after that, the rollback fails.
	//
	// +kubebuilder:validation:Minimum=0
	GraceSeconds int32 `json:"graceSeconds,omitempty"`
	// Kept is set by the controller, once KeepAs is ready to use. Until then, nothing is overwritten.
	Kept bool `json:"kept,omitempty"`
}

// ConditionRolledBack is about the rollback that a Volume's status names. It is Unknown while that is under
// way, True once it is done, and False if it has failed, in which case the volume is as it was.
const ConditionRolledBack = "RolledBack"

// Reasons of that condition, in their order.
const (
	RollbackAccepted     = "Accepted"
	RollbackStoppingPods = "StoppingPods"
	RollbackSnapshotting = "Snapshotting"
	// RollbackKeeping waits for the controller to give the snapshot its VolumeSnapshot.
	RollbackKeeping = "Keeping"
	RollbackWriting = "Writing"
	RollbackDone    = "Done"
	RollbackFailed  = "Failed"
)

// ParkedAnnotation holds the JSON of a Volume's PersistentVolume while a rollback keeps pods from being scheduled to that.
const ParkedAnnotation = "berth.io/parked"

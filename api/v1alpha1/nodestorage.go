package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// The types of condition.
const (
	// ConditionReady says that a node's agent is at work, or that a volume can be used.
	ConditionReady = "Ready"
	// ConditionPoolsAccepted says that every Pool which selects a node is in force there.
	ConditionPoolsAccepted = "PoolsAccepted"
)

// HeirAnnotation names the node that has inherited the node ID of a NodeStorage
// or a Volume. Only the controller sets it.
const HeirAnnotation = "berth.io/heir"

// NodeStorage is one node's disks and space. Its name is the node's ID: the
// node's label berth.io/node-id, or else its name.
//
// +kubebuilder:object:root=true
// +kubebuilder:resource:scope=Cluster,categories=berth
// +kubebuilder:metadata:annotations={"helm.sh/resource-policy=keep","argocd.argoproj.io/sync-options=Prune=false,Delete=false"}
// +kubebuilder:subresource:status
// +kubebuilder:printcolumn:name=Ready,type=string,JSONPath=`.status.conditions[?(@.type=="Ready")].status`
// +kubebuilder:printcolumn:name=Free,type=string,JSONPath=`.status.summary`
// +kubebuilder:printcolumn:name=Node,type=string,JSONPath=`.status.nodeName`,priority=1
// +kubebuilder:printcolumn:name=Age,type=date,JSONPath=`.metadata.creationTimestamp`
type NodeStorage struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   NodeStorageSpec   `json:"spec,omitzero,omitempty"`
	Status NodeStorageStatus `json:"status,omitzero,omitempty"`
}

// NodeStorageSpec holds requests to the agent.
type NodeStorageSpec struct {
	// Wipes are the disks to erase. Each request is tried once.
	//
	// +listType=map
	// +listMapKey=id
	// +kubebuilder:validation:MaxItems=256
	Wipes []WipeRequest `json:"wipes,omitempty"`
	// Drains are the disks to empty. Each request is tried once.
	//
	// +listType=map
	// +listMapKey=id
	// +kubebuilder:validation:MaxItems=256
	Drains []DrainRequest `json:"drains,omitempty"`
	// Contested are the disks that other nodes' Pools select too, and that no
	// Pool may therefore take. The controller writes it.
	Contested []ContestedDisk `json:"contested,omitempty"`
	// Cleared are the identities of the selected disks that no other node selects.
	// The node's Pools take no others. The controller writes it.
	Cleared []string `json:"cleared,omitempty"`
	// Allocated names the devices that ResourceClaims have been allocated, which
	// the other doors then leave alone. The controller writes it.
	Allocated []string `json:"allocated,omitempty"`
	// Transfers are the node's parts in moves, and in copies between nodes. The controller writes it.
	//
	// +listType=map
	// +listMapKey=id
	Transfers []TransferOrder `json:"transfers,omitempty"`
	// Standbys are the node's parts in standby copies. The controller writes it.
	//
	// +listType=map
	// +listMapKey=id
	Standbys []StandbyOrder `json:"standbys,omitempty"`
	// Backups are the node's work on backups and restores. The controller writes it.
	//
	// +listType=map
	// +listMapKey=id
	Backups []BackupOrder `json:"backups,omitempty"`
}

// ContestedDisk is a disk that several nodes can reach.
type ContestedDisk struct {
	// Disk is the disk's identity.
	Disk string `json:"disk"`
	// Node is the ID of another node that selects it.
	Node string `json:"node"`
}

// WipeRequest asks for a disk that nobody holds to be zeroed.
type WipeRequest struct {
	// ID tells this request from all others.
	//
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=64
	ID string `json:"id"`
	// Disk is the disk's identity.
	//
	// +kubebuilder:validation:MinLength=1
	Disk string `json:"disk"`
	// StorageUID is the UID of the NodeStorage, so that a copy restored from a backup wipes nothing.
	StorageUID types.UID `json:"storageUID"`
}

// NodeStorageStatus is what the agent last reported.
type NodeStorageStatus struct {
	// NodeName is the node on which the agent runs.
	NodeName string `json:"nodeName,omitempty"`
	// BootID names the running kernel, which nodes in containers share.
	BootID string `json:"bootID,omitempty"`
	// PoolsDigest sums up the versions of all the cluster's Pools that Disks allows for.
	PoolsDigest string `json:"poolsDigest,omitempty"`
	// Conditions are Ready and PoolsAccepted. A node that is not Ready has no space.
	//
	// +listType=map
	// +listMapKey=type
	Conditions []metav1.Condition `json:"conditions,omitempty"`
	// Pools is the space in each Pool.
	Pools []PoolRoom `json:"pools,omitempty"`
	// Summary is Pools in one line, for people.
	Summary string `json:"summary,omitempty"`
	// Counted says which volumes Pools already allows for: the first eight bytes
	// of the SHA-256 of each one's name, sorted.
	Counted []byte `json:"counted,omitempty"`
	// Disks are the node's disks.
	Disks []DiskStatus `json:"disks,omitempty"`
	// Orphans are the volumes that have lost their Volume. "berth check --repair" makes it again.
	Orphans []Orphan `json:"orphans,omitempty"`
	// Findings are the first of the things that "berth check" finds on the node.
	Findings []Finding `json:"findings,omitempty"`
	// Wipes answers the requests in the spec.
	Wipes []WipeStatus `json:"wipes,omitempty"`
	// Drains answers the requests in the spec.
	Drains []DrainStatus `json:"drains,omitempty"`
	// Transfers answers the orders in the spec.
	Transfers []TransferStatus `json:"transfers,omitempty"`
	// Standbys answers the orders in the spec.
	Standbys []StandbyStatus `json:"standbys,omitempty"`
	// Backups answers the orders in the spec, whose credentials are encrypted to AgentKey. That is new at each start of the agent.
	Backups  []BackupReport `json:"backups,omitempty"`
	AgentKey []byte         `json:"agentKey,omitempty"`
	// Jobs are the node's long work, as "berth jobs" shows it. Their progress is brought up to date every few seconds.
	Jobs []JobStatus `json:"jobs,omitempty"`
	// Owners is the agent's record of who has each whole disk, from which it
	// rebuilds a lost ledger.
	Owners string `json:"owners,omitempty"`
}

// PoolRoom is the space in one Pool on one node.
type PoolRoom struct {
	Name string `json:"name"`
	// Kind is "file", "whole" or "lvm".
	Kind string `json:"kind"`
	// Problem says why the pool can give nothing at all.
	Problem string `json:"problem,omitempty"`
	// Warning says why it gives less than it might.
	Warning string `json:"warning,omitempty"`
	// CapacityBytes is what the pool would have free with no volumes.
	CapacityBytes int64 `json:"capacityBytes,omitempty"`
	// QuotaBytes is what a file pool's own size still allows.
	QuotaBytes int64 `json:"quotaBytes,omitempty"`
	// Filesystem is equal in the file pools that draw on one filesystem.
	Filesystem string `json:"filesystem,omitempty"`
	// FilesystemBytes is what those pools have left between them.
	FilesystemBytes int64 `json:"filesystemBytes,omitempty"`
	// Beneath lists, separated by spaces, the disks that a file pool's filesystem lies on.
	Beneath string `json:"beneath,omitempty"`
	// Via lists the doors of a whole pool.
	Via []Door `json:"via,omitempty"`
	// LVM is set in an lvm pool.
	LVM LVMLayout `json:"lvm,omitzero,omitempty"`
	// Disks are a whole pool's free disks, or the space on each of an lvm pool's.
	Disks []FreeDisk `json:"disks,omitempty"`
	// Wiping counts the disks, or deleted volumes, that will be free once they are wiped.
	Wiping int `json:"wiping,omitempty"`
}

// FreeDisk is a disk that a whole pool can give, or the space on one of an lvm pool.
type FreeDisk struct {
	ID    string `json:"id"`
	Bytes int64  `json:"bytes"`
	// Kept means that it holds its last tenant's data, so no claim gets it.
	Kept bool `json:"kept,omitempty"`
	// Spread lists, separated by spaces, the keys of the spread claims that are on it.
	Spread string `json:"spread,omitempty"`
}

// DiskStatus is one disk of a node.
type DiskStatus struct {
	ID string `json:"id"`
	// Worldwide says that the ID means the same disk on any machine. Otherwise it
	// does only among the nodes that have one BootID.
	Worldwide bool `json:"worldwide,omitempty"`
	// Path is empty for a disk that is not attached.
	Path      string `json:"path,omitempty"`
	SizeBytes int64  `json:"sizeBytes"`
	// State is as "berth disks" shows it.
	State  string   `json:"state"`
	Reason string   `json:"reason,omitempty"`
	Pool   string   `json:"pool,omitempty"`
	Type   DiskType `json:"type,omitempty"`
	Model  string   `json:"model,omitempty"`
	Serial string   `json:"serial,omitempty"`
	// Failing says that it takes nothing new. Reason says why.
	Failing bool `json:"failing,omitempty"`
	// Door is the one through which the disk is held.
	Door Door `json:"door,omitempty"`
	// Volume is the holder behind the CSI door.
	Volume string `json:"volume,omitempty"`
	// HolderUID is the holder behind any other door, once it is known.
	HolderUID types.UID `json:"holderUID,omitempty"`
}

// JobUnknown is the state of a job whose node is not Ready.
const JobUnknown = "Unknown"

// JobStatus is a copy, wipe, drain, zeroing or read that has not ended.
type JobStatus struct {
	ID string `json:"id"`
	// Kind is Snapshot, Clone, Restore, Move, Send, Verify, Wipe, Drain, Zero or Read.
	Kind string `json:"kind"`
	// Subject is what it works on, such as "claim default/data".
	Subject string `json:"subject"`
	// State is Queued, Running, Retrying or Unknown. Reason explains the last two.
	State   string      `json:"state"`
	Reason  string      `json:"reason,omitempty"`
	Started metav1.Time `json:"started"`
	// DoneBytes of TotalBytes are done, lately at BytesPerSecond. Each is unset while it is unknown.
	DoneBytes      int64 `json:"doneBytes,omitempty"`
	TotalBytes     int64 `json:"totalBytes,omitempty"`
	BytesPerSecond int64 `json:"bytesPerSecond,omitempty"`
	Cancellable    bool  `json:"cancellable,omitempty"`
}

// WipeState is how far a WipeRequest has come.
type WipeState string

// The states of a wipe. The disk's own state shows the progress of one that has Started.
const (
	WipeStarted WipeState = "Started"
	WipeDone    WipeState = "Done"
	WipeFailed  WipeState = "Failed"
)

// WipeStatus answers the WipeRequest with that ID.
type WipeStatus struct {
	ID      string    `json:"id"`
	State   WipeState `json:"state"`
	Message string    `json:"message,omitempty"`
}

// BuiltinAgentLabel marks a Node whose kubelet is berth's, and runs the agent too.
// The chart starts no agent there, and the Node's own heartbeat stands for the agent's.
const BuiltinAgentLabel = "berth.io/builtin-agent"

const (
	// ReasonLedgerCorrupt is the reason in a NodeStorage's Ready condition while the agent
	// touches no disk until RepairAnnotation changes.
	ReasonLedgerCorrupt = "LedgerCorrupt"
	// RepairAnnotation is changed on such a NodeStorage to let the agent set
	// its ledger aside and rebuild it.
	RepairAnnotation = "berth.io/repair"
)

// Orphan is a volume or snapshot that a node has, and no Volume describes.
type Orphan struct {
	Name      string `json:"name"`
	Pool      string `json:"pool"`
	SizeBytes int64  `json:"sizeBytes"`
	// FSType is unset for a raw block volume.
	FSType    string   `json:"fsType,omitempty"`
	Encrypted bool     `json:"encrypted,omitempty"`
	Limits    IOLimits `json:"limits,omitzero,omitempty"`
	// Source is what it began as a copy of.
	Source string `json:"source,omitempty"`
	// Epoch counts the times that it has moved.
	Epoch int64 `json:"epoch,omitempty"`
	// SnapshotTime is set only in a snapshot, whose ClaimName is its VolumeSnapshot's.
	SnapshotTime   *metav1.Time `json:"snapshotTime,omitempty"`
	ClaimNamespace string       `json:"claimNamespace,omitempty"`
	ClaimName      string       `json:"claimName,omitempty"`
	Class          string       `json:"class,omitempty"`
}

// Finding is one thing on a node that an operator should look at.
type Finding struct {
	// Subject is such as "volume pvc-1", "disk wwid:naa.5" or "pool fast".
	Subject string `json:"subject"`
	Problem string `json:"problem"`
}

package v1alpha1

import "k8s.io/apimachinery/pkg/types"

// TransferStep is what a node is to do about a transfer.
//
// +kubebuilder:validation:Enum=Copy;Seal;Commit;Release;Undo
type TransferStep string

// The steps.
const (
	// TransferCopy sends or receives the volume while it is in use.
	TransferCopy TransferStep = "Copy"
	// TransferSeal also keeps further pods from the source, and seals it once no pod has it.
	TransferSeal TransferStep = "Seal"
	// TransferCommit makes the new copy the volume.
	TransferCommit TransferStep = "Commit"
	// TransferRelease also verifies and erases the old copy.
	TransferRelease TransferStep = "Release"
	// TransferUndo erases the new copy, and unseals the old one.
	TransferUndo TransferStep = "Undo"
)

// TransferOrder is one node's part in moving a volume, or in copying one to a new claim on another node. A node
// that has both Source and Target copies between its own pools. It talks to no peer that it has no order for.
type TransferOrder struct {
	// ID is the same on both nodes.
	//
	// +kubebuilder:validation:Pattern=`^[0-9a-f]{16}$`
	ID string `json:"id"`
	// StorageUID is the UID of the NodeStorage, so that a copy restored from a backup orders nothing.
	StorageUID types.UID    `json:"storageUID"`
	Step       TransferStep `json:"step"`
	// Move is the UID of the VolumeMove, if it is part of one. All of its transfers share BytesPerSecond.
	Move           types.UID `json:"move,omitempty"`
	BytesPerSecond int64     `json:"bytesPerSecond,omitempty"`
	// Source is the volume that this node sends.
	Source string `json:"source,omitempty"`
	// Target is the copy that this node receives.
	Target *TransferTarget `json:"target,omitempty"`
	// PeerKey is the only key that the other node may have, and PeerAddress where it receives.
	PeerKey     string `json:"peerKey,omitempty"`
	PeerAddress string `json:"peerAddress,omitempty"`
	// Digest is what the old copy must have to be erased.
	Digest string `json:"digest,omitempty"`
	// Reason says what a copy to a new claim waits for, or why it is undone.
	Reason string `json:"reason,omitempty"`
}

// TransferTarget describes a transfer's new copy. For a new claim, the claim's Volume says all but SourceBytes.
type TransferTarget struct {
	// Volume is the one that it is to become.
	Volume      string `json:"volume"`
	SourceBytes int64  `json:"sourceBytes,omitempty"`
	// DataBytes is the space that a snapshot is given in a file pool, until it is known to need less.
	DataBytes int64 `json:"dataBytes,omitempty"`
	// Epoch is zero for a new claim.
	Epoch          int64    `json:"epoch,omitempty"`
	Pool           string   `json:"pool,omitempty"`
	FSType         string   `json:"fsType,omitempty"`
	Encrypted      bool     `json:"encrypted,omitempty"`
	Limits         IOLimits `json:"limits,omitzero,omitempty"`
	CopyOf         string   `json:"copyOf,omitempty"`
	Snapshot       bool     `json:"snapshot,omitempty"`
	Spread         string   `json:"spread,omitempty"`
	ClaimNamespace string   `json:"claimNamespace,omitempty"`
	ClaimName      string   `json:"claimName,omitempty"`
	Class          string   `json:"class,omitempty"`
}

// TransferStatus is what a node has of a transfer. It lists a copy that has no order too.
type TransferStatus struct {
	ID string `json:"id"`
	// Done is the step of its order, once that is a Commit, Release or Undo which has been carried out.
	Done TransferStep `json:"done,omitempty"`
	// Key is this node's public key for the transfer, and Address where it receives.
	Key     string `json:"key,omitempty"`
	Address string `json:"address,omitempty"`
	// PeerKey is the key that a receiving node lets in.
	PeerKey string `json:"peerKey,omitempty"`
	// Open says that the new copy has its room, and can be written.
	Open bool `json:"open,omitempty"`
	// Stage is Copying, CaughtUp, Sent or Failed, on a node that sends.
	Stage string `json:"stage,omitempty"`
	// Reason says what the node waits for. With Retrying it is a failure that is tried again, and with Failed one that is final.
	Reason   string `json:"reason,omitempty"`
	Retrying bool   `json:"retrying,omitempty"`
	Failed   bool   `json:"failed,omitempty"`
	// Cancelled says that it has Failed because an operator has cancelled its job.
	Cancelled bool `json:"cancelled,omitempty"`
	// Slow says why the last pass may be long, or was.
	Slow       string `json:"slow,omitempty"`
	DoneBytes  int64  `json:"doneBytes,omitempty"`
	TotalBytes int64  `json:"totalBytes,omitempty"`
	SentBytes  int64  `json:"sentBytes,omitempty"`
	Digest     string `json:"digest,omitempty"`
	// Old and New are the copies that the node has, and that cannot be staged.
	Old *TransferCopyStatus `json:"old,omitempty"`
	New *TransferCopyStatus `json:"new,omitempty"`
}

// TransferCopyStatus is a copy of a volume that a transfer has made, sealed or left behind.
type TransferCopyStatus struct {
	// Name is what the node calls it.
	Name   string `json:"name"`
	Volume string `json:"volume"`
	Pool   string `json:"pool"`
	Epoch  int64  `json:"epoch,omitempty"`
	// Role is Incoming or Received for a new copy, and Sealed or Retired for an old one.
	Role string `json:"role"`
	// Kept says why an old copy is not erased.
	Kept string `json:"kept,omitempty"`
}

package v1alpha1

import (
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
)

// The names by which manifests ask for a standby copy. The value is an interval, such as 5m, or StandbyOff.
const (
	// StandbyParameter is a StorageClass's, and StandbyAnnotation on a claim outranks it.
	StandbyParameter  = "standby"
	StandbyAnnotation = "berth.io/standby"
	StandbyOff        = "off"
)

// VolumeStandby is the copy of a volume that another node keeps. The controller writes it, as the volume's claim or class asks.
type VolumeStandby struct {
	// IntervalSeconds is the time from the start of one refresh to that of the next.
	//
	// +kubebuilder:validation:Minimum=0
	IntervalSeconds int64 `json:"intervalSeconds,omitempty"`
	// ID names the copy. It is unset, as are the Node and the pools, until it has a place.
	//
	// +kubebuilder:validation:Pattern=`^[0-9a-f]{16}$`
	ID   string `json:"id,omitempty"`
	Node string `json:"node,omitempty"`
	// Pool has the copy, and JournalPool the changes of a refresh until they are all there.
	Pool        string `json:"pool,omitempty"`
	JournalPool string `json:"journalPool,omitempty"`
	// Set is equal in the Volumes whose standbys show one moment, which are those of one pod.
	Set string `json:"set,omitempty"`
	// Problem says why it has no place, or not the one that it should have.
	Problem string `json:"problem,omitempty"`
	// Invalid says why what the claim asks for is not followed. A copy that exists is kept.
	Invalid string `json:"invalid,omitempty"`
	// Promoted means that the copy is to become the volume.
	Promoted bool `json:"promoted,omitempty"`
}

// StandbyStep is what a node is to do about a standby.
//
// +kubebuilder:validation:Enum=Send;Keep;Promote;Erase
type StandbyStep string

// The steps.
const (
	// StandbySend refreshes the copy from the node's volume, and StandbyKeep makes the copy and lets that node write to it.
	StandbySend StandbyStep = "Send"
	StandbyKeep StandbyStep = "Keep"
	// StandbyPromote makes the copy the volume.
	StandbyPromote StandbyStep = "Promote"
	// StandbyErase destroys the copy and its journal. Nothing else does.
	StandbyErase StandbyStep = "Erase"
)

// StandbyOrder is one node's part in a standby.
type StandbyOrder struct {
	// ID is the same on both nodes.
	//
	// +kubebuilder:validation:Pattern=`^[0-9a-f]{16}$`
	ID string `json:"id"`
	// StorageUID is the UID of the NodeStorage, so that a copy restored from a backup orders nothing.
	StorageUID      types.UID   `json:"storageUID"`
	Step            StandbyStep `json:"step"`
	Volume          string      `json:"volume"`
	IntervalSeconds int64       `json:"intervalSeconds,omitempty"`
	// Set and Problem are the Volume's, for the node that sends.
	Set     string `json:"set,omitempty"`
	Problem string `json:"problem,omitempty"`
	// Target describes the copy, to keep or promote it.
	Target      *TransferTarget `json:"target,omitempty"`
	JournalPool string          `json:"journalPool,omitempty"`
	// PeerKey is the only key that the other node may have, and PeerAddress where it receives.
	PeerKey     string `json:"peerKey,omitempty"`
	PeerAddress string `json:"peerAddress,omitempty"`
}

// StandbyStatus is what a node has of a standby. It lists a copy that has no order too.
type StandbyStatus struct {
	ID     string `json:"id"`
	Volume string `json:"volume,omitempty"`
	// Key is this node's public key, Address where it receives, and PeerKey the key that it lets in.
	Key     string `json:"key,omitempty"`
	Address string `json:"address,omitempty"`
	PeerKey string `json:"peerKey,omitempty"`
	// Pool, JournalPool, SizeBytes and Epoch describe the copy, on a node that has it.
	Pool        string `json:"pool,omitempty"`
	JournalPool string `json:"journalPool,omitempty"`
	SizeBytes   int64  `json:"sizeBytes,omitempty"`
	Epoch       int64  `json:"epoch,omitempty"`
	// Records is how many of the node's volumes the copy and its journal are.
	Records int `json:"records,omitempty"`
	// Moment is when the volume was as the copy is, by the clock of the volume's node. It is unset until the first refresh has ended.
	Moment *metav1.MicroTime `json:"moment,omitempty"`
	// Damaged says that the copy has been found to differ from what was sent. The next refresh repairs it.
	Damaged bool `json:"damaged,omitempty"`
	// Reason says why the node's last try has failed. Refused says that the node has no room for the copy.
	Reason  string `json:"reason,omitempty"`
	Refused bool   `json:"refused,omitempty"`
	// Erased answers an order to erase.
	Erased bool `json:"erased,omitempty"`
}

// Promotion makes a VolumeMove give up its volumes' node, and bring them up from their standbys. What was written since is lost.
type Promotion struct {
	// SourceIsOff is an operator's word that the volumes' node is off. Without it, that Node must have the taint node.kubernetes.io/out-of-service.
	SourceIsOff bool `json:"sourceIsOff,omitempty"`
}

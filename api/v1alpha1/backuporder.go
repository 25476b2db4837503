package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

// BackupOrder is one piece of a node's work on a namespace's repository. It has one of Take, Find, Forget and Restore.
type BackupOrder struct {
	// ID is that of the backup, for Take.
	//
	// +kubebuilder:validation:Pattern=`^[0-9a-f]{16}$`
	ID        string `json:"id"`
	Namespace string `json:"namespace"`
	// Access is the repository's address and credentials, encrypted to AgentKey.
	Access   []byte `json:"access,omitempty"`
	AgentKey []byte `json:"agentKey"`
	// Refusal says why there is no Access.
	Refusal string `json:"refusal,omitempty"`

	Take *BackupTake `json:"take,omitempty"`
	// Find is the ID of a backup to describe.
	Find string `json:"find,omitempty"`
	// Forget has the IDs of backups to remove. One is kept unless each of its volumes has a later one.
	Forget []string `json:"forget,omitempty"`
	// Restore is the volume that is being made from a backup, and Claim what that backup has, unless its object is gone.
	Restore string       `json:"restore,omitempty"`
	Claim   *BackupClaim `json:"claim,omitempty"`
}

// BackupTake describes a new backup.
type BackupTake struct {
	Name         string        `json:"name"`
	Policy       string        `json:"policy"`
	Claims       []BackupClaim `json:"claims"`
	SnapshotPool string        `json:"snapshotPool,omitempty"`
	// Exists says that the namespace's repository has had backups, and IndexExists that any namespace's has. What is missing is then not made afresh.
	Exists      bool `json:"exists,omitempty"`
	IndexExists bool `json:"indexExists,omitempty"`
	// HoldSeconds, until it is unset, keeps the node from capturing its moment. After that long, the backup fails.
	HoldSeconds int32 `json:"holdSeconds,omitempty"`
}

// BackupStage is how far a node has come with an order.
//
// +kubebuilder:validation:Enum=Preparing;Holding;Storing;Done;Failed
type BackupStage string

// The stages.
const (
	BackupStagePreparing BackupStage = "Preparing"
	// BackupStageHolding is ready to capture its moment, and BackupStageStoring has.
	BackupStageHolding BackupStage = "Holding"
	BackupStageStoring BackupStage = "Storing"
	BackupStageDone    BackupStage = "Done"
	BackupStageFailed  BackupStage = "Failed"
)

// BackupReport answers a BackupOrder.
type BackupReport struct {
	ID     string      `json:"id"`
	Stage  BackupStage `json:"stage"`
	Reason string      `json:"reason,omitempty"`
	// Time and Claims describe the backup that has been taken or found.
	Time   *metav1.MicroTime `json:"time,omitempty"`
	Claims []BackupClaim     `json:"claims,omitempty"`
}

package v1alpha1

import metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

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

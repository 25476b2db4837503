// Package snapshot declares Kubernetes' VolumeSnapshot and VolumeGroupSnapshot, and their classes, as
// far as one machine reads them. It takes no snapshot itself.
package snapshot

import (
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/placement"
)

//go:generate go run sigs.k8s.io/controller-tools/cmd/controller-gen@v0.23.0 object paths=.

// APIVersion is that of both kinds.
const APIVersion = placement.SnapshotGroup + "/v1"

// VolumeSnapshot asks for a copy of a claim's volume.
//
// +kubebuilder:object:root=true
type VolumeSnapshot struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   Spec   `json:"spec"`
	Status Status `json:"status,omitzero"`
}

// Spec is what was asked for.
type Spec struct {
	Source                  Source `json:"source"`
	VolumeSnapshotClassName string `json:"volumeSnapshotClassName,omitempty"`
}

// Source names either the claim to copy, or a snapshot that exists.
type Source struct {
	PersistentVolumeClaimName string `json:"persistentVolumeClaimName,omitempty"`
	VolumeSnapshotContentName string `json:"volumeSnapshotContentName,omitempty"`
}

// Status is what has been done.
//
// +kubebuilder:object:generate=true
type Status struct {
	// BoundVolumeSnapshotContentName is the snapshot's name in the ledger.
	BoundVolumeSnapshotContentName string             `json:"boundVolumeSnapshotContentName,omitempty"`
	CreationTime                   *metav1.Time       `json:"creationTime,omitempty"`
	ReadyToUse                     bool               `json:"readyToUse,omitempty"`
	RestoreSize                    *resource.Quantity `json:"restoreSize,omitempty"`
	Error                          Failure            `json:"error,omitzero"`
	// VolumeGroupSnapshotName is set in a snapshot that was made for a group.
	VolumeGroupSnapshotName string `json:"volumeGroupSnapshotName,omitempty"`
	// Retained says that its class had the policy Retain. A cluster keeps that in the content.
	Retained bool `json:"retained,omitempty"`
}

// Failure says why a snapshot has not been taken.
type Failure struct {
	Message string `json:"message,omitempty"`
}

// VolumeSnapshotClass says where a snapshot is kept, and what becomes of it when a VolumeSnapshot is deleted.
//
// +kubebuilder:object:root=true
type VolumeSnapshotClass struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Driver         string            `json:"driver"`
	Parameters     map[string]string `json:"parameters,omitempty"`
	DeletionPolicy DeletionPolicy    `json:"deletionPolicy"`
}

// Pool returns the Pool in which a class of berth's keeps snapshots, or "" for their sources' own.
func (c *VolumeSnapshotClass) Pool() string {
	if c.Driver != v1alpha1.CSIDriverName {
		return ""
	}
	return c.Parameters[v1alpha1.PoolParameter]
}

// DeletionPolicy is Delete or Retain.
type DeletionPolicy string

// The policies.
const (
	Delete DeletionPolicy = "Delete"
	Retain DeletionPolicy = "Retain"
)

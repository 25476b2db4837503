package snapshot

import (
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"

	"berth.io/berth/internal/model/placement"
)

// VolumeSnapshotContent ties a driver's snapshot to a VolumeSnapshot, in a
// cluster. Fields are left out, so one that exists is patched and never updated.
//
// +kubebuilder:object:root=true
type VolumeSnapshotContent struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   ContentSpec   `json:"spec"`
	Status ContentStatus `json:"status,omitzero"`
}

// ContentSpec says which snapshot it is, and whose.
type ContentSpec struct {
	Driver                  string                      `json:"driver"`
	DeletionPolicy          DeletionPolicy              `json:"deletionPolicy"`
	Source                  ContentSource               `json:"source"`
	SourceVolumeMode        corev1.PersistentVolumeMode `json:"sourceVolumeMode,omitempty"`
	VolumeSnapshotClassName string                      `json:"volumeSnapshotClassName,omitempty"`
	// VolumeSnapshotRef has no UID while the content is reserved for a name.
	VolumeSnapshotRef corev1.ObjectReference `json:"volumeSnapshotRef"`
}

// ContentSource names either the volume to copy, or a snapshot that exists.
type ContentSource struct {
	VolumeHandle   string `json:"volumeHandle,omitempty"`
	SnapshotHandle string `json:"snapshotHandle,omitempty"`
}

// ContentStatus is what the driver has answered.
type ContentStatus struct {
	SnapshotHandle string `json:"snapshotHandle,omitempty"`
}

// VolumeSnapshotContentList is a page of them.
//
// +kubebuilder:object:root=true
type VolumeSnapshotContentList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []VolumeSnapshotContent `json:"items"`
}

// VolumeSnapshotList is a page of them.
//
// +kubebuilder:object:root=true
type VolumeSnapshotList struct {
	metav1.TypeMeta `json:",inline"`
	metav1.ListMeta `json:"metadata,omitempty"`

	Items []VolumeSnapshot `json:"items"`
}

// GroupVersion is APIVersion, for a client.
func GroupVersion() schema.GroupVersion {
	return schema.GroupVersion{Group: placement.SnapshotGroup, Version: "v1"}
}

// AddToScheme registers the kinds that berth reads from an API server.
func AddToScheme(scheme *runtime.Scheme) error {
	scheme.AddKnownTypes(GroupVersion(), &VolumeSnapshot{}, &VolumeSnapshotList{}, &VolumeSnapshotContent{}, &VolumeSnapshotContentList{})
	metav1.AddToGroupVersion(scheme, GroupVersion())
	scheme.AddKnownTypes(GroupAPIGroupVersion(), &VolumeGroupSnapshotContent{})
	metav1.AddToGroupVersion(scheme, GroupAPIGroupVersion())
	return nil
}

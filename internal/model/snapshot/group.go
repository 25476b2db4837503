package snapshot

import (
	"crypto/sha256"
	"fmt"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation"
)

const (
	groupAPI = "groupsnapshot.storage.k8s.io"
	// GroupAPIVersion is that of the kinds for groups of snapshots.
	GroupAPIVersion = groupAPI + "/v1"
	// GroupHandleAnnotation is Kubernetes' own, on the VolumeSnapshotContent of each of a group's snapshots.
	GroupHandleAnnotation = groupAPI + "/volumeGroupSnapshotHandle"
	// groupPrefix comes before a VolumeGroupSnapshot's UID in the name that the snapshotter asks for, which is also the group's handle.
	groupPrefix = "groupsnapshot-"
)

// GroupAPIGroupVersion is GroupAPIVersion, for a client.
func GroupAPIGroupVersion() schema.GroupVersion {
	return schema.GroupVersion{Group: groupAPI, Version: "v1"}
}

// MemberName returns the handle of a group's snapshot of a volume, so nothing needs to record which group a
// snapshot is in. It is also the name that Kubernetes gives to the VolumeSnapshot that it makes for it.
func MemberName(group, volume string) string {
	return fmt.Sprintf("snapshot-%x", sha256.Sum256([]byte(strings.TrimPrefix(group, groupPrefix)+volume)))
}

// GroupContentName returns the name of the content that asks for a group, or "" if none would.
func GroupContentName(group string) string {
	if uid, ok := strings.CutPrefix(group, groupPrefix); ok {
		return "groupsnapcontent-" + uid
	}
	return ""
}

// JoinNames makes a VolumeSnapshot's name from others. If that would be too long, it ends in a hash.
func JoinNames(names ...string) string {
	name := strings.Join(names, "-")
	if len(name) <= validation.DNS1123SubdomainMaxLength {
		return name
	}
	return fmt.Sprintf("%s-%.8x", strings.TrimRight(name[:200], ".-"), sha256.Sum256([]byte(name)))
}

// VolumeGroupSnapshot asks for snapshots of several claims at one moment.
//
// +kubebuilder:object:root=true
type VolumeGroupSnapshot struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec   GroupSpec   `json:"spec"`
	Status GroupStatus `json:"status,omitzero"`
}

// GroupSpec is what was asked for.
//
// +kubebuilder:object:generate=true
type GroupSpec struct {
	Source                       GroupSource `json:"source"`
	VolumeGroupSnapshotClassName string      `json:"volumeGroupSnapshotClassName,omitempty"`
}

// GroupSource either selects claims, or names a group that exists.
//
// +kubebuilder:object:generate=true
type GroupSource struct {
	Selector                       *metav1.LabelSelector `json:"selector,omitempty"`
	VolumeGroupSnapshotContentName string                `json:"volumeGroupSnapshotContentName,omitempty"`
}

// GroupStatus is what has been done.
//
// +kubebuilder:object:generate=true
type GroupStatus struct {
	BoundVolumeGroupSnapshotContentName string       `json:"boundVolumeGroupSnapshotContentName,omitempty"`
	CreationTime                        *metav1.Time `json:"creationTime,omitempty"`
	ReadyToUse                          bool         `json:"readyToUse,omitempty"`
	Error                               Failure      `json:"error,omitzero"`
}

// VolumeGroupSnapshotClass has the fields of a VolumeSnapshotClass, for all of a group's snapshots.
//
// +kubebuilder:object:root=true
type VolumeGroupSnapshotClass struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Driver         string            `json:"driver"`
	Parameters     map[string]string `json:"parameters,omitempty"`
	DeletionPolicy DeletionPolicy    `json:"deletionPolicy"`
}

// ForMembers returns the class as it applies to each snapshot.
func (c *VolumeGroupSnapshotClass) ForMembers() *VolumeSnapshotClass {
	return (*VolumeSnapshotClass)(c)
}

// VolumeGroupSnapshotContent is one for a group, in a cluster. berth only reads and patches its metadata.
//
// +kubebuilder:object:root=true
type VolumeGroupSnapshotContent struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`
}

// Package v1alpha1 holds the types of the berth.io API group. It describes
// objects and never acts on them.
//
// +kubebuilder:object:generate=true
// +groupName=berth.io
package v1alpha1

//go:generate go run sigs.k8s.io/controller-tools/cmd/controller-gen@v0.23.0 object paths=./...

import (
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/schema"
)

// GroupVersion identifies this API.
var GroupVersion = schema.GroupVersion{Group: "berth.io", Version: "v1alpha1"}

// Pool says which storage berth may use, and how it is handed out.
// A StorageClass names one with the parameter "pool".
//
// +kubebuilder:object:root=true
type Pool struct {
	metav1.TypeMeta   `json:",inline"`
	metav1.ObjectMeta `json:"metadata,omitempty"`

	Spec PoolSpec `json:"spec"`
}

// PoolSpec sets exactly one of File and Whole.
type PoolSpec struct {
	// NodeSelector limits the Pool to matching nodes. Unset, it applies to all.
	NodeSelector *metav1.LabelSelector `json:"nodeSelector,omitempty"`
	// Disks selects the disks of a whole pool.
	Disks *DiskSelector `json:"disks,omitempty"`
	// File carves volumes out of a directory, as loop-backed files.
	File *FilePool `json:"file,omitempty"`
	// Whole hands out each disk undivided.
	Whole *WholePool `json:"whole,omitempty"`
}

// DiskSelector matches the disks that satisfy every field that is set.
// An empty selector is refused.
type DiskSelector struct {
	// Paths are globs over device nodes and their links. Loop devices,
	// partitions and fabric-attached disks match only by path.
	Paths []string `json:"paths,omitempty"`
	// Type is the kind of medium.
	Type DiskType `json:"type,omitempty"`
	// MinSize is the smallest disk that matches.
	MinSize *resource.Quantity `json:"minSize,omitempty"`
	// MaxSize is the largest disk that matches.
	MaxSize *resource.Quantity `json:"maxSize,omitempty"`
	// Model is a glob over the model that the disk reports.
	Model string `json:"model,omitempty"`
	// Serial is a glob over the serial number that the disk reports.
	Serial string `json:"serial,omitempty"`
	// AllowUnrecognizedData takes a disk whose first or last MiB is not zeros,
	// as wipefs leaves it. A disk with a known signature is still left alone.
	AllowUnrecognizedData bool `json:"allowUnrecognizedData,omitempty"`
}

// DiskType is a kind of medium.
type DiskType string

// The kinds of medium that a DiskSelector can ask for.
const (
	DiskNVMe DiskType = "NVMe"
	DiskSSD  DiskType = "SSD"
	DiskHDD  DiskType = "HDD"
)

// FilePool keeps each volume in a preallocated file, so it needs no spare disk.
type FilePool struct {
	// Directory is the absolute path that holds the files.
	Directory string `json:"directory"`
	// Size caps the sum of the volumes. Unset, only the free space of the
	// filesystem under Directory does.
	Size *resource.Quantity `json:"size,omitempty"`
}

// WholePool gives each disk to one owner at a time.
type WholePool struct {
	// Via lists the APIs through which pods may ask. The default is [CSI].
	Via []Door `json:"via,omitempty"`
	// AfterUse says what happens to a disk between two pods that asked by
	// resource limit. It is required unless Via is just CSI. The disk of a
	// deleted claim is always wiped.
	AfterUse AfterUse `json:"afterUse,omitempty"`
}

// Door is a Kubernetes API through which a pod asks for a disk.
type Door string

// The doors.
const (
	DoorCSI          Door = "CSI"
	DoorDevicePlugin Door = "DevicePlugin"
)

// AfterUse says what the next tenant of a disk finds on it.
type AfterUse string

// The choices for AfterUse.
const (
	AfterUseWipe AfterUse = "Wipe"
	AfterUseKeep AfterUse = "Keep"
)

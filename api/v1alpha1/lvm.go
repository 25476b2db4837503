package v1alpha1

import (
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
)

// LVMPool allocates logical volumes out of a volume group. Each volume stays on one
// disk, unless Span or Stripes is set.
//
// +kubebuilder:validation:XValidation:rule=`!has(self.stripes) || !self.?span.orValue(false)`,message="set at most one of span and stripes"
// +kubebuilder:validation:XValidation:rule=`has(self.volumeGroup) == has(oldSelf.volumeGroup) && (!has(self.volumeGroup) || self.volumeGroup == oldSelf.volumeGroup) && has(self.thin) == has(oldSelf.thin) && self.?stripes.orValue(0) == oldSelf.?stripes.orValue(0) && self.?span.orValue(false) == oldSelf.?span.orValue(false)`,message="only thin.overcommit and thin.fillLimit can change: add another Pool"
type LVMPool struct {
	// VolumeGroup names an existing group to use in place of disks. berth never
	// extends or removes it, and leaves its other volumes alone.
	//
	// +kubebuilder:validation:MaxLength=32
	// +kubebuilder:validation:Pattern=`^[a-zA-Z0-9+_][a-zA-Z0-9+_.-]*$`
	VolumeGroup string `json:"volumeGroup,omitempty"`
	// Thin gives volumes their blocks as they are written, and makes snapshots instant.
	Thin *ThinProvisioning `json:"thin,omitempty"`
	// Stripes spreads each volume evenly over that many disks.
	//
	// +kubebuilder:validation:Minimum=2
	// +kubebuilder:validation:Maximum=64
	Stripes int `json:"stripes,omitempty"`
	// Span lets a volume go on from one disk to the next.
	Span bool `json:"span,omitempty"`
}

// ThinProvisioning bounds what a thin pool promises.
type ThinProvisioning struct {
	// Overcommit is how many times its disks' size the volumes and snapshots may
	// add up to, from 1 to 100. The default is 1. Quote a fraction: "1.5".
	//
	// +kubebuilder:default="1"
	// +kubebuilder:validation:XValidation:rule=`!quantity(string(self)).isLessThan(quantity('1')) && !quantity(string(self)).isGreaterThan(quantity('100'))`,message="must be from 1 to 100"
	Overcommit *resource.Quantity `json:"overcommit,omitempty"`
	// FillLimit is the percentage of written blocks at which an overcommitted
	// disk takes no new volume, and its volumes are reported. The default is 85.
	//
	// +kubebuilder:default=85
	// +kubebuilder:validation:Minimum=1
	// +kubebuilder:validation:Maximum=100
	FillLimit int `json:"fillLimit,omitempty"`
}

// LVMLayout is how an lvm pool divides its disks.
type LVMLayout struct {
	// UnitBytes is what every size is rounded up to a multiple of.
	UnitBytes int64 `json:"unitBytes"`
	// Stripes is the number of disks that each volume takes an equal part of, or zero.
	Stripes int `json:"stripes,omitempty"`
	// Span lets a volume take what it needs of several disks.
	Span bool `json:"span,omitempty"`
}

// DrainRequest asks for a disk of an lvm pool to be emptied, taken out of the pool and zeroed.
type DrainRequest struct {
	// ID tells this request from all others.
	//
	// +kubebuilder:validation:MinLength=1
	// +kubebuilder:validation:MaxLength=64
	ID string `json:"id"`
	// Disk is the disk's identity. With Cancel it may be the ID of a drain's job, which means all of its disks.
	//
	// +kubebuilder:validation:MinLength=1
	Disk string `json:"disk"`
	// StorageUID is the UID of the NodeStorage, so that a copy restored from a backup drains nothing.
	StorageUID types.UID `json:"storageUID"`
	// Cancel asks instead for a drain to stop, and for the disk to take volumes again.
	// Such a request stays once it is accepted, until the next request for that disk replaces it.
	Cancel bool `json:"cancel,omitempty"`
}

// DrainStatus answers the DrainRequest with that ID. The disk's own state shows how far its drain has come.
type DrainStatus struct {
	ID string `json:"id"`
	// Refusal says why nothing was changed. It is empty if the request was accepted.
	Refusal string `json:"refusal,omitempty"`
}

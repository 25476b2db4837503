package model

import (
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
)

// Owner is who has a disk. The zero Owner is nobody.
type Owner struct {
	Door v1alpha1.Door `json:"door,omitempty"`
	// Volume names the holder behind the CSI door.
	Volume string `json:"volume,omitempty"`
	// UID is the holder behind any other: a pod or a ResourceClaim. It is empty
	// while the door has the disk for a holder that it cannot name yet.
	UID types.UID `json:"uid,omitempty"`
	// Group names the volume group that has the disk, behind no door.
	Group string `json:"group,omitempty"`
}

// ClaimOwner is a ResourceClaim as a disk's owner.
func ClaimOwner(uid types.UID) Owner { return Owner{Door: v1alpha1.DoorDRA, UID: uid} }

// Named says whether there is a holder, who may have written to the disk.
func (o Owner) Named() bool { return o.Volume != "" || o.UID != "" || o.Group != "" }

func (o Owner) String() string {
	switch {
	case o.Volume != "":
		return "volume " + o.Volume
	case o.Group != "":
		return "volume group " + o.Group
	case o.Door == "":
		return "nobody"
	case o.UID == "":
		return "a pod that is starting"
	case o.Door == v1alpha1.DoorDRA:
		return "ResourceClaim " + string(o.UID)
	}
	return "pod " + string(o.UID)
}

// ClaimPhase is how far a ResourceClaim's hold on a disk has come.
type ClaimPhase string

// The phases.
const (
	// Prepared means that pods may be using the disk.
	Prepared ClaimPhase = "Prepared"
	// Idle means that no pod is, and that the disk waits for the claim's next one,
	// or, unless the claim is Lasting, to learn whether it has become so.
	Idle ClaimPhase = "Idle"
	// Ended means that the disk is released as soon as the claim's pods have gone.
	Ended ClaimPhase = "Ended"
)

// Tenancy is what is known of the ResourceClaim that holds a disk. On a disk
// that keeps a claim's data, only FSType remains.
type Tenancy struct {
	Namespace string     `json:"namespace,omitempty"`
	Name      string     `json:"name,omitempty"`
	Phase     ClaimPhase `json:"stay,omitempty"`
	// Lasting means that the claim keeps the disk between pods.
	Lasting bool `json:"lasting,omitempty"`
	// Pods has the UIDs of the pods that the disk was prepared for, with spaces between.
	Pods string `json:"pods,omitempty"`
	// FSType is the filesystem that berth gave the disk. It is empty once anyone has had it raw.
	FSType string `json:"fsType,omitempty"`
	// Unformatted means that the filesystem has never been made.
	Unformatted bool `json:"unformatted,omitempty"`
	// Repair means that the filesystem was too damaged to mount at the last try.
	Repair bool `json:"repair,omitempty"`
}

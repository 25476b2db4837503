package guards

import (
	"crypto/sha256"
	"fmt"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
)

// Holder names whom a device number is guarded for, as the guard's file name does.
type Holder string

// The kinds of Holder, by what each has.
const (
	RawVolume  = "berth/volume/"
	PodDisks   = "berth/pod-disk/"
	ClaimDisks = "berth/claim-disk/"
	PodPaths   = "berth/pod-path/"
	ClaimPaths = "berth/claim-path/"
)

func holder(kind, name string) Holder {
	if text := kind + name; len(text) <= blockdev.MaxHolderLength {
		return Holder(text)
	}
	return Holder(fmt.Sprintf("%s%x", kind, sha256.Sum256([]byte(name)))[:blockdev.MaxHolderLength])
}

// PodDevices is the Holder of what a pod has by path.
func PodDevices(pod types.UID) Holder { return holder(PodPaths, string(pod)) }

// ClaimDevices is the Holder of what a ResourceClaim has by path.
func ClaimDevices(claim types.UID) Holder { return holder(ClaimPaths, string(claim)) }

// VolumeHolder is the Holder of a raw volume.
func VolumeHolder(name string) Holder { return holder(RawVolume, name) }

// DiskHolder is the Holder of the disks that the ledger gives an owner.
func DiskHolder(owner model.Owner) Holder {
	if owner.Door == v1alpha1.DoorDRA {
		return holder(ClaimDisks, string(owner.UID))
	}
	return holder(PodDisks, string(owner.UID))
}

// Is says whether the holder is of any of these kinds.
func (h Holder) Is(kinds ...string) bool {
	return slices.ContainsFunc(kinds, func(kind string) bool { return strings.HasPrefix(string(h), kind) })
}

// Has says whether a guard is the holder's.
func (h Holder) Has(g blockdev.Guard) bool { return g.Holder == string(h) }

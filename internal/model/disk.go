package model

import (
	"crypto/sha256"
	"fmt"
	"path"
	"strings"

	"berth.io/berth/api/v1alpha1"
)

// DiskState is what berth may do with a disk.
type DiskState string

// The states of a disk.
const (
	// DiskFree is blank and idle, and no Pool selects it.
	DiskFree DiskState = "Free"
	// DiskUnselected shows no sign of use. No Pool selects it, so it has not been read.
	DiskUnselected DiskState = "Unselected"
	// DiskForeign is someone else's, or may be.
	DiskForeign DiskState = "Foreign"
	// DiskUnknown could not be examined.
	DiskUnknown DiskState = "Unknown"
	// DiskPooled is its Pool's to give.
	DiskPooled DiskState = "Pooled"
	// DiskKept has no holder, and still has its last tenant's data.
	DiskKept DiskState = "Kept"
	// DiskHeld has an owner.
	DiskHeld DiskState = "Held"
	// DiskWiping is being zeroed, or is waiting to be.
	DiskWiping DiskState = "Wiping"
	// DiskDraining is being emptied, and takes no new volume.
	DiskDraining DiskState = "Draining"
	// DiskDrained has left its pool, and can be pulled.
	DiskDrained DiskState = "Drained"
	// DiskSetAside waits for an operator to wipe or confirm it.
	DiskSetAside DiskState = "SetAside"
	// DiskFailing is failing, and holds nothing of berth's.
	DiskFailing DiskState = "Failing"
	// DiskMissing has a record, and is not attached.
	DiskMissing DiskState = "Missing"
)

// Disk is one disk, as people see it.
type Disk struct {
	// Path is empty for a Missing disk.
	Path      string            `json:"path"`
	ID        DiskID            `json:"id"`
	SizeBytes int64             `json:"sizeBytes"`
	State     DiskState         `json:"state"`
	Reason    string            `json:"reason"`
	Pool      string            `json:"pool,omitempty"`
	Owner     Owner             `json:"owner,omitzero"`
	Type      v1alpha1.DiskType `json:"type,omitempty"`
	Model     string            `json:"model,omitempty"`
	Serial    string            `json:"serial,omitempty"`
	// NUMANode is NoNUMANode if the disk is near none.
	NUMANode int `json:"numaNode"`
	// Tenancy describes an owner that is a ResourceClaim.
	Tenancy Tenancy `json:"tenancy,omitzero"`
	// Failing says why the disk is thought to be failing, whatever its state.
	Failing string `json:"failingReason,omitempty"`
	// WipedBytes is how far a wipe has come.
	WipedBytes int64 `json:"wipedBytes,omitempty"`
}

// NoNUMANode is the NUMANode of a disk that is near no node in particular.
const NoNUMANode = -1

// DiskID names a disk for good, whatever the kernel calls it. It is printable
// ASCII without spaces. Ledgers store it, so its forms never change:
//
//	wwid:naa.5000c500a1b2c3d4
//	serial:MODEL:SERIAL
//	loop:/srv/disk.img, or loop:OFFSET+LIMIT:/srv/disk.img
//	md:UUID
//	slot:pci0000:00/0000:00:05.0
//	part:NUMBER@START:DISK
type DiskID string

// Short returns a stable form of the ID that is a DNS label: at most 63
// lower-case letters, digits and inner dashes. It suits file names and device IDs.
func (id DiskID) Short() string {
	const hintLength = 42
	text := string(id)
	if strings.HasPrefix(text, "loop:") {
		text = "loop-" + path.Base(text)
	}
	words := strings.FieldsFunc(strings.ToLower(text), func(r rune) bool {
		return (r < 'a' || r > 'z') && (r < '0' || r > '9')
	})
	hint := strings.Join(words, "-")
	hint = strings.TrimSuffix(hint[:min(len(hint), hintLength)], "-")
	sum := sha256.Sum256([]byte(id))
	return strings.TrimPrefix(fmt.Sprintf("%s-%x", hint, sum[:10]), "-")
}

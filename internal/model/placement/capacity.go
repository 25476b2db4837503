package placement

import (
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
)

// Node is the free capacity on one node.
type Node struct {
	// ID is the node's value for the topology key.
	ID    string `json:"id"`
	Pools []Pool `json:"pools"`
}

// Kind says how a pool divides its storage.
type Kind string

// The kinds of pool.
const (
	File  Kind = "file"
	Whole Kind = "whole"
	LVM   Kind = "lvm"
)

// Pool is the free capacity in one Pool on one node.
type Pool struct {
	Name string `json:"name"`
	Kind Kind   `json:"kind"`
	// Problem says why the pool can give nothing at all.
	Problem string `json:"problem,omitempty"`
	// Warning says why it gives less than it might.
	Warning string `json:"warning,omitempty"`
	// CapacityBytes is what the pool would have free with no volumes.
	CapacityBytes int64 `json:"capacityBytes"`

	// QuotaBytes is what a file pool's own size still allows.
	QuotaBytes int64 `json:"quotaBytes,omitempty"`
	// Filesystem is equal in the file pools that draw on one filesystem, and
	// FilesystemBytes is what they have left between them.
	Filesystem      string `json:"filesystem,omitempty"`
	FilesystemBytes int64  `json:"filesystemBytes,omitempty"`
	// Beneath lists, separated by spaces, the disks that a file pool's filesystem lies on.
	Beneath string `json:"beneath,omitempty"`

	// Via lists the doors of a whole pool.
	Via []v1alpha1.Door `json:"via,omitempty"`
	// LVM is set in an lvm pool.
	LVM Layout `json:"lvm,omitzero"`
	// Disks are a whole pool's free disks, or the space on each of an lvm pool's.
	Disks []Disk `json:"disks,omitempty"`
	// Wiping counts the disks, or deleted volumes, that will be free once they are wiped.
	Wiping int `json:"wiping,omitempty"`
}

// Disk is a free disk of a whole pool, or the space on one of an lvm pool.
type Disk struct {
	ID    string `json:"id"`
	Bytes int64  `json:"bytes"`
	// Kept means that it holds its last tenant's data, so no claim gets it.
	Kept bool `json:"kept,omitempty"`
	// Spread lists, separated by spaces, the Spread of each volume that is on it.
	Spread string `json:"spread,omitempty"`
}

// FileOverhead is what a volume of a file pool takes from the filesystem beyond
// its size, for its label and its extent tree.
const FileOverhead = 64 * units.Ki

// FreeBytes is how much claims can still get from the pool.
func (p Pool) FreeBytes() (free int64) {
	if p.Kind == File {
		return p.LargestBytes()
	}
	for _, d := range p.claimable() {
		free += d.Bytes
	}
	return free
}

// LargestBytes is the size of the largest volume that fits.
func (p Pool) LargestBytes() (bytes int64) {
	if p.Kind == LVM {
		return largest(p.LVM, Emptiest(p.claimable()))
	}
	if p.Kind == File && p.Problem == "" {
		return largestFile(p.QuotaBytes, p.FilesystemBytes)
	}
	for _, d := range p.claimable() {
		bytes = max(bytes, d.Bytes)
	}
	return bytes
}

// carvable is how many bytes a file pool can give to volumes with that overhead.
func carvable(quota, filesystem, overhead int64) int64 { return min(quota, filesystem-overhead) }

func largestFile(quota, filesystem int64) int64 {
	return max(0, carvable(quota, filesystem, FileOverhead)) / units.Mi * units.Mi
}

func (p Pool) claimable() []Disk {
	if p.Problem != "" || p.Kind == Whole && !slices.Contains(p.Via, v1alpha1.DoorCSI) {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(p.Disks), func(d Disk) bool { return d.Kept })
}

// Pool returns the capacity of the named pool.
func (n Node) Pool(name string) (Pool, bool) {
	if i := n.index(name); i >= 0 {
		return n.Pools[i], true
	}
	return Pool{}, false
}

func (n Node) index(name string) int {
	// slices.IndexFunc would copy each pool, for each node that a scheduler tries.
	for i := range n.Pools {
		if n.Pools[i].Name == name {
			return i
		}
	}
	return -1
}

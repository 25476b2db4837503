package nodecapacity

import (
	"bytes"
	"crypto/sha256"
	"slices"
	"sort"
	"strings"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
)

// DefaultSilence is how long a node may go without a heartbeat before it gets no new volumes.
const DefaultSilence = 2 * time.Minute

const digestBytes = 8

// Publish writes a node's capacity into its status, with the names of all the
// volumes that the capacity allows for. Both must be of one moment.
func Publish(status *v1alpha1.NodeStorageStatus, capacity placement.Node, volumes []string) {
	var summary []string
	status.Pools = nil
	for _, p := range capacity.Pools {
		status.Pools = append(status.Pools, published(p))
		summary = append(summary, summarize(p))
	}
	status.Summary = strings.Join(summary, ", ")
	digests := make([][]byte, len(volumes))
	for i, name := range volumes {
		sum := sha256.Sum256([]byte(name))
		digests[i] = sum[:digestBytes]
	}
	slices.SortFunc(digests, bytes.Compare)
	status.Counted = slices.Concat(digests...)
}

// VolumeCount is how many volumes the capacity that a node has published allows for.
func VolumeCount(storage *v1alpha1.NodeStorage) int { return len(storage.Status.Counted) / digestBytes }

// Counted says whether the capacity that a node has published allows for the named volume.
func Counted(storage *v1alpha1.NodeStorage, volume string) bool {
	if storage == nil {
		return false
	}
	sum, counted := sha256.Sum256([]byte(volume)), storage.Status.Counted
	_, found := sort.Find(len(counted)/digestBytes, func(i int) int {
		return bytes.Compare(sum[:digestBytes], counted[i*digestBytes:][:digestBytes])
	})
	return found
}

func summarize(p placement.Pool) string {
	switch {
	case p.Problem != "":
		return p.Name + ": unavailable"
	case p.Kind == placement.Whole:
		return p.Name + ": " + units.Count(len(p.Disks), "disk")
	}
	return p.Name + ": " + units.Bytes(p.FreeBytes())
}

func published(p placement.Pool) v1alpha1.PoolRoom {
	capacity := v1alpha1.PoolRoom{
		Name: p.Name, Kind: string(p.Kind), Problem: p.Problem, CapacityBytes: p.CapacityBytes, QuotaBytes: p.QuotaBytes,
		Filesystem: p.Filesystem, FilesystemBytes: p.FilesystemBytes, Via: p.Via, Wiping: p.Wiping, LVM: p.LVM, Warning: p.Warning, Beneath: p.Beneath,
	}
	for _, d := range p.Disks {
		capacity.Disks = append(capacity.Disks, v1alpha1.FreeDisk(d))
	}
	return capacity
}

func poolOf(capacity v1alpha1.PoolRoom) placement.Pool {
	p := placement.Pool{
		Name: capacity.Name, Kind: placement.Kind(capacity.Kind), Problem: capacity.Problem, CapacityBytes: capacity.CapacityBytes, QuotaBytes: capacity.QuotaBytes,
		Filesystem: capacity.Filesystem, FilesystemBytes: capacity.FilesystemBytes, Via: capacity.Via, Wiping: capacity.Wiping, LVM: capacity.LVM, Warning: capacity.Warning, Beneath: capacity.Beneath,
	}
	for _, d := range capacity.Disks {
		p.Disks = append(p.Disks, placement.Disk(d))
	}
	return p
}

// LeaseName names the Lease that holds the heartbeat of a node's agent.
func LeaseName(nodeName string) string { return "agent." + nodeName }

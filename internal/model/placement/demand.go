// Package placement decides whether a pod's storage fits a node, and how well.
// Everything that places or provisions calls it, so no two can disagree. It
// never does I/O.
package placement

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
)

// The filesystems that a volume can have.
const (
	Ext4  = "ext4"
	XFS   = "xfs"
	Btrfs = "btrfs"
)

// CheckFilesystem refuses a type that no volume can have. An empty one is a raw block volume's.
func CheckFilesystem(fsType string) error {
	if !slices.Contains([]string{"", Ext4, XFS, Btrfs}, fsType) {
		return fmt.Errorf("unsupported filesystem %q: use %s, %s or %s", fsType, Ext4, XFS, Btrfs)
	}
	return nil
}

// LUKSHeaderBytes is how much of an encrypted volume its header takes.
const LUKSHeaderBytes = 16 * units.Mi

// MaxBytes is the largest volume. It keeps sums of sizes from overflowing.
const MaxBytes = 1024 * units.Ti

// Demand is one volume that has yet to be made.
type Demand struct {
	// Name is the PersistentVolume's. Demands with one name are one volume.
	Name string
	// ClaimNamespace, ClaimName and Class say whom the volume is for.
	ClaimNamespace, ClaimName, Class string
	Pool                             string
	// Bytes is the least size, before rounding.
	Bytes int64
	// LimitBytes is the greatest size, or zero for none.
	LimitBytes int64
	// FSType is empty for a raw block volume.
	FSType string
	// Encrypted puts LUKS beneath the filesystem or raw device.
	Encrypted bool
	Limits    IOLimits
	// Source names the volume or snapshot that it starts as a copy of. See From.
	Source string
	// SourceNode is where that is. A snapshot fits only there, and any other copy is made soonest there.
	SourceNode string
	// Snapshot says that it is only kept to restore from, and is never staged.
	Snapshot bool
	// DataBytes is how much data a snapshot is known to have. Only its source's node can tell.
	DataBytes int64
	// SectorBytes is the sector size that a copy's content counts in, or zero. Only its source's node can tell, or a backup's record.
	SectorBytes uint32
	// Spread is equal in the volumes that must not share a disk. See Request.Spread.
	Spread string
	// On lists, separated by spaces, the only disks of an lvm or whole pool that it fits.
	On string
	// Incoming is set if it starts blank, and a transfer fills it.
	Incoming Incoming
}

// Incoming describes the copy that a move makes, or a copy of what is on another node.
type Incoming struct {
	Transfer string
	// Of is the volume that it is to replace, and Epoch what it then has. Both are unset if it is a new volume.
	Of    string
	Epoch int64
	// CopyOf is what that volume began as a copy of. It need not be on this node.
	CopyOf string
	// Role is that of a standby or its journal. It is unset for any other copy.
	Role string
}

// Size is Bytes as a pool that allocates by size allocates it: whole mebibytes,
// and no less than the filesystem needs.
func (d Demand) Size() int64 { return roundUp(d.exactSize(), units.Mi) }

// IsCopy says whether it starts with the bytes of another volume, on this node or another.
func (d Demand) IsCopy() bool { return d.Source != "" || d.Incoming.Transfer != "" }

// FileBytes is what it takes of a file pool. A snapshot takes only what its data does, and gets more as that is copied.
func (d Demand) FileBytes() int64 {
	if d.Snapshot {
		return min(d.Size(), roundUp(max(1, d.DataBytes), units.Mi))
	}
	return d.Size()
}

// exactSize is Size without the rounding, by which the copy of a disk would not fit a disk of the same model.
func (d Demand) exactSize() int64 {
	least := units.Mi
	switch d.FSType {
	case Ext4:
		least = 16 * units.Mi
	case XFS:
		least = 300 * units.Mi
	case Btrfs:
		least = 256 * units.Mi // The kernel resizes to nothing less.
	}
	if d.Encrypted {
		least += LUKSHeaderBytes
	}
	return max(least, min(d.Bytes, MaxBytes))
}

// Accepts reports whether a volume of that size satisfies the demand.
func (d Demand) Accepts(bytes int64) bool {
	return bytes >= d.Bytes && (d.LimitBytes == 0 || bytes <= d.LimitBytes)
}

// CheckSize refuses a size that no pool could provide.
func (d Demand) CheckSize() error {
	switch {
	case d.Bytes < 0 || d.LimitBytes < 0:
		return errors.New("the size is negative")
	case d.Bytes > MaxBytes:
		return fmt.Errorf("the size is above the largest volume, %s", units.Bytes(MaxBytes))
	case !d.Accepts(d.Size()):
		return fmt.Errorf("the size rounds up to %s, above its limit of %s", units.Exact(d.Size()), units.Exact(d.LimitBytes))
	}
	return nil
}

// FromClaim returns what an unbound claim of one of berth's classes demands.
// Its name is "pvc-" and the claim's UID, as Kubernetes' provisioner has it.
// With nil sources it leaves out the data source, and is then only fit to weigh.
func FromClaim(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, sources Sources) (Demand, error) {
	if class.Provisioner != v1alpha1.CSIDriverName {
		return Demand{}, fmt.Errorf("StorageClass %q: the provisioner is %q, not %s", class.Name, class.Provisioner, v1alpha1.CSIDriverName)
	}
	block := claim.Spec.VolumeMode != nil && *claim.Spec.VolumeMode == corev1.PersistentVolumeBlock
	d, err := FromParameters(class.Parameters, block, "")
	if err == nil && d.Encrypted && (class.Parameters[SecretNameParameter] == "" || class.Parameters[SecretNamespaceParameter] == "") {
		err = fmt.Errorf("the parameter %q needs %q and %q", EncryptedParameter, SecretNameParameter, SecretNamespaceParameter)
	}
	if err != nil {
		return Demand{}, fmt.Errorf("StorageClass %q: %w", class.Name, err)
	}
	// A claim in a dry run has no UID yet.
	d.Name = "pvc-" + cmp.Or(string(claim.UID), claim.Namespace+"/"+claim.Name)
	d.ClaimNamespace, d.ClaimName, d.Class = claim.Namespace, claim.Name, class.Name
	d.Bytes = Quantity(*claim.Spec.Resources.Requests.Storage())
	d.LimitBytes = Quantity(*claim.Spec.Resources.Limits.Storage())
	if err = cmp.Or(checkClaim(claim), d.CheckSize()); err == nil {
		d, err = d.fromDataSource(claim, sources)
	}
	if err != nil {
		return Demand{}, fmt.Errorf("claim %q: %w", claim.Name, err)
	}
	return d, nil
}

// The claims that cannot be ReadOnlyMany.
var (
	ErrReadOnlyEmpty = errors.New("the access mode ReadOnlyMany needs a data source, or the volume would stay empty: use ReadWriteOnce or ReadWriteOncePod")
	ErrReadOnlyRaw   = errors.New("a raw block volume cannot be ReadOnlyMany, because nothing would stop writes to its device: use ReadWriteOnce")
)

func checkClaim(claim *corev1.PersistentVolumeClaim) error {
	for _, mode := range claim.Spec.AccessModes {
		switch spec := claim.Spec; {
		case mode == corev1.ReadOnlyMany && spec.DataSource == nil && spec.DataSourceRef == nil && spec.VolumeName == "":
			return ErrReadOnlyEmpty
		case mode == corev1.ReadOnlyMany && spec.VolumeMode != nil && *spec.VolumeMode == corev1.PersistentVolumeBlock:
			return ErrReadOnlyRaw
		case mode != corev1.ReadWriteOnce && mode != corev1.ReadWriteOncePod && mode != corev1.ReadOnlyMany:
			return fmt.Errorf("the access mode %s is not supported, because a volume lives on one node: use ReadWriteOnce or ReadWriteOncePod", mode)
		}
	}
	return nil
}

// Quantity returns q in bytes, rounded up, and saturating where Value would wrap.
func Quantity(q resource.Quantity) int64 {
	const ceiling = 1 << 62
	if q.CmpInt64(ceiling) > 0 {
		return ceiling
	}
	return q.Value()
}

// DisksByLimit counts the whole disks that a pod asks for in resource limits,
// by Pool. An init container's disks are reused by the containers after it.
func DisksByLimit(pod *corev1.Pod) map[string]int {
	running, peak := map[string]int{}, map[string]int{}
	count := func(c corev1.Container, stays bool) {
		for name, q := range c.Resources.Limits {
			if pool, ok := strings.CutPrefix(string(name), v1alpha1.DiskResourcePrefix); ok && q.Sign() > 0 {
				n := running[pool] + int(min(Quantity(q), 1<<20))
				peak[pool] = max(peak[pool], n)
				if stays {
					running[pool] = n
				}
			}
		}
	}
	for _, c := range pod.Spec.InitContainers {
		count(c, c.RestartPolicy != nil && *c.RestartPolicy == corev1.ContainerRestartPolicyAlways)
	}
	for _, c := range pod.Spec.Containers {
		count(c, true)
	}
	return peak
}

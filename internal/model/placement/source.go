package placement

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
)

// SnapshotGroup is the API group of VolumeSnapshots.
const SnapshotGroup = "snapshot.storage.k8s.io"

// ErrSourcePending means that a data source does not exist or is not ready, as yet.
var ErrSourcePending = errors.New("is not ready")

// Origin is an existing volume or snapshot.
type Origin struct {
	Name, Node, Pool string
	SizeBytes        int64
	FSType           string
	Encrypted        bool
	// UnitBytes is what its pool rounded its size up to a multiple of, or zero.
	UnitBytes int64
	// SectorBytes is Demand's, for one that is outside.
	SectorBytes uint32
	// Files says that it is a backup of files, which fit any filesystem that has SizeBytes.
	Files bool
}

// Outside says whether a source is no volume, but such as a backup. No volume's name has a colon.
func Outside(source string) bool { return strings.Contains(source, ":") }

// DataSource is what a claim asks to start as a copy of, in its own namespace.
type DataSource struct {
	Namespace, Name string
	// Snapshot and Backup tell a VolumeSnapshot and a Backup from a PersistentVolumeClaim.
	Snapshot, Backup bool
	// BackupClaim is the one of a Backup's claims that is asked for, if any is, and For the claim that asks.
	BackupClaim, For string
}

func (s DataSource) String() string {
	if s.Backup {
		return fmt.Sprintf("Backup %q", s.Name)
	}
	if s.Snapshot {
		return fmt.Sprintf("VolumeSnapshot %q", s.Name)
	}
	return fmt.Sprintf("PersistentVolumeClaim %q", s.Name)
}

// Sources finds the volume behind a data source, or fails with ErrSourcePending.
type Sources func(DataSource) (Origin, error)

// DataSourceOf returns a claim's data source, or nil.
func DataSourceOf(claim *corev1.PersistentVolumeClaim) (*DataSource, error) {
	ref := claim.Spec.DataSourceRef
	if local := claim.Spec.DataSource; ref == nil && local != nil {
		ref = &corev1.TypedObjectReference{APIGroup: local.APIGroup, Kind: local.Kind, Name: local.Name}
	}
	if ref == nil {
		return nil, nil
	}
	group := *cmp.Or(ref.APIGroup, new(""))
	source := &DataSource{Namespace: claim.Namespace, Name: ref.Name, Snapshot: group == SnapshotGroup && ref.Kind == "VolumeSnapshot"}
	if source.Backup = group == v1alpha1.GroupVersion.Group && ref.Kind == "Backup"; source.Backup {
		source.BackupClaim, source.For = claim.Annotations[v1alpha1.BackupClaimAnnotation], claim.Name
	}
	switch {
	case !source.Snapshot && !source.Backup && (group != "" || ref.Kind != "PersistentVolumeClaim"):
		return nil, fmt.Errorf("a data source must be a PersistentVolumeClaim, a VolumeSnapshot of the apiGroup %s, or a Backup of %s", SnapshotGroup, v1alpha1.GroupVersion.Group)
	case ref.Namespace != nil && *ref.Namespace != "" && *ref.Namespace != claim.Namespace:
		return nil, errors.New("a data source in another namespace is not supported")
	}
	return source, nil
}

func (d Demand) fromDataSource(claim *corev1.PersistentVolumeClaim, sources Sources) (Demand, error) {
	source, err := DataSourceOf(claim)
	if source == nil || sources == nil {
		return d, err
	}
	origin, err := sources(*source)
	if err != nil {
		return d, fmt.Errorf("its data source, %s, %w", source, err)
	}
	return d.From(origin)
}

// From returns the demand as a copy of origin. It refuses
// one that could not hold that copy.
func (d Demand) From(origin Origin) (Demand, error) {
	d.Source, d.SourceNode, d.SectorBytes = origin.Name, origin.Node, origin.SectorBytes
	if origin.Files && d.FSType != "" {
		origin.FSType = d.FSType
	}
	if d.Size() >= origin.SizeBytes || roundUp(d.Size(), origin.UnitBytes) == origin.SizeBytes {
		d.Bytes = max(d.Bytes, origin.SizeBytes) // It may ask for what its source asked for, before that was rounded.
	}
	switch {
	case d.FSType != origin.FSType:
		return d, fmt.Errorf("it asks for %s, and its source has %s", content(d.FSType), content(origin.FSType))
	case d.Encrypted && !origin.Encrypted:
		return d, errors.New("it asks for encryption, and its source has none")
	case !d.Encrypted && origin.Encrypted:
		return d, errors.New("its source is encrypted, and its StorageClass is not")
	case d.Size() < origin.SizeBytes:
		return d, &TooSmall{Bytes: d.Size(), SourceBytes: origin.SizeBytes}
	}
	return d, nil
}

// TooSmall is the error of a copy that is smaller than its source.
type TooSmall struct{ Bytes, SourceBytes int64 }

func (e *TooSmall) Error() string {
	return fmt.Sprintf("it asks for %s, less than the %s of its source", units.Exact(e.Bytes), units.Exact(e.SourceBytes))
}

func content(fsType string) string { return cmp.Or(fsType, "a raw block device") }

// SnapshotOf returns what a snapshot of origin demands of a pool, which by default is its own.
func SnapshotOf(origin Origin, name, pool string) Demand {
	return Demand{
		Name: name, Pool: cmp.Or(pool, origin.Pool), Bytes: origin.SizeBytes, FSType: origin.FSType, Encrypted: origin.Encrypted,
		Source: origin.Name, SourceNode: origin.Node, Snapshot: true,
	}
}

// checkCopies refuses a snapshot away from its source, or in a pool that keeps none.
func checkCopies(node string, pool Pool, claims []Demand) *Misfit {
	for _, d := range claims {
		switch name := cmp.Or(d.ClaimName, d.Name); {
		case d.Snapshot && d.SourceNode != "" && d.SourceNode != node:
			return &Misfit{Unknown: true, reason: fmt.Sprintf("%s is a snapshot of %s, which is on node %q", name, d.Source, d.SourceNode)}
		case d.Snapshot && pool.Kind == Whole && d.Incoming.Transfer != "":
			return &Misfit{Unknown: true, reason: fmt.Sprintf("%s is a snapshot, and pool %q gives whole disks, which keep none", name, pool.Name)}
		case d.Snapshot && pool.Kind == Whole:
			return &Misfit{Unknown: true, reason: fmt.Sprintf("pool %q gives whole disks, which keep no snapshots: "+
				"use a VolumeSnapshotClass whose parameter %q names a file or lvm Pool of the node", pool.Name, v1alpha1.PoolParameter)}
		}
	}
	return nil
}

// Grow returns the node's capacity once a volume has grown to the demand's Size, or a *Misfit.
func Grow(node Node, d Demand, fromBytes int64) (Node, error) {
	if d.Size() <= fromBytes {
		return node, nil
	}
	if pool, _ := node.Pool(d.Pool); pool.Kind == Whole {
		return node, &Misfit{Pool: d.Pool, MissingBytes: d.Size() - fromBytes,
			reason: fmt.Sprintf("it is a whole disk of %s, which cannot grow", units.Exact(fromBytes))}
	}
	more := Demand{Name: d.Name, ClaimName: "growing " + cmp.Or(d.ClaimName, d.Name) + " by", Pool: d.Pool, Bytes: d.Size() - fromBytes}
	plan, err := Fit(node, Request{Claims: []Demand{more}})
	if err != nil {
		return node, err
	}
	return plan.Left, nil
}

package standalone

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/manifest"
	"berth.io/berth/internal/placement"
	"berth.io/berth/internal/snapshot"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/storage"
)

// snapshotName returns the ledger's name for what a VolumeSnapshot has, or will have.
func snapshotName(s *snapshot.VolumeSnapshot) string {
	return cmp.Or(s.Spec.Source.VolumeSnapshotContentName, "snapshot-"+string(s.UID))
}

// volumeFinder returns a volume as the ledger has it.
type volumeFinder func(name string) (storage.Volume, error)

// sources finds the volumes behind the claims and snapshots among objects.
func (find volumeFinder) sources(objects store.Objects) placement.Sources {
	return func(source placement.DataSource) (placement.Origin, error) {
		var name string
		if s, ok := store.Get[*snapshot.VolumeSnapshot](objects, source.Namespace, source.Name); ok && source.Snapshot {
			name = s.Status.BoundVolumeSnapshotContentName
		} else if claim, ok := store.Get[*corev1.PersistentVolumeClaim](objects, source.Namespace, source.Name); ok && !source.Snapshot {
			name = claim.Spec.VolumeName
		} else {
			return placement.Origin{}, errors.New("does not exist")
		}
		volume, err := find(name)
		if err != nil {
			return placement.Origin{}, placement.ErrSourcePending
		}
		origin := volume.Origin()
		origin.Node = "" // There is only one.
		return origin, nil
	}
}

// takeSnapshots takes the snapshots that are due.
func (n *Node) takeSnapshots(ctx context.Context) (err error) {
	objects := n.store.Snapshot()
	for _, s := range store.List[*snapshot.VolumeSnapshot](objects) {
		if s.DeletionTimestamp == nil && !s.Status.ReadyToUse {
			err = errors.Join(err, n.settleSnapshot(ctx, s, objects))
		}
	}
	return err
}

// eraseSnapshots erases those that are doomed.
func (n *Node) eraseSnapshots(ctx context.Context) (err error) {
	objects := n.store.Snapshot()
	for _, s := range store.List[*snapshot.VolumeSnapshot](objects) {
		if s.DeletionTimestamp != nil {
			err = errors.Join(err, n.eraseSnapshot(ctx, s, objects))
		}
	}
	return err
}

func (n *Node) settleSnapshot(ctx context.Context, s *snapshot.VolumeSnapshot, objects store.Objects) error {
	next := *s
	taken, why := n.takeSnapshot(ctx, s, objects)
	if why == nil {
		next.Status = snapshot.Status{
			BoundVolumeSnapshotContentName: taken.Name, ReadyToUse: true, Retained: retainedSnapshot(s, objects),
			CreationTime: &metav1.Time{Time: taken.SnapshotTime}, RestoreSize: resource.NewQuantity(taken.SizeBytes, resource.BinarySI),
		}
	} else {
		next.Status.Error.Message = why.Error()
		why = fmt.Errorf("snapshot %s is not taken yet: %w", s.Name, why)
	}
	if next.Status == s.Status {
		return why
	}
	return errors.Join(why, n.store.Update(func(objects store.Objects) error { objects.Put(&next); return nil }))
}

func (n *Node) takeSnapshot(ctx context.Context, s *snapshot.VolumeSnapshot, objects store.Objects) (storage.Volume, error) {
	switch found, err := n.agent.Volume(snapshotName(s)); {
	case err == nil && found.IsSnapshot() && found.State == storage.VolumeReady && found.ClaimNamespace == s.Namespace:
		return found, nil
	case s.Spec.Source.VolumeSnapshotContentName != "":
		return found, fmt.Errorf("namespace %q has no snapshot %q; berth volumes lists them", s.Namespace, snapshotName(s))
	}
	source := placement.DataSource{Namespace: s.Namespace, Name: s.Spec.Source.PersistentVolumeClaimName}
	origin, err := volumeFinder(n.agent.Volume).sources(objects)(source)
	if err != nil {
		return storage.Volume{}, fmt.Errorf("%s %w", source, err)
	}
	return n.failures.try(snapshotName(s), func() (storage.Volume, error) {
		return n.agent.Snapshot(ctx, storage.SnapshotRequest{Name: snapshotName(s), Source: origin.Name, ObjectNamespace: s.Namespace, ObjectName: s.Name})
	})
}

// retainedSnapshot says whether deleting the object must leave the data.
func retainedSnapshot(s *snapshot.VolumeSnapshot, objects store.Objects) bool {
	class, ok := store.Get[*snapshot.VolumeSnapshotClass](objects, "", s.Spec.VolumeSnapshotClassName)
	return s.Status.Retained || ok && class.DeletionPolicy == snapshot.Retain
}

// holderOf returns a VolumeSnapshot that has, and keeps, the named snapshot, or nil.
func holderOf(name string, objects store.Objects) *snapshot.VolumeSnapshot {
	for _, s := range store.List[*snapshot.VolumeSnapshot](objects) {
		if s.DeletionTimestamp == nil && s.Status.BoundVolumeSnapshotContentName == name {
			return s
		}
	}
	return nil
}

func dropSnapshot(objects store.Objects, s *snapshot.VolumeSnapshot, erase bool) string {
	if !erase {
		return fmt.Sprintf("kept; to erase it, run: berth delete volumesnapshot %s -n %s --yes", s.Name, s.Namespace)
	}
	doomed := *s
	doomed.DeletionTimestamp = new(metav1.Now())
	objects.Put(&doomed)
	switch other := holderOf(snapshotName(s), objects); {
	case other != nil:
		return "deleted, and its data kept for VolumeSnapshot " + other.Name
	case retainedSnapshot(s, objects) && s.Status.ReadyToUse:
		return fmt.Sprintf("deleted, and its data retained; to erase that, run: berth delete volume %s --yes", snapshotName(s))
	}
	return "erased"
}

func (n *Node) eraseSnapshot(ctx context.Context, s *snapshot.VolumeSnapshot, objects store.Objects) error {
	// Until it is ready, a name that the user gave may be anything's.
	own := s.Status.ReadyToUse || s.Spec.Source.VolumeSnapshotContentName == ""
	if own && !retainedSnapshot(s, objects) && holderOf(snapshotName(s), objects) == nil {
		if err := n.agent.Delete(ctx, snapshotName(s)); err != nil {
			return fmt.Errorf("erase snapshot %s: %w", s.Name, err)
		}
	}
	return n.store.Update(func(objects store.Objects) error { delete(objects, manifest.KeyOf(s)); return nil })
}

// checkSnapshot says why a VolumeSnapshot could never be taken.
func checkSnapshot(s *snapshot.VolumeSnapshot, all store.Objects) error {
	if class, ok := store.Get[*snapshot.VolumeSnapshotClass](all, "", s.Spec.VolumeSnapshotClassName); ok && class.Driver != v1alpha1.CSIDriverName {
		return fmt.Errorf("VolumeSnapshotClass %q has the driver %q, not %s", class.Name, class.Driver, v1alpha1.CSIDriverName)
	}
	return nil
}

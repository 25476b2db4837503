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
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/storage"
)

// snapshotName returns the ledger's name for what a VolumeSnapshot has, or will have.
func snapshotName(s *snapshot.VolumeSnapshot) string {
	return cmp.Or(s.Status.BoundVolumeSnapshotContentName, s.Spec.Source.VolumeSnapshotContentName, newVolumeName(s))
}

// volumeFinder returns a volume as the ledger has it.
type volumeFinder func(name string) (model.Volume, error)

func finderOf(volumes []model.Volume) volumeFinder {
	byName := map[string]int{}
	for i, v := range volumes {
		byName[v.Name] = i
	}
	return func(name string) (model.Volume, error) {
		if i, ok := byName[name]; ok {
			return volumes[i], nil
		}
		return model.Volume{}, fmt.Errorf("volume %q: %w", name, model.ErrNotFound)
	}
}

// sources finds the volumes behind the claims and snapshots among objects.
func (find volumeFinder) sources(objects store.Objects) placement.Sources {
	return func(source placement.DataSource) (placement.Origin, error) {
		var name string
		object := objects.At(sourceKey(source))
		switch object := object.(type) {
		case *v1alpha1.Backup:
			return backup.Origin(object, source)
		case *snapshot.VolumeSnapshot:
			name = object.Status.BoundVolumeSnapshotContentName
		case *corev1.PersistentVolumeClaim:
			if err := find.checkRecord(object); err != nil && !namesVolume(object) {
				return placement.Origin{}, fmt.Errorf("may hold another's data: %w", err)
			}
			name = object.Spec.VolumeName
		default:
			return placement.Origin{}, errors.New("does not exist")
		}
		if object.GetDeletionTimestamp() != nil {
			return placement.Origin{}, errors.New("is being erased")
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

// eraseSnapshots erases those that are marked for it.
func (n *Node) eraseSnapshots(ctx context.Context) (err error) {
	objects := n.store.Snapshot()
	for _, s := range store.List[*snapshot.VolumeSnapshot](objects) {
		if s.DeletionTimestamp != nil {
			err = errors.Join(err, n.stopCopy(ctx, s), n.eraseSnapshot(ctx, s, objects))
		}
	}
	return err
}

// takeSnapshot gives a VolumeSnapshot its data, and stores it as ready, or else returns errCopying.
func (n *Node) takeSnapshot(ctx context.Context, s *snapshot.VolumeSnapshot) error {
	objects := n.store.Snapshot()
	taken, err := n.snapshotFor(ctx, s, objects)
	if err != nil {
		return err
	}
	next := *s
	next.Status = snapshot.Status{
		BoundVolumeSnapshotContentName: taken.Name, ReadyToUse: true, Retained: retainedSnapshot(s, objects), VolumeGroupSnapshotName: s.Status.VolumeGroupSnapshotName,
		CreationTime: &metav1.Time{Time: taken.SnapshotTime}, RestoreSize: resource.NewQuantity(taken.SizeBytes, resource.BinarySI),
	}
	return n.store.Edit(func(objects store.Objects) {
		objects.Put(&next)
		objects.Delete(store.KeyFor[*corev1.PersistentVolume]("", taken.Name))
	})
}

func (n *Node) snapshotFor(ctx context.Context, s *snapshot.VolumeSnapshot, objects store.Objects) (model.Volume, error) {
	if s.Status.VolumeGroupSnapshotName != "" {
		return n.memberFor(s, objects)
	}
	if kept, ok := n.unclaimed().forSnapshot(s); ok {
		return kept, nil
	}
	if name := s.Spec.Source.VolumeSnapshotContentName; name != "" {
		found, err := n.agent.Volumes.Get(name)
		switch {
		case err != nil || !found.IsSnapshot() || found.State != model.VolumeReady || found.ClaimNamespace != s.Namespace:
			return found, fmt.Errorf("namespace %q has no snapshot %q; berth volumes lists them", s.Namespace, name)
		case holderOf(name, objects) != nil:
			return found, nil
		}
		return found, n.agent.Volumes.Rebind(ctx, name, snapshotBinding(s, found))
	}
	source := placement.DataSource{Namespace: s.Namespace, Name: s.Spec.Source.PersistentVolumeClaimName}
	origin, err := volumeFinder(n.agent.Volumes.Get).sources(objects)(source)
	if err != nil {
		return model.Volume{}, fmt.Errorf("%s %w", source, err)
	}
	return model.Volume{}, n.startCopy(s, func(ctx context.Context) (model.Volume, error) {
		return n.agent.Volumes.Snapshot(ctx, model.SnapshotRequest{
			Name: newVolumeName(s), Source: origin.Name, Pool: snapshotPool(s, objects), ObjectNamespace: s.Namespace, ObjectName: s.Name,
		})
	})
}

func snapshotBinding(s *snapshot.VolumeSnapshot, v model.Volume) model.Binding {
	return model.Binding{Namespace: s.Namespace, Name: s.Name, Class: v.Class}
}

// misnamed says whether VolumeSnapshots have a snapshot, and its record names none of them.
func misnamed(v model.Volume, objects store.Objects) bool {
	named, ok := objects.At(ownerKey(v)).(*snapshot.VolumeSnapshot)
	return v.IsSnapshot() && (!ok || named.Status.BoundVolumeSnapshotContentName != v.Name) && holderOf(v.Name, objects) != nil
}

// renameSnapshots makes each snapshot's record name a VolumeSnapshot that has it. Unlike
// a claim's volume, a snapshot is the same data under any name, and never leaves its namespace.
func renameSnapshots(ctx context.Context, core *storage.Engine, objects store.Objects) (repairs []model.Repair, err error) {
	for _, v := range core.View().Records() {
		if !misnamed(v, objects) {
			continue
		}
		holder := holderOf(v.Name, objects)
		if failure := core.Volumes.Rebind(ctx, v.Name, snapshotBinding(holder, v)); failure != nil {
			err = errors.Join(err, failure)
			continue
		}
		repairs = append(repairs, model.Repair{Subject: "volume " + v.Name, Done: "recorded for " + subjectOf(holder)})
	}
	return repairs, err
}

// snapshotPool returns the Pool that a VolumeSnapshot's class names, or "".
func snapshotPool(s *snapshot.VolumeSnapshot, objects store.Objects) string {
	if class, ok := store.Get[*snapshot.VolumeSnapshotClass](objects, "", s.Spec.VolumeSnapshotClassName); ok {
		return class.Pool()
	}
	return groupPool(s, objects)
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

func (n *Node) dropSnapshot(objects store.Objects, s *snapshot.VolumeSnapshot, erase bool) string {
	if !erase {
		return fmt.Sprintf("kept; to erase it, run: berth delete volumesnapshot %s -n %s --yes", s.Name, s.Namespace)
	}
	markForErasure(objects, s)
	switch other := holderOf(snapshotName(s), objects); {
	case !s.Status.ReadyToUse:
		return "deleted"
	case other != nil:
		return "deleted, and its data kept for VolumeSnapshot " + other.Name
	case retainedSnapshot(s, objects):
		return fmt.Sprintf("deleted, and its data retained; to erase that, run: berth delete volume %s --yes", snapshotName(s))
	}
	return n.erasure(snapshotName(s))
}

func (n *Node) eraseSnapshot(ctx context.Context, s *snapshot.VolumeSnapshot, objects store.Objects) error {
	// Until it is ready, a name that the user gave may be anything's.
	own := s.Status.ReadyToUse || s.Spec.Source.VolumeSnapshotContentName == ""
	if own && !retainedSnapshot(s, objects) && holderOf(snapshotName(s), objects) == nil {
		if err := n.agent.Volumes.Delete(ctx, snapshotName(s)); err != nil {
			return fmt.Errorf("erase snapshot %s: %w", s.Name, err)
		}
	}
	err := n.store.Edit(func(objects store.Objects) {
		objects.Delete(manifest.KeyOf(s))
		n.releaseSnapshots(objects, manifest.KeyOf(s))
	})
	if err == nil {
		_, err = renameSnapshots(ctx, n.agent.Engine, n.store.Snapshot())
	}
	return err
}

// releaseSnapshots keeps the snapshots of a name from returning to a new VolumeSnapshot.
func (n *Node) releaseSnapshots(objects store.Objects, key manifest.Key) {
	for _, v := range findUnclaimed(n.agent.View().Records(), objects)[key] {
		release(objects, v.Name)
	}
}

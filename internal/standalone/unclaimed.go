package standalone

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/backup"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/internal/standalone/store"
)

// unclaimed holds the volumes and snapshots that no stored object has, by the object
// that each one's record names. A new object of that name gets it back, so that a
// lost store never makes a name mean other data.
type unclaimed map[manifest.Key][]model.Volume

func findUnclaimed(volumes []model.Volume, objects store.Objects) unclaimed {
	held := map[string]bool{}
	for _, s := range store.List[*snapshot.VolumeSnapshot](objects) {
		held[s.Status.BoundVolumeSnapshotContentName] = true
	}
	found, find := unclaimed{}, finderOf(volumes)
	for _, v := range volumes {
		switch holder := boundClaim(v.Name, objects); {
		case v.State == model.VolumeDeleting || v.State == model.VolumeReserved && v.CopyOf != "" || v.Temporary():
		case v.Of != "":
			// A move's copy stands in for a volume that is missing, so that its claim does not get an empty one.
			if volume, missing := find(v.Of); (missing != nil || volume.Of != "") && !v.IsSnapshot() {
				found[ownerKey(v)] = append(found[ownerKey(v)], v)
			}
		case v.IsSnapshot() && (held[v.Name] || released(v.Name, objects)):
		case holder == nil || holder.Namespace != v.ClaimNamespace || holder.Name != v.ClaimName:
			found[ownerKey(v)] = append(found[ownerKey(v)], v)
		}
	}
	return found
}

// forgetUnclaimed has n.unclaimed worked out afresh, if anything asks for it.
func (n *Node) forgetUnclaimed() {
	n.unclaimed = sync.OnceValue(func() unclaimed { return findUnclaimed(n.agent.View().Records(), n.store.Snapshot()) })
}

// ownerKey returns the claim or VolumeSnapshot that a volume's record names.
func ownerKey(v model.Volume) manifest.Key {
	return sourceKey(placement.DataSource{Namespace: v.ClaimNamespace, Name: v.ClaimName, Snapshot: v.IsSnapshot()})
}

// boundClaim returns the claim that the store has bound to a volume, or nil.
func boundClaim(volume string, objects store.Objects) *corev1.ObjectReference {
	if persistent, ok := store.Get[*corev1.PersistentVolume](objects, "", volume); ok && persistent.Status.Phase != corev1.VolumeReleased {
		return persistent.Spec.ClaimRef
	}
	return nil
}

// released says that a volume's claim or VolumeSnapshot was deleted, and not lost.
// A new copy of that name is then meant to have new data.
func released(volume string, objects store.Objects) bool {
	persistent, ok := store.Get[*corev1.PersistentVolume](objects, "", volume)
	return ok && persistent.Status.Phase == corev1.VolumeReleased
}

func release(objects store.Objects, volume string) {
	objects.Put(&corev1.PersistentVolume{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "PersistentVolume"},
		ObjectMeta: metav1.ObjectMeta{Name: volume},
		Status:     corev1.PersistentVolumeStatus{Phase: corev1.VolumeReleased},
	})
}

// forSnapshot returns the snapshot that a VolumeSnapshot gets back, if any: the last that was taken under its name.
func (u unclaimed) forSnapshot(s *snapshot.VolumeSnapshot) (model.Volume, bool) {
	candidates := u[manifest.KeyOf(s)]
	if len(candidates) == 0 || s.Spec.Source.VolumeSnapshotContentName != "" {
		return model.Volume{}, false
	}
	return slices.MaxFunc(candidates, func(a, b model.Volume) int { return a.SnapshotTime.Compare(b.SnapshotTime) }), true
}

// forClaim returns the volume that an unbound claim gets back, or nil. It fails if
// one is kept for that name, and may not be the one that is meant.
func (u unclaimed) forClaim(claim *corev1.PersistentVolumeClaim, objects store.Objects, find volumeFinder) (*model.Volume, error) {
	candidates := u[manifest.KeyOf(claim)]
	if i := slices.IndexFunc(candidates, func(v model.Volume) bool { return v.Name == newVolumeName(claim) }); i >= 0 {
		return &candidates[i], nil
	}
	if len(candidates) == 0 {
		return nil, nil
	}
	v := &candidates[0]
	if i := slices.IndexFunc(candidates, func(v model.Volume) bool { return v.Of != "" }); i >= 0 {
		return nil, fmt.Errorf("a move has left %s, a copy of the volume of claim %q; run berth volume keep or berth volume discard on it", candidates[i].Name, claim.Name)
	}
	if len(candidates) > 1 {
		return nil, fmt.Errorf("volumes %s and %s are both kept for claim %q; choose one with spec.volumeName", v.Name, candidates[1].Name, claim.Name)
	}
	if holder := boundClaim(v.Name, objects); holder != nil {
		return nil, fmt.Errorf("volume %s is recorded for claim %q, and bound to claim %s/%s; berth check says more", v.Name, claim.Name, holder.Namespace, holder.Name)
	}
	if source, _ := placement.DataSourceOf(claim); source != nil && (released(v.Name, objects) || !mayBeCopyOf(*v, *source, objects, find)) {
		return nil, fmt.Errorf("claim %q has a data source, and volume %s is kept for a claim of that name; "+
			"remove the data source to get it back, or run: berth delete volume %[2]s --yes", claim.Name, v.Name)
	}
	return v, nil
}

// mayBeCopyOf gives a copy whose source has gone the benefit of the doubt.
func mayBeCopyOf(v model.Volume, source placement.DataSource, objects store.Objects, find volumeFinder) bool {
	if from, restored := backup.ParseSource(v.CopyOf); restored || source.Backup {
		b, known := objects.At(sourceKey(source)).(*v1alpha1.Backup)
		return restored && source.Backup && (!known || cmp.Or(b.Spec.ID, b.Status.ID) == from.ID)
	}
	origin, err := find(v.CopyOf)
	return v.CopyOf != "" && (err != nil || ownerKey(origin) == sourceKey(source))
}

// newVolumeName is that of the volume which is made for a claim or VolumeSnapshot.
func newVolumeName(object manifest.Object) string {
	if _, ok := object.(*snapshot.VolumeSnapshot); ok {
		return "snapshot-" + string(object.GetUID())
	}
	return "pvc-" + string(object.GetUID())
}

// volumeNameOf also covers an unbound claim, which has a volume if its binding was interrupted or lost.
func volumeNameOf(claim *corev1.PersistentVolumeClaim) string {
	return cmp.Or(claim.Spec.VolumeName, newVolumeName(claim))
}

// namesVolume says whether a claim asks for an existing volume, and does not have it yet.
// No such claim is ever stored.
func namesVolume(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Spec.VolumeName != "" && claim.Status.Phase != corev1.ClaimBound
}

// namedVolume returns the volume that a claim names, or why it cannot have it.
func (m Machine) namedVolume(claim *corev1.PersistentVolumeClaim, objects store.Objects, find volumeFinder) (model.Volume, error) {
	name := claim.Spec.VolumeName
	v, err := find(name)
	if err != nil || v.State == model.VolumeReserved || v.State == model.VolumeDeleting {
		return v, fmt.Errorf("this machine has no volume %q; apply its Pool too, or remove volumeName to start with an empty volume", name)
	}
	if v.Of != "" {
		return v, fmt.Errorf("%s is a copy that a move has made of volume %s; see berth volume keep", name, v.Of)
	}
	if v.IsSnapshot() {
		return v, fmt.Errorf("volume %s is a snapshot; restore it through a VolumeSnapshot and dataSource", name)
	}
	for _, other := range store.List[*corev1.PersistentVolumeClaim](objects) {
		if other.Spec.VolumeName == name && manifest.KeyOf(other) != manifest.KeyOf(claim) {
			return v, fmt.Errorf("volume %s belongs to claim %s/%s", name, other.Namespace, other.Name)
		}
	}
	demand, _, err := m.demandOf(withoutSource(claim), objects, find)
	switch {
	case err != nil:
		return v, err
	case (demand.FSType == "") != (v.FSType == ""):
		return v, fmt.Errorf("volume %s has the other volumeMode", name)
	case demand.Encrypted != v.Encrypted:
		return v, fmt.Errorf("volume %s and StorageClass %q differ in encryption", name, demand.Class)
	case !demand.Accepts(v.SizeBytes):
		return v, fmt.Errorf("volume %s has %s; ask for that, and grow the claim once it is bound", name, units.Exact(v.SizeBytes))
	}
	return v, nil
}

func withoutSource(claim *corev1.PersistentVolumeClaim) *corev1.PersistentVolumeClaim {
	plain := *claim
	plain.Spec.DataSource, plain.Spec.DataSourceRef = nil, nil
	// Its volume has data, and so may be read-only.
	plain.Spec.AccessModes = slices.DeleteFunc(slices.Clone(claim.Spec.AccessModes), func(mode corev1.PersistentVolumeAccessMode) bool { return mode == corev1.ReadOnlyMany })
	return &plain
}

// storeBound stores objects, with the claims among them bound to the volumes that they
// name. The records change first, so that none ever names a claim that has lost its volume to another.
func (n *Node) storeBound(ctx context.Context, changed []manifest.Object, all store.Objects) (err error) {
	var before []model.Volume
	defer func() {
		if err != nil {
			for _, v := range before {
				err = errors.Join(err, n.agent.Volumes.Rebind(context.WithoutCancel(ctx), v.Name, v.Binding()))
			}
		}
	}()
	var next []manifest.Object
	for _, object := range changed {
		claim, ok := object.(*corev1.PersistentVolumeClaim)
		if ok && !namesVolume(claim) {
			next = append(next, followModes(claim, all)...)
		}
		if !ok || !namesVolume(claim) {
			next = append(next, object)
			continue
		}
		v, err := n.agent.Volumes.Get(claim.Spec.VolumeName)
		if err != nil {
			return err
		}
		before = append(before, v)
		bound, err := n.takeUp(ctx, claim, v, all)
		if err != nil {
			return err
		}
		next = append(next, bound...)
	}
	return n.put(next...)
}

// followModes returns a claim's PersistentVolume if that must get other access modes, as an imported claim may. A kubelet goes by those.
func followModes(claim *corev1.PersistentVolumeClaim, all store.Objects) []manifest.Object {
	pv, bound := store.Get[*corev1.PersistentVolume](all, "", claim.Spec.VolumeName)
	if !bound || pv.Spec.ClaimRef == nil || pv.Spec.ClaimRef.UID != claim.UID || slices.Equal(pv.Spec.AccessModes, claim.Spec.AccessModes) {
		return nil
	}
	pv = pv.DeepCopy()
	pv.Spec.AccessModes, claim.Status.AccessModes = claim.Spec.AccessModes, claim.Spec.AccessModes
	return []manifest.Object{pv}
}

// takeUp makes a volume's record name a claim, and returns the objects that bind the two.
func (n *Node) takeUp(ctx context.Context, claim *corev1.PersistentVolumeClaim, v model.Volume, all store.Objects) ([]manifest.Object, error) {
	class, err := n.classOf(claim, all)
	if err != nil {
		return nil, err
	}
	user := usersAmong(store.List[*corev1.Pod](n.store.Snapshot()), n.dormant)[ownerKey(v)]
	if user != nil && ownerKey(v) != manifest.KeyOf(claim) && all.At(ownerKey(v)) == nil {
		return nil, fmt.Errorf("pod %s may be using volume %s; delete the pod first", user.Name, v.Name)
	}
	// The new copy was made for the claim that the volume had.
	if err := n.checkStill(v.Name); err != nil && v.Binding() != (model.Binding{Namespace: claim.Namespace, Name: claim.Name, Class: class.Name}) {
		return nil, err
	}
	v.ClaimNamespace, v.ClaimName, v.Class = claim.Namespace, claim.Name, class.Name
	if err := n.agent.Volumes.Rebind(ctx, v.Name, v.Binding()); err != nil {
		return nil, err
	}
	claim, persistent := bindTo(claim, class, v)
	return []manifest.Object{claim, persistent}, nil
}

// checkRecord fails if the record of a claim's volume names another claim. The store is
// then out of date, or the ledger is, and the data may be the other's.
func (find volumeFinder) checkRecord(claim *corev1.PersistentVolumeClaim) error {
	if v, err := find(volumeNameOf(claim)); err == nil && ownerKey(v) != store.KeyFor[*corev1.PersistentVolumeClaim](claim.Namespace, claim.Name) {
		return fmt.Errorf("its volume %s is recorded for claim %s/%s", v.Name, v.ClaimNamespace, v.ClaimName)
	}
	return nil
}

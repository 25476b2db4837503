package standalone

import (
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/mountoption"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/standalone/workload"
)

// maxPods is what the bridge's subnet has addresses for.
const maxPods = 250

// Validate returns a *manifest.Error if the set cannot be applied over the stored objects.
func (m Machine) Validate(set *manifest.Set, stored store.Objects) error {
	if err := set.CheckReferences(m.withDefaults(stored).Lookup); err != nil {
		return err
	}
	var problems problems
	all := overlay(stored, set)
	for _, d := range set.Documents {
		errs := append(conflicts(d.Object, stored, all), badMountOptions(d.Object)...)
		if len(errs) == 0 && !m.Cgroups {
			errs = needsCgroups(d.Object)
		}
		problems.add(d.Locate(errs))
	}
	return problems.err()
}

func badMountOptions(object manifest.Object) field.ErrorList {
	if class, ok := object.(*storagev1.StorageClass); ok && class.Provisioner == v1alpha1.CSIDriverName {
		if err := mountoption.Check(class.MountOptions); err != nil {
			return field.ErrorList{field.Forbidden(field.NewPath("mountOptions"), err.Error())}
		}
	}
	return nil
}

func needsCgroups(object manifest.Object) field.ErrorList {
	pods, path := PodsOf(object), field.NewPath("spec")
	if len(pods) == 0 {
		return nil
	}
	if _, bare := object.(*corev1.Pod); !bare {
		path = path.Child("template", "spec")
	}
	return podspec.UnsupportedWithoutCgroups(&pods[0].Spec, path)
}

// overlay returns the stored objects with the set's on top. A bound claim or snapshot stays bound.
func overlay(stored store.Objects, set *manifest.Set) store.Objects {
	all := stored.With()
	for _, d := range set.Documents {
		object := d.Object
		switch old := all.At(manifest.KeyOf(object)).(type) {
		case *corev1.PersistentVolumeClaim, *snapshot.VolumeSnapshot:
			object, _ = merge(old, object)
		}
		all.Put(object)
	}
	return all
}

// conflicts says why an object cannot replace its stored version, or stand beside all the rest.
func conflicts(object manifest.Object, stored, all store.Objects) (errs field.ErrorList) {
	key, name := manifest.KeyOf(object), field.NewPath("metadata", "name")
	if old := stored.At(key); old != nil {
		errs = changeErrors(old, object)
	}
	if s, ok := object.(*snapshot.VolumeSnapshot); ok {
		if class, ok := store.Get[*snapshot.VolumeSnapshotClass](all, "", s.Spec.VolumeSnapshotClassName); ok && class.Driver != v1alpha1.CSIDriverName {
			problem := fmt.Sprintf("VolumeSnapshotClass %q has the driver %q, not %s", class.Name, class.Driver, v1alpha1.CSIDriverName)
			errs = append(errs, field.Forbidden(field.NewPath("spec", "volumeSnapshotClassName"), problem))
		}
	}
	if g, ok := object.(*snapshot.VolumeGroupSnapshot); ok {
		if class, ok := store.Get[*snapshot.VolumeGroupSnapshotClass](all, "", g.Spec.VolumeGroupSnapshotClassName); ok && class.Driver != v1alpha1.CSIDriverName {
			problem := fmt.Sprintf("VolumeGroupSnapshotClass %q has the driver %q, not %s", class.Name, class.Driver, v1alpha1.CSIDriverName)
			errs = append(errs, field.Forbidden(field.NewPath("spec", "volumeGroupSnapshotClassName"), problem))
		}
	}
	if !Runs(key.Kind) {
		return errs
	}
	if workload.Size(object) > maxPods {
		return append(errs, field.Forbidden(field.NewPath("spec"), fmt.Sprintf("one machine runs at most %d pods; ask for fewer", maxPods)))
	}
	rivals := all.OfKinds(workload.Kinds()...)
	if key.Kind != "Pod" {
		rivals = Running(all)
	}
	for _, other := range rivals.Keys() {
		if other != key && other.Namespace == key.Namespace && (workload.Names(key, other) || workload.Names(other, key)) &&
			metav1.GetControllerOf(all.At(other)) == nil {
			errs = append(errs, field.Forbidden(name, fmt.Sprintf("%s and %s would have a pod of the same name; rename one", key, other)))
		}
	}
	return errs
}

func changeErrors(old, next manifest.Object) field.ErrorList {
	was, isClaim := old.(*corev1.PersistentVolumeClaim)
	switch {
	case old.GetDeletionTimestamp() != nil && !Runs(manifest.KeyOf(old).Kind):
		return field.ErrorList{field.Forbidden(field.NewPath("metadata", "name"), "one of this name is being erased; apply it again once that is done")}
	case isClaim && was.Spec.VolumeName == "", unmade(old):
		return nil // It holds no data yet, so it can be corrected.
	}
	return manifest.ValidateUpdate(old, next)
}

// problems joins the located errors of several documents.
type problems []manifest.Problem

func (p *problems) add(err error) {
	if located, ok := errors.AsType[*manifest.Error](err); ok {
		*p = append(*p, located.Problems...)
	}
}

func (p problems) err() error {
	if len(p) == 0 {
		return nil
	}
	return &manifest.Error{Problems: p}
}

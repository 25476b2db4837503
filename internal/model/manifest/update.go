package manifest

import (
	"slices"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	resourceapi "k8s.io/api/resource/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/poolspec"
	"berth.io/berth/internal/model/snapshot"
)

// ValidateUpdate names the fields in which next may not differ from the stored
// object old, which has the same key. A Pod or Job may change freely: it is
// replaced. A claim that names no class keeps the one it was given.
func ValidateUpdate(old, next Object) field.ErrorList {
	selector := field.NewPath("spec", "selector")
	switch next := next.(type) {
	case *corev1.ConfigMap:
		old := old.(*corev1.ConfigMap)
		if ptr.Deref(old.Immutable, false) {
			return changed("the ConfigMap is immutable; delete it first, or use a new name",
				pair{field.NewPath("immutable"), old.Immutable, next.Immutable},
				pair{field.NewPath("data"), old.Data, next.Data},
				pair{field.NewPath("binaryData"), old.BinaryData, next.BinaryData})
		}
	case *corev1.Secret:
		return secretUpdate(old.(*corev1.Secret), next)
	case *corev1.PersistentVolumeClaim:
		return claimUpdate(old.(*corev1.PersistentVolumeClaim), &next.Spec)
	case *storagev1.StorageClass:
		old := old.(*storagev1.StorageClass)
		return changed(recreate,
			pair{field.NewPath("provisioner"), old.Provisioner, next.Provisioner},
			pair{field.NewPath("parameters"), old.Parameters, next.Parameters},
			pair{field.NewPath("reclaimPolicy"), old.ReclaimPolicy, next.ReclaimPolicy},
			pair{field.NewPath("volumeBindingMode"), old.VolumeBindingMode, next.VolumeBindingMode})
	case *snapshot.VolumeSnapshot:
		return changed("a snapshot is taken once; restore the field, or use a new name",
			pair{field.NewPath("spec", "source"), old.(*snapshot.VolumeSnapshot).Spec.Source, next.Spec.Source})
	case *snapshot.VolumeGroupSnapshot:
		return changed("a group of snapshots is taken once; restore the field, or use a new name",
			pair{field.NewPath("spec"), old.(*snapshot.VolumeGroupSnapshot).Spec, next.Spec})
	case *v1alpha1.Backup:
		return changed("a backup is taken once; restore the field, or use a new name", pair{field.NewPath("spec"), old.(*v1alpha1.Backup).Spec, next.Spec})
	case *resourceapi.ResourceClaim:
		const when = v1alpha1.AllocateAnnotation
		return changed(recreate, pair{field.NewPath("spec"), old.(*resourceapi.ResourceClaim).Spec, next.Spec},
			pair{field.NewPath("metadata", "annotations").Key(when), old.GetAnnotations()[when], next.Annotations[when]})
	case *nodev1.RuntimeClass:
		return changed(recreate, pair{field.NewPath("handler"), old.(*nodev1.RuntimeClass).Handler, next.Handler})
	case *v1alpha1.Pool:
		return poolspec.ValidateUpdate(old.(*v1alpha1.Pool), next)
	case *appsv1.Deployment:
		return changed(recreate, pair{selector, old.(*appsv1.Deployment).Spec.Selector, next.Spec.Selector})
	case *appsv1.ReplicaSet:
		return changed(recreate, pair{selector, old.(*appsv1.ReplicaSet).Spec.Selector, next.Spec.Selector})
	case *appsv1.DaemonSet:
		return changed(recreate, pair{selector, old.(*appsv1.DaemonSet).Spec.Selector, next.Spec.Selector})
	case *appsv1.StatefulSet:
		was, is, spec := old.(*appsv1.StatefulSet).Spec, next.Spec, field.NewPath("spec")
		return changed(recreate+", which keeps its claims",
			pair{selector, was.Selector, is.Selector},
			pair{spec.Child("serviceName"), was.ServiceName, is.ServiceName},
			pair{spec.Child("podManagementPolicy"), was.PodManagementPolicy, is.PodManagementPolicy},
			pair{spec.Child("volumeClaimTemplates"), was.VolumeClaimTemplates, is.VolumeClaimTemplates})
	}
	return nil
}

const recreate = "the field cannot change; restore it, or delete the object first"

// pair is a field before and after.
type pair struct {
	path      *field.Path
	old, next any
}

// changed never shows the values, which may be a Secret's.
func changed(advice string, pairs ...pair) (errs field.ErrorList) {
	for _, p := range pairs {
		if !equality.Semantic.DeepEqual(p.old, p.next) {
			errs = append(errs, field.Forbidden(p.path, advice))
		}
	}
	return errs
}

func secretUpdate(old, next *corev1.Secret) field.ErrorList {
	errs := changed(recreate, pair{field.NewPath("type"), old.Type, next.Type})
	if ptr.Deref(old.Immutable, false) {
		errs = append(errs, changed("the Secret is immutable; delete it first, or use a new name",
			pair{field.NewPath("immutable"), old.Immutable, next.Immutable},
			pair{field.NewPath("data"), old.Data, next.Data})...)
	}
	return errs
}

// ImportedAnnotation marks a claim that an import has made. No manifest has described it yet, so the first may differ in what an export does not say.
const ImportedAnnotation = "berth.io/imported"

func claimUpdate(stored *corev1.PersistentVolumeClaim, next *corev1.PersistentVolumeClaimSpec) field.ErrorList {
	old, spec := &stored.Spec, field.NewPath("spec")
	if stored.Annotations[ImportedAnnotation] != "" {
		old = old.DeepCopy()
		old.Resources = next.Resources
		// No pod could have a volume with such a mode.
		raw := ptr.Deref(old.VolumeMode, "") == corev1.PersistentVolumeBlock
		if !slices.Contains(next.AccessModes, corev1.ReadWriteMany) && (!raw || !slices.Contains(next.AccessModes, corev1.ReadOnlyMany)) {
			old.AccessModes = next.AccessModes
		}
	}
	pairs := []pair{
		{spec.Child("accessModes"), old.AccessModes, next.AccessModes},
		{spec.Child("volumeMode"), old.VolumeMode, next.VolumeMode},
		{spec.Child("resources", "limits"), old.Resources.Limits, next.Resources.Limits},
	}
	// Leaving it out changes no data, and frees the manifest of a source that is gone.
	if next.DataSource != nil || next.DataSourceRef != nil {
		pairs = append(pairs, pair{spec.Child("dataSource"), old.DataSource, next.DataSource}, pair{spec.Child("dataSourceRef"), old.DataSourceRef, next.DataSourceRef})
	}
	if next.VolumeName != "" {
		pairs = append(pairs, pair{spec.Child("volumeName"), old.VolumeName, next.VolumeName})
	}
	if ptr.Deref(next.StorageClassName, "") != "" {
		pairs = append(pairs, pair{spec.Child("storageClassName"), old.StorageClassName, next.StorageClassName})
	}
	// Deleting a claim erases its data, so that is never the advice.
	errs := changed("the field cannot change; restore it, or use a new claim", pairs...)
	was := old.Resources.Requests.Storage()
	if has := stored.Status.Capacity.Storage(); !has.IsZero() && has.Cmp(*was) < 0 {
		was = has // A growth that has not happened can be taken back.
	}
	if next.Resources.Requests.Storage().Cmp(*was) < 0 {
		errs = append(errs, field.Forbidden(spec.Child("resources", "requests").Key("storage"), "a claim cannot shrink; ask for at least "+was.String()))
	}
	return errs
}

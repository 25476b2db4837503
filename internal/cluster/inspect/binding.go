package inspect

import (
	"cmp"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
)

// Handle returns the name of a PersistentVolume's Volume, or "" if it is not berth's.
func Handle(pv *corev1.PersistentVolume) string {
	if pv.Spec.CSI == nil || pv.Spec.CSI.Driver != v1alpha1.CSIDriverName {
		return ""
	}
	return pv.Spec.CSI.VolumeHandle
}

// Bound says whether a claim has the PersistentVolume now.
func Bound(pv *corev1.PersistentVolume) bool {
	return pv.Status.Phase == corev1.VolumeBound && pv.Spec.ClaimRef != nil
}

// Rebound returns a copy of a Volume that names the claim which its
// PersistentVolumes give it to, or nil if it needs no change.
func Rebound(v *v1alpha1.Volume, persistent []*corev1.PersistentVolume) *v1alpha1.Volume {
	followed := v.Name
	if v.Spec.BoundBy != nil {
		followed = v.Spec.BoundBy.Name
	}
	candidates := slices.DeleteFunc(slices.Clone(persistent), func(pv *corev1.PersistentVolume) bool { return !Bound(pv) })
	if len(candidates) == 0 {
		// A released one names its last claim, unless another has taken the volume over since.
		candidates = slices.DeleteFunc(slices.Clone(persistent), func(pv *corev1.PersistentVolume) bool {
			return pv.Status.Phase != corev1.VolumeReleased || pv.Spec.ClaimRef == nil || v.Spec.BoundBy != nil && pv.Name != followed
		})
	} else if i := slices.IndexFunc(candidates, func(pv *corev1.PersistentVolume) bool { return pv.Name == followed }); i >= 0 {
		candidates = candidates[i : i+1]
	}
	if len(candidates) == 0 || v.Spec.Snapshot != nil {
		return nil
	}
	pv := newest(candidates, v.Name)
	to := model.Binding{Namespace: pv.Spec.ClaimRef.Namespace, Name: pv.Spec.ClaimRef.Name, Class: pv.Spec.StorageClassName}
	// What a node has recorded since outranks a claim that is gone.
	stale := !Bound(pv) && (!v.Spec.Published || Disputed(v) && !strings.HasPrefix(v.Status.Claim, to.Namespace+"/"))
	if stale || v.Spec.Published && pv.Name == followed && names(v, to) {
		return nil
	}
	return GivenTo(v, pv.Name, to)
}

// newest takes any object for newer than the original, since ages have only whole seconds.
func newest[T metav1.Object](objects []T, original string) T {
	later := func(object T) int {
		if object.GetName() == original {
			return 0
		}
		return 1
	}
	return slices.MaxFunc(objects, func(a, b T) int {
		return cmp.Or(a.GetCreationTimestamp().Compare(b.GetCreationTimestamp().Time), later(a)-later(b), cmp.Compare(a.GetName(), b.GetName()))
	})
}

// names says whether a Volume has that binding, and its node's record has it or has been told to.
func names(v *v1alpha1.Volume, to model.Binding) bool {
	return model.VolumeOf(v).Binding() == to && (Leads(v) || !Disputed(v))
}

// Leads says whether the node's record is to follow the Volume's spec.
func Leads(v *v1alpha1.Volume) bool {
	return v.Spec.BoundBy != nil && v.Spec.BoundBy.VolumeUID == v.UID
}

// Disputed says whether the node's record names another claim than the Volume does.
func Disputed(v *v1alpha1.Volume) bool {
	return v.Status.Claim != "" && v.Status.Claim != model.VolumeOf(v).Binding().String()
}

// GivenTo returns a copy of a Volume that the named object has given to a claim or VolumeSnapshot.
func GivenTo(v *v1alpha1.Volume, by string, to model.Binding) *v1alpha1.Volume {
	v = v.DeepCopy()
	v.Spec.BoundBy, v.Spec.Published = &v1alpha1.BoundBy{Name: by, VolumeUID: v.UID}, true
	if v.Spec.Snapshot != nil {
		v.Spec.Snapshot = &v1alpha1.SnapshotObject{Namespace: to.Namespace, Name: to.Name}
	} else {
		v.Spec.ClaimNamespace, v.Spec.ClaimName, v.Spec.Class = to.Namespace, to.Name, to.Class
	}
	return v
}

// AwaitsNode says whether a claim's volume has grown, and its status waits for the filesystem.
func AwaitsNode(claim *corev1.PersistentVolumeClaim) bool {
	if state := claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage]; state != "" {
		return state == corev1.PersistentVolumeClaimNodeResizePending || state == corev1.PersistentVolumeClaimNodeResizeInProgress
	}
	return slices.ContainsFunc(claim.Status.Conditions, func(c corev1.PersistentVolumeClaimCondition) bool {
		return c.Type == corev1.PersistentVolumeClaimFileSystemResizePending
	})
}

// GrownStatus returns the patch of a claim's status that ends a deferred growth, as
// a kubelet's does. It returns nil unless the node has said that the filesystem has grown.
func GrownStatus(claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume, v *v1alpha1.Volume) map[string]any {
	size := pv.Spec.Capacity.Storage()
	if !AwaitsNode(claim) || !Bound(pv) || pv.Spec.ClaimRef.UID != claim.UID ||
		size.Cmp(*claim.Status.AllocatedResources.Storage()) < 0 || v.Status.FilledBytes < size.Value() {
		return nil
	}
	conditions := slices.DeleteFunc(slices.Clone(claim.Status.Conditions), func(c corev1.PersistentVolumeClaimCondition) bool {
		return slices.Contains([]corev1.PersistentVolumeClaimConditionType{
			corev1.PersistentVolumeClaimResizing, corev1.PersistentVolumeClaimFileSystemResizePending,
			corev1.PersistentVolumeClaimControllerResizeError, corev1.PersistentVolumeClaimNodeResizeError,
		}, c.Type)
	})
	return map[string]any{
		"metadata": map[string]any{"resourceVersion": claim.ResourceVersion},
		"status": map[string]any{
			"capacity": corev1.ResourceList{corev1.ResourceStorage: *size}, "conditions": conditions,
			"allocatedResourceStatuses": map[corev1.ResourceName]any{corev1.ResourceStorage: nil},
		},
	}
}

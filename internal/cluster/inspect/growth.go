package inspect

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
)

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

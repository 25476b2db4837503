// Package inspect lists a cluster's volumes and disks for people, in the
// terms that one node's listings use. It only reads.
package inspect

import (
	"cmp"
	"context"
	"slices"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
)

// Volume describes a Volume object.
func Volume(v *v1alpha1.Volume) model.Volume {
	out := model.Volume{
		Name: v.Name, ClaimNamespace: v.Spec.ClaimNamespace, ClaimName: v.Spec.ClaimName, Class: v.Spec.Class, Pool: v.Spec.Pool,
		Node: v.Spec.Node, SizeBytes: nodecapacity.Demand(v).Size(), UsedBytes: v.Status.UsedBytes, FSType: v.Spec.FSType, Disk: v.Status.Disk,
		State: model.VolumeState(cmp.Or(v.Status.Phase, v1alpha1.VolumePending)),
	}
	out.Encrypted, out.Limits, out.CopyOf, out.UnitBytes = v.Spec.Encrypted, v.Spec.Limits, v.Spec.Source, v.Status.UnitBytes
	if s := v.Spec.Snapshot; s != nil {
		out.ClaimNamespace, out.ClaimName, out.SnapshotTime = s.Namespace, s.Name, v.CreationTimestamp.UTC()
	}
	if v.Status.SnapshotTime != nil {
		out.SnapshotTime = v.Status.SnapshotTime.UTC()
	}
	if v.Status.Size != nil {
		out.SizeBytes = v.Status.Size.Value()
	}
	if ready := meta.FindStatusCondition(v.Status.Conditions, v1alpha1.ConditionReady); ready != nil && ready.Status != metav1.ConditionTrue {
		if out.Reason = ready.Message; v.Status.Phase == v1alpha1.VolumeReady {
			out.State = model.VolumeMissing
		}
	}
	switch {
	case v.Spec.Erase:
		out.State = model.VolumeDeleting
	case v.Spec.Forgotten:
		out.State = "Forgotten"
	}
	return out
}

// Volumes lists the cluster's volumes, by claim.
func Volumes(ctx context.Context, client *kube.Client) (volumes []model.Volume, _ error) {
	objects, err := client.Volumes.List(ctx)
	for _, v := range objects {
		volumes = append(volumes, Volume(v))
	}
	slices.SortStableFunc(volumes, func(a, b model.Volume) int {
		return cmp.Or(cmp.Compare(a.ClaimNamespace, b.ClaimNamespace), cmp.Compare(a.ClaimName, b.ClaimName))
	})
	return volumes, err
}

package nodecapacity

import (
	"errors"
	"iter"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
)

// Sources finds claims' data sources among Volumes, by the names of the claims
// and VolumeSnapshots that those were made for. That needs no snapshot CRD, and
// is only good for choosing a node: the provisioner says what is copied.
type Sources iter.Seq[*v1alpha1.Volume]

// Demand is placement.FromClaim. A copy whose source is not found is tied to no node.
func (s Sources) Demand(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass) (placement.Demand, error) {
	if claim.Spec.VolumeName == "" {
		if d, err := placement.FromClaim(claim, class, s.find); !errors.Is(err, placement.ErrSourcePending) {
			return d, err
		}
	}
	return placement.FromClaim(claim, class, nil)
}

// find takes the newest, since a retained volume may have had the name before.
func (s Sources) find(source placement.DataSource) (placement.Origin, error) {
	var newest *v1alpha1.Volume
	for v := range s {
		d := model.DemandOf(v)
		named := placement.DataSource{Namespace: d.ClaimNamespace, Name: d.ClaimName, Snapshot: d.Snapshot} == source
		if named && Holds(v) && (newest == nil || newest.CreationTimestamp.Before(&v.CreationTimestamp)) {
			newest = v
		}
	}
	if newest == nil || newest.Status.Size == nil {
		return placement.Origin{}, placement.ErrSourcePending
	}
	return model.VolumeOf(newest).Origin(), nil
}

// IsCopy says whether a claim has a data source.
func IsCopy(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Spec.DataSource != nil || claim.Spec.DataSourceRef != nil
}

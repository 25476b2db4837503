// Package nodecapacity turns a node's NodeStorage and Volumes into its capacity, with
// no gap and no double count, whichever of the two a reader has seen first. The
// controller, the scheduler and "berth why" all call it. It never does I/O.
package nodecapacity

import (
	"cmp"
	"errors"
	"iter"
	"slices"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
)

// NodeID returns a node's value for the topology key, which names its NodeStorage.
func NodeID(node metav1.Object) string {
	return cmp.Or(node.GetLabels()[v1alpha1.TopologyKey], node.GetName())
}

// Silence says why a node takes no new volume at all, or is empty if it does.
// A nil storage is a node that has no NodeStorage.
func Silence(storage *v1alpha1.NodeStorage) string {
	if storage != nil {
		if ready := meta.FindStatusCondition(storage.Status.Conditions, v1alpha1.ConditionReady); ready != nil {
			if ready.Status == metav1.ConditionTrue {
				return ""
			}
			return cmp.Or(ready.Message, "the node's berth agent is silent")
		}
	}
	return "no berth agent has reported from the node"
}

// SetReady sets a node's Ready condition. The jobs of a node that is not ready are no longer known to run.
func SetReady(status *v1alpha1.NodeStorageStatus, ready metav1.ConditionStatus, reason, message string) {
	meta.SetStatusCondition(&status.Conditions, metav1.Condition{Type: v1alpha1.ConditionReady, Status: ready, Reason: reason, Message: message})
	for i := 0; ready != metav1.ConditionTrue && i < len(status.Jobs); i++ {
		status.Jobs[i].State, status.Jobs[i].Reason, status.Jobs[i].BytesPerSecond = v1alpha1.JobUnknown, message, 0
	}
}

// Capacity returns what a node can still give: what its agent published, less those
// of the node's volumes that are Outstanding. Every pool of a silent node has a
// Problem, and a nil storage has no pools. It changes none of its arguments.
func Capacity(storage *v1alpha1.NodeStorage, volumes []*v1alpha1.Volume) placement.Node {
	if storage == nil {
		return placement.Node{}
	}
	node := placement.Node{ID: storage.Name}
	silence := Silence(storage)
	for _, published := range storage.Status.Pools {
		pool := poolOf(published)
		pool.Problem = cmp.Or(silence, pool.Problem)
		node.Pools = append(node.Pools, pool)
	}
	var unplaced []placement.Demand
	for _, v := range volumes {
		switch pool, _ := node.Pool(v.Spec.Pool); {
		case !Outstanding(storage, v):
		case v.Status.Disk == "" || pool.Kind == placement.LVM:
			unplaced = append(unplaced, model.DemandOf(v))
		default:
			for i := range node.Pools {
				node.Pools[i].Disks = slices.DeleteFunc(node.Pools[i].Disks, func(d placement.Disk) bool { return d.ID == v.Status.Disk })
			}
		}
	}
	return Subtract(node, unplaced)
}

// Subtract returns the capacity that is left once the demands are met. One that
// does not fit takes nothing, since the node's agent will refuse it.
func Subtract(node placement.Node, demands []placement.Demand) placement.Node {
	if len(demands) == 0 {
		return node
	}
	if plan, err := placement.Fit(node, placement.Request{Claims: demands}); err == nil {
		return plan.Left
	}
	for _, d := range slices.SortedFunc(slices.Values(demands), func(a, b placement.Demand) int { return cmp.Compare(a.Name, b.Name) }) {
		if plan, err := placement.Fit(node, placement.Request{Claims: []placement.Demand{d}}); err == nil {
			node = plan.Left
		}
	}
	return node
}

// Holds says whether a Volume has space on its node, or is about to get some.
func Holds(v *v1alpha1.Volume) bool {
	switch v.Status.Phase {
	case "", v1alpha1.VolumePending, v1alpha1.VolumeReady:
		return !v.Spec.Erase && !v.Spec.Forgotten
	}
	return false
}

// Outstanding says whether a Volume Holds space that its agent has not Counted.
// Capacity allows for a claim whose volume is either, so whoever has reserved for
// that claim must then stop subtracting it.
func Outstanding(storage *v1alpha1.NodeStorage, v *v1alpha1.Volume) bool {
	return Holds(v) && !Counted(storage, v.Name)
}

// VolumeName is the name that the provisioner gives a claim's volume.
func VolumeName(claim *corev1.PersistentVolumeClaim) string { return "pvc-" + string(claim.UID) }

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

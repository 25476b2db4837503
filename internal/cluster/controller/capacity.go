package controller

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/placement"
)

const (
	// driverLabel marks the CSIStorageCapacity objects that are berth's.
	driverLabel = "csi.storage.k8s.io/drivername"
	// capacityDelay merges a burst of changes on a node into one write.
	capacityDelay = 250 * time.Millisecond
)

func nodeOf(capacity *storagev1.CSIStorageCapacity) string {
	if capacity.NodeTopology == nil {
		return ""
	}
	return capacity.NodeTopology.MatchLabels[v1alpha1.TopologyKey]
}

// publishCapacity makes a node's CSIStorageCapacity objects match its space.
func (c *controller) publishCapacity(ctx context.Context, id string) (err error) {
	wanted := c.capacitiesOf(id)
	for _, old := range c.capacities.Indexed(id) {
		next := wanted[old.Name]
		delete(wanted, old.Name)
		if next == nil {
			err = errors.Join(err, c.Client.Capacities.Delete(ctx, old))
		} else if !equality.Semantic.DeepEqual(old.Capacity, next.Capacity) || !equality.Semantic.DeepEqual(old.MaximumVolumeSize, next.MaximumVolumeSize) {
			next.ObjectMeta = old.ObjectMeta
			_, failed := c.Client.Capacities.Update(ctx, next)
			err = errors.Join(err, kube.IgnoreNotFound(failed))
		}
	}
	for _, next := range wanted {
		if _, failed := c.Client.Capacities.Create(ctx, next); !apierrors.IsAlreadyExists(failed) {
			err = errors.Join(err, failed)
		}
	}
	return err
}

// capacitiesOf returns, by name, an object for each class that waits for a pod
// and whose pool the node has. With none, a scheduler takes it to have no space.
func (c *controller) capacitiesOf(id string) map[string]*storagev1.CSIStorageCapacity {
	if !c.Capacity {
		return nil
	}
	capacities, capacity := map[string]*storagev1.CSIStorageCapacity{}, c.capacity(id)
	for _, class := range c.classes.List() {
		if class.Provisioner != v1alpha1.CSIDriverName || !waitsForPod(class) {
			continue
		}
		demand, err := placement.FromParameters(class.Parameters, false, "")
		pool, exists := capacity.Pool(demand.Pool)
		if err != nil || !exists {
			continue
		}
		name := fmt.Sprintf("berth-%.12x", sha256.Sum256([]byte(id+"/"+class.Name)))
		capacities[name] = &storagev1.CSIStorageCapacity{
			ObjectMeta:        metav1.ObjectMeta{Namespace: c.Namespace, Name: name, Labels: map[string]string{driverLabel: v1alpha1.CSIDriverName}},
			NodeTopology:      &metav1.LabelSelector{MatchLabels: map[string]string{v1alpha1.TopologyKey: id}},
			StorageClassName:  class.Name,
			Capacity:          resource.NewQuantity(pool.FreeBytes(), resource.BinarySI),
			MaximumVolumeSize: resource.NewQuantity(pool.LargestBytes(), resource.BinarySI),
		}
	}
	return capacities
}

package controller

import (
	"context"
	"fmt"
	"slices"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
)

// reportPatience is how long a node gets to describe a volume that has lost its Volume.
const reportPatience = 10 * time.Second

// Delete returns once an agent has said that the volume is erased, or every node's
// report shows that there is none. A Volume that is merely gone proves nothing.
func (c volumes) Delete(ctx context.Context, name string, snapshot bool) error {
	if name != objectName(name) {
		return nil
	}
	c.deleting.Store(name, true)
	defer c.leftovers.Add(name)
	defer c.deleting.Delete(name)
	for answered := false; ; answered = true {
		v, err := c.requestErasure(ctx, name, snapshot)
		switch {
		case apierrors.IsConflict(err), apierrors.IsAlreadyExists(err):
			continue
		case err != nil || v == nil || v.Status.Phase == v1alpha1.VolumeErased:
			return unavailable(err)
		case answered && reason(v) == v1alpha1.ReasonInUse:
			return status.Errorf(codes.FailedPrecondition, "node %q: %s", v.Spec.Node, cause(v))
		case answered && reason(v) == v1alpha1.ReasonEraseFailed:
			return status.Errorf(codes.Unavailable, "node %q: %s", v.Spec.Node, cause(v))
		}
		if err := c.awaitErasure(ctx, v); err != nil {
			return fmt.Errorf("the agent of node %q has not erased the volume yet: %w", v.Spec.Node, err)
		}
	}
}

// awaitErasure returns when the cache shows anything that may be an answer.
func (c volumes) awaitErasure(ctx context.Context, v *v1alpha1.Volume) error {
	same := func(now *v1alpha1.Volume) bool { return now != nil && now.UID == v.UID }
	brief, cancel := context.WithTimeout(ctx, cachePatience)
	defer cancel()
	if _, err := c.volumes.Await(brief, v.Name, same); err != nil {
		return ctx.Err()
	}
	_, err := c.volumes.Await(ctx, v.Name, func(now *v1alpha1.Volume) bool {
		return !same(now) || now.Spec.Forgotten || now.Spec.Erase && (now.Status.Phase == v1alpha1.VolumeErased ||
			now.ResourceVersion != v.ResourceVersion && (reason(now) == v1alpha1.ReasonInUse || reason(now) == v1alpha1.ReasonEraseFailed))
	})
	return err
}

// requestErasure asks for a volume to be erased, and returns its Volume, which it makes if that is
// missing. It returns nil if there is nothing to erase, as when an operator has forgotten the volume.
func (c volumes) requestErasure(ctx context.Context, name string, snapshot bool) (*v1alpha1.Volume, error) {
	v, err := c.Client.Volumes.Find(ctx, name)
	write := c.Client.Volumes.Update
	if v == nil && err == nil {
		write = c.Client.Volumes.Create
		v, err = c.recall(ctx, name, snapshot)
	}
	if err != nil || v == nil || v.Spec.Forgotten || (v.Spec.Snapshot != nil) != snapshot {
		return nil, err
	}
	if v.Spec.Erase {
		return v, nil
	}
	if v.Spec.Move != "" {
		return nil, errMoving(name)
	}
	check := c.checkUnbound
	if snapshot {
		check = c.checkSnapshotUnbound
	}
	if err := check(ctx, v); err != nil {
		return nil, err
	}
	v.Spec.Erase = true
	return write(ctx, v)
}

// checkUnbound refuses to erase a volume that another PersistentVolume has taken over.
// One that has handed it on, and is only left behind, keeps nothing.
func (c volumes) checkUnbound(ctx context.Context, v *v1alpha1.Volume) error {
	name := v.Name
	keeps := func(pv *corev1.PersistentVolume) bool {
		if pv == nil || pv.DeletionTimestamp != nil {
			return pv != nil && inspect.Bound(pv)
		}
		return !released(pv) || pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain && v.Spec.BoundBy != nil && v.Spec.BoundBy.Name == pv.Name
	}
	for _, seen := range c.persistent.Indexed(name) {
		if !keeps(seen) {
			continue
		}
		pv, err := c.Client.PersistentVolumes.Find(ctx, seen.Name)
		if err != nil {
			return err
		}
		if keeps(pv) {
			return status.Errorf(codes.FailedPrecondition, "volume %q is kept, because PersistentVolume %s is %s and refers to it", name, pv.Name, pv.Status.Phase)
		}
	}
	return nil
}

// checkSnapshotUnbound refuses to erase a snapshot that another VolumeSnapshot has.
func (c volumes) checkSnapshotUnbound(ctx context.Context, v *v1alpha1.Volume) error {
	name := v.Name
	contents, err := inspect.Contents(ctx, c.Client, name) // No cache will do before an erasure.
	if err == nil {
		contents, err = c.withoutDeletedGroups(ctx, contents)
	}
	if err != nil {
		return err
	}
	for _, content := range contents {
		ref := content.Spec.VolumeSnapshotRef
		if ref.UID == "" || inspect.Released(content) {
			continue
		}
		holder, err := c.Client.Snapshots.In(ref.Namespace).Find(ctx, ref.Name)
		if err != nil {
			return err
		}
		if holder != nil && holder.UID == ref.UID {
			return status.Errorf(codes.FailedPrecondition, "snapshot %q is kept, because VolumeSnapshot %s/%s refers to it", name, ref.Namespace, ref.Name)
		}
	}
	return nil
}

func released(pv *corev1.PersistentVolume) bool {
	return pv.Status.Phase == corev1.VolumeReleased || pv.Status.Phase == corev1.VolumeFailed
}

// recall describes a volume that has no Volume. It returns nil if no node can have it.
func (c volumes) recall(ctx context.Context, name string, snapshot bool) (*v1alpha1.Volume, error) {
	if !snapshot {
		// Its node is asked even if it has not reported the volume: it may be down, or have lost its ledger.
		for _, seen := range c.persistent.Indexed(name) {
			pv, err := c.Client.PersistentVolumes.Find(ctx, seen.Name)
			if err != nil {
				return nil, err
			}
			if v := describedBy(pv); v != nil {
				return v, nil
			}
		}
	}
	v, err := c.orphan(ctx, name)
	if v != nil || err != nil {
		return v, err
	}
	for _, node := range c.nodes.List() {
		id := node.Labels[v1alpha1.TopologyKey]
		if storage := c.storages.Get(id); id != "" && !reported(storage) {
			return nil, status.Errorf(codes.Unavailable, "%q has no Volume, and may be on node %q, which has not reported its volumes", name, id)
		}
	}
	return nil, nil
}

// reported says whether a NodeStorage has ever listed its node's volumes.
func reported(storage *v1alpha1.NodeStorage) bool {
	return storage != nil && (storage.Status.BootID != "" || nodecapacity.Silence(storage) == "")
}

// describedBy returns a Volume that is fit only to be erased, or nil if the PersistentVolume names no node and pool.
func describedBy(pv *corev1.PersistentVolume) *v1alpha1.Volume {
	if pv == nil || inspect.Handle(pv) == "" {
		return nil
	}
	node, pool := model.NodeOf(pv), pv.Spec.CSI.VolumeAttributes[v1alpha1.PoolParameter]
	if node == "" || pool == "" {
		return nil
	}
	v := &v1alpha1.Volume{ObjectMeta: metav1.ObjectMeta{Name: inspect.Handle(pv)}, Spec: v1alpha1.VolumeSpec{
		Node: node, Pool: pool, Bytes: pv.Spec.Capacity.Storage().Value(), Class: pv.Spec.StorageClassName, Published: true,
	}}
	if ref := pv.Spec.ClaimRef; ref != nil {
		v.Spec.ClaimNamespace, v.Spec.ClaimName = ref.Namespace, ref.Name
	}
	return v
}

// orphan returns the Volume that one of the nodes' orphans should have, or nil if no node reports that name.
func (c *controller) orphan(ctx context.Context, name string) (*v1alpha1.Volume, error) {
	ctx, cancel := context.WithTimeout(ctx, reportPatience)
	defer cancel()
	index := func(node *v1alpha1.NodeStorage) int {
		return slices.IndexFunc(node.Status.Orphans, func(o v1alpha1.Orphan) bool { return o.Name == name })
	}
	for _, seen := range c.storages.List() {
		node, err := c.storages.Await(ctx, seen.Name, func(now *v1alpha1.NodeStorage) bool { return !nodecapacity.Counted(now, name) || index(now) >= 0 })
		if err != nil {
			return nil, status.Errorf(codes.Unavailable, "%q has no Volume, and node %q, which has it, has not described it yet", name, seen.Name)
		}
		if nodecapacity.Counted(node, name) {
			return model.Adopted(node, node.Status.Orphans[index(node)]), nil
		}
	}
	return nil, nil
}

package controller

import (
	"context"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/cluster/mover"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/snapshot"
)

// snapshotAPIPoll is how often a cluster that has no snapshot CRDs is asked again.
const snapshotAPIPoll = 10 * time.Second

func (c *controller) persistentChanged(old, current *corev1.PersistentVolume) {
	if handle := inspect.Handle(kube.Either(old, current)); handle != "" {
		c.bindingWork.Add(handle)
		c.leftovers.Add(handle)
		c.mover.ClaimChanged(handle)
	}
}

// followContents fills the cache of VolumeSnapshotContents once the cluster has that kind.
func (c *controller) followContents(ctx context.Context, tasks *sync.WaitGroup) {
	if wait.PollUntilContextCancel(ctx, snapshotAPIPoll, true, func(ctx context.Context) (bool, error) {
		_, err := c.Client.SnapshotContents.Labelled(inspect.RefusedLabel).List(ctx)
		return err == nil, nil
	}) != nil {
		return
	}
	contents := c.Client.SnapshotContents.Cache(kube.CacheOptions[*snapshot.VolumeSnapshotContent]{
		Index: func(content *snapshot.VolumeSnapshotContent) []string {
			return []string{inspect.SnapshotHandle(content)}
		},
		OnChange: func(old, current *snapshot.VolumeSnapshotContent) {
			content := kube.Either(old, current)
			c.bindingWork.Add(inspect.SnapshotHandle(content))
			c.leftovers.Add(inspect.SnapshotPrefix + string(content.Spec.VolumeSnapshotRef.UID))
		},
	})
	if kube.Follow(ctx, tasks, contents) != nil {
		return
	}
	c.contents.Store(contents)
	for _, content := range contents.List() {
		c.bindingWork.Add(inspect.SnapshotHandle(content))
	}
}

// follow keeps a Volume naming whoever has it now, and its claim's size up to date. It also tends its rollback.
func (c *controller) follow(ctx context.Context, name string) error {
	v := c.volumes.Get(name)
	again, err := mover.Rollbacks{Client: c.Client, Storages: c.storages}.Tend(ctx, v)
	if again && err == nil {
		c.bindingWork.AddAfter(name, mover.RollbackPeriod)
	}
	if err != nil || v == nil || v.Spec.Erase || v.Spec.Forgotten {
		return err
	}
	persistent := c.persistent.Indexed(name)
	rebound := inspect.Rebound(v, persistent)
	if contents := c.contents.Load(); contents != nil && rebound == nil {
		rebound = inspect.ReboundSnapshot(v, contents.Indexed(name))
	}
	if rebound != nil {
		_, err = c.Client.Volumes.Update(ctx, rebound)
	}
	// The node grows a deferred filesystem when it next mounts it. Not every kubelet
	// then tells the claim, and until one does the resizer starts no other growth.
	for _, pv := range persistent {
		if !inspect.Bound(pv) {
			continue
		}
		if claim := c.claims.Get(pv.Spec.ClaimRef.Namespace + "/" + pv.Spec.ClaimRef.Name); claim != nil {
			if patch := inspect.GrownStatus(claim, pv, v); patch != nil {
				err = errors.Join(err, c.Client.Claims.Patch(ctx, claim, patch, "status"))
			}
		}
	}
	return kube.IgnoreNotFound(err)
}

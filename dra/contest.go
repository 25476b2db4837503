package dra

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/allocator"
)

// patience outlasts the delay with which a node reports who holds its disks.
const patience = 5 * time.Second

func ownResults(claim *resourceapi.ResourceClaim) []resourceapi.DeviceRequestAllocationResult {
	return slices.DeleteFunc(slices.Clone(allocator.Results(claim)), func(r resourceapi.DeviceRequestAllocationResult) bool {
		return r.Driver != v1alpha1.DRADriverName || r.AdminAccess != nil && *r.AdminAccess
	})
}

// nodesOf returns the nodes of a claim's devices. A pool has its node's name.
func nodesOf(claim *resourceapi.ResourceClaim) (nodes []string) {
	for _, result := range ownResults(claim) {
		nodes = append(nodes, result.Pool)
	}
	return slices.Compact(nodes)
}

// announceAllocations tells a node's agent which devices its other doors must leave alone.
func (c *Controller) announceAllocations(ctx context.Context, node string) error {
	k := c.caches.Load()
	var names []string
	for _, claim := range k.claims.Indexed(node) {
		for _, result := range ownResults(claim) {
			names = append(names, result.Device)
		}
	}
	slices.Sort(names)
	names = slices.Compact(names)
	for _, seen := range k.storages.Indexed(node) {
		if !slices.Equal(seen.Spec.Allocated, names) {
			storage := seen.DeepCopy()
			storage.Spec.Allocated = names
			if _, err := c.client.NodeStorages.Update(ctx, storage); kube.IgnoreNotFound(err) != nil { // The server ignores the trimmed status.
				return err
			}
		}
	}
	return nil
}

// settleContest takes its devices from a claim that cannot have one of them, and
// reports whether it is such a claim. A pod that a controller owns is evicted, so
// that its successor can go to any node. Any other gets new devices on its own.
func (c *Controller) settleContest(ctx context.Context, k *caches, claim *resourceapi.ResourceClaim) (lost bool, _ error) {
	var loss string
	for _, result := range ownResults(claim) {
		loss = cmp.Or(loss, k.loss(claim, result))
	}
	if loss == "" {
		c.troubles.Delete(claim.UID)
		return false, nil
	}
	// The node may be about to report that the claim has the device after all.
	if lasted, _ := c.notice(claim, loss); lasted < patience {
		c.claimWork.AddAfter(kube.Key(claim), patience-lasted)
		return true, nil
	}
	c.troubles.Delete(claim.UID)
	pods := k.boundPods(claim)
	c.warn(claim, pods, "DeviceLost", loss)
	for _, pod := range pods {
		if metav1.GetControllerOfNoCopy(pod) == nil {
			continue
		}
		if err := c.client.Evict(ctx, pod); err != nil {
			c.log.Warn("cannot evict a pod whose claim has lost its device", "pod", kube.Key(pod), "error", err)
		}
	}
	// Another driver may have prepared its part, which only the pod's end undoes.
	if len(ownResults(claim)) < len(allocator.Results(claim)) {
		return true, nil
	}
	return true, c.revoke(ctx, claim)
}

// loss says why a claim will never get one of its devices, or is empty. The ledger
// decides. Until it has, a claim of this controller yields to a scheduler's.
func (k *caches) loss(claim *resourceapi.ResourceClaim, result resourceapi.DeviceRequestAllocationResult) string {
	var disk v1alpha1.DiskStatus
	for _, storage := range k.storages.Indexed(result.Pool) {
		if i := slices.IndexFunc(storage.Status.Disks, func(d v1alpha1.DiskStatus) bool { return model.DiskID(d.ID).Short() == result.Device }); i >= 0 {
			disk = storage.Status.Disks[i]
		}
	}
	switch {
	case disk.HolderUID == claim.UID:
		return ""
	case disk.Door != v1alpha1.DoorDRA && (disk.Volume != "" || disk.HolderUID != ""):
		return fmt.Sprintf("device %s of node %s went to another through %s", result.Device, result.Pool, disk.Door)
	}
	for _, rival := range k.claims.Indexed(result.Pool) {
		shared := rival.UID != claim.UID && slices.ContainsFunc(ownResults(rival), func(r resourceapi.DeviceRequestAllocationResult) bool { return r.Device == result.Device })
		if shared && (disk.HolderUID == rival.UID || yields(claim, rival)) {
			return fmt.Sprintf("device %s of node %s was allocated to another claim too", result.Device, result.Pool)
		}
	}
	return ""
}

func yields(claim, rival *resourceapi.ResourceClaim) bool {
	if ours := slices.Contains(claim.Finalizers, finalizer); ours != slices.Contains(rival.Finalizers, finalizer) {
		return ours
	}
	return claim.UID > rival.UID
}

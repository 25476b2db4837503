package dra

import (
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/allocator"
)

// Kubernetes takes the devices from a claim that is reserved for nobody: a scheduler
// does when its pod fits only elsewhere. So a claim that keeps data between pods is
// reserved for itself.

// lasts says whether a claim keeps its devices between pods. A pod's own has no next pod.
func lasts(claim *resourceapi.ResourceClaim) bool {
	owner := metav1.GetControllerOfNoCopy(claim)
	return allocator.Immediate(claim) && claim.DeletionTimestamp == nil && (owner == nil || owner.Kind != "Pod")
}

// home returns the node that keeps data of a lasting claim, if any. Only that node
// knows to refuse the claim empty disks, should it have lost its allocation.
func (c *Controller) home(claim *resourceapi.ResourceClaim) string {
	k := c.caches.Load()
	if k == nil || !lasts(claim) {
		return ""
	}
	for _, storage := range k.storages.List() {
		if slices.ContainsFunc(storage.Status.Disks, func(d v1alpha1.DiskStatus) bool { return d.HolderUID == claim.UID }) {
			return storage.Status.NodeName
		}
	}
	return ""
}

func itself(claim *resourceapi.ResourceClaim) resourceapi.ResourceClaimConsumerReference {
	return resourceapi.ResourceClaimConsumerReference{APIGroup: resourceapi.GroupName, Resource: "resourceclaims", Name: claim.Name, UID: claim.UID}
}

// others returns whom a claim is reserved for, but itself.
func others(claim *resourceapi.ResourceClaim) []resourceapi.ResourceClaimConsumerReference {
	return slices.DeleteFunc(slices.Clone(claim.Status.ReservedFor), func(user resourceapi.ResourceClaimConsumerReference) bool { return user == itself(claim) })
}

// hold returns the reservation that an allocated claim should have on itself, if any.
func hold(claim *resourceapi.ResourceClaim) []resourceapi.ResourceClaimConsumerReference {
	if claim.Status.Allocation == nil || !lasts(claim) {
		return nil
	}
	return []resourceapi.ResourceClaimConsumerReference{itself(claim)}
}

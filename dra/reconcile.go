package dra

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/allocator"
	"berth.io/berth/internal/model/podspec"
)

// retryPeriod is how soon a claim that cannot be allocated is tried again, at least.
const retryPeriod = 2 * time.Second

// reconcile takes a claim one step on. Each write brings the claim back for the next.
func (c *Controller) reconcile(ctx context.Context, key string) error {
	k := c.caches.Load()
	claim := k.claims.Get(key)
	if claim == nil {
		return nil
	}
	pods := k.boundPods(claim)
	wanted := claim.DeletionTimestamp == nil && (len(pods) > 0 || allocator.Immediate(claim))
	marked := slices.Contains(claim.Finalizers, finalizer)
	if claim.Status.Allocation == nil && wanted && k.served(claim) {
		return c.serve(ctx, k, claim, pods)
	}
	switch lost, err := c.settleContest(ctx, k, claim); {
	case lost || err != nil:
		return err
	case !marked && hold(claim) != nil: // A scheduler got to it first.
		claim = claim.DeepCopy()
		claim.Finalizers = append(claim.Finalizers, finalizer)
		_, err = c.client.ResourceClaims.Update(ctx, claim)
		return kube.IgnoreNotFound(err)
	case !marked:
		return nil
	}
	users, err := c.users(ctx, k, claim, pods)
	switch {
	case err != nil:
		return err
	case !slices.Equal(users, claim.Status.ReservedFor):
		claim = claim.DeepCopy()
		claim.Status.ReservedFor = users
		_, err = c.client.ResourceClaims.UpdateStatus(ctx, claim)
		return kube.IgnoreNotFound(err)
	case len(users) == 0 && !wanted:
		return c.Deallocate(ctx, claim)
	}
	return nil
}

// boundPods returns the pods that have a node, and are yet to run or running with the claim.
func (k *caches) boundPods(claim *resourceapi.ResourceClaim) []*corev1.Pod {
	pods := slices.DeleteFunc(k.pods.Indexed(kube.Key(claim)), func(pod *corev1.Pod) bool {
		owner := metav1.GetControllerOfNoCopy(claim)
		return pod.Spec.NodeName == "" || pod.DeletionTimestamp != nil || podspec.Ended(pod) || owner != nil && owner.Kind == "Pod" && owner.UID != pod.UID
	})
	slices.SortFunc(pods, func(a, b *corev1.Pod) int { return strings.Compare(a.Name, b.Name) })
	return pods
}

// served says whether a claim is berth's to allocate: it asks to be, or each of its
// classes names berth's driver in a selector.
func (k *caches) served(claim *resourceapi.ResourceClaim) bool {
	names := slices.Collect(maps.Values(allocator.ClassNames(claim)))
	return allocator.Immediate(claim) || len(names) > 0 && !slices.ContainsFunc(names, func(name string) bool {
		class := k.classes.Get(name)
		return class == nil || !slices.ContainsFunc(class.Spec.Selectors, func(s resourceapi.DeviceSelector) bool {
			return s.CEL != nil && strings.Contains(s.CEL.Expression, v1alpha1.DRADriverName)
		})
	})
}

// serve allocates a claim, or says in an event why it cannot yet.
func (c *Controller) serve(ctx context.Context, k *caches, claim *resourceapi.ResourceClaim, pods []*corev1.Pod) error {
	began, node := time.Now(), ""
	own, err := c.GetClaimParameters(ctx, claim)
	if err == nil && len(pods) > 0 {
		node, err = pods[0].Spec.NodeName, c.checkPod(ctx, k, pods[0])
	}
	if err == nil {
		_, err = c.Allocate(ctx, claim, own, nil, nil, node)
	}
	if err == nil || ctx.Err() != nil || apierrors.IsConflict(err) {
		return err
	}
	// Searching must not take all of a worker's time.
	c.claimWork.AddAfter(kube.Key(claim), retryPeriod+10*time.Since(began))
	if _, news := c.notice(claim, err.Error()); news {
		c.warn(claim, pods, "AllocationFailed", err.Error())
	}
	return nil
}

// checkPod says why a pod's node cannot give it all its claims, so that it does not hold some while it waits.
func (c *Controller) checkPod(ctx context.Context, k *caches, pod *corev1.Pod) error {
	var claims []*ClaimAllocation
	for _, key := range slices.Compact(slices.Sorted(slices.Values(claimKeys(pod)))) {
		if claim := k.claims.Get(key); claim != nil && k.served(claim) {
			claims = append(claims, &ClaimAllocation{Claim: claim})
		}
	}
	node := pod.Spec.NodeName
	if err := c.UnsuitableNodes(ctx, pod, claims, []string{node}); err != nil || len(claims) == 0 || claims[0].Reasons[node] == "" {
		return err
	}
	return fmt.Errorf("on node %s, %s", node, claims[0].Reasons[node])
}

// users returns whom a claim should be reserved for: those that it is, less the
// pods that have ended, and the pods on its node that no scheduler will reserve it for.
func (c *Controller) users(ctx context.Context, k *caches, claim *resourceapi.ResourceClaim, pods []*corev1.Pod) (users []resourceapi.ResourceClaimConsumerReference, err error) {
	users = hold(claim)
	for _, user := range others(claim) {
		if user.Resource == "pods" {
			pod := k.pods.Get(claim.Namespace + "/" + user.Name)
			if pod == nil || pod.UID != user.UID {
				// The cache may not show a new pod yet.
				if pod, err = c.client.Pods.In(claim.Namespace).Find(ctx, user.Name); err != nil {
					return nil, err
				}
			}
			if pod == nil || pod.UID != user.UID || podspec.Ended(pod) {
				continue
			}
		}
		users = append(users, user)
	}
	if claim.Status.Allocation == nil || claim.DeletionTimestamp != nil {
		return users, nil
	}
	for _, pod := range pods {
		node := k.nodes.Get(pod.Spec.NodeName)
		if node != nil && reaches(claim.Status.Allocation, node) && !resourceclaim.IsReservedForPod(pod, claim, false) && len(users) < resourceapi.ResourceClaimReservedForMaxSize {
			users = append(users, resourceapi.ResourceClaimConsumerReference{Resource: "pods", Name: pod.Name, UID: pod.UID})
		}
	}
	return users, nil
}

type trouble struct {
	message string
	since   time.Time
}

// notice remembers a claim's trouble, and says for how long it has had the same.
func (c *Controller) notice(claim *resourceapi.ResourceClaim, message string) (lasted time.Duration, news bool) {
	if stored, ok := c.troubles.Load(claim.UID); ok && stored.(trouble).message == message {
		return time.Since(stored.(trouble).since), false
	}
	c.troubles.Store(claim.UID, trouble{message, time.Now()})
	return 0, true
}

// warn gives a claim and its pods an event.
func (c *Controller) warn(claim *resourceapi.ResourceClaim, pods []*corev1.Pod, reason, message string) {
	c.events.Event(claim, corev1.EventTypeWarning, reason, message)
	for _, pod := range pods {
		c.events.Event(pod, corev1.EventTypeWarning, reason, message)
	}
}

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

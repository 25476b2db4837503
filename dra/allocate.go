package dra

import (
	"context"
	"errors"
	"fmt"
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/resourceversion"
	"k8s.io/client-go/util/retry"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/allocator"
)

// finalizer marks the claims that this controller allocates, and so must deallocate.
const finalizer = v1alpha1.DRADriverName + "/allocation"

// Allocate gives a claim devices on the selected node, or on any if that is empty,
// and records them in its status. A claim that is allocated there already keeps
// what it has, even if a scheduler got to it first.
//
// The claim's parameters override the class's, and the result is fixed in the
// allocation. The class stands in for the cluster's of that name. Any of the three
// may be nil, and is then read from the cluster.
func (c *Controller) Allocate(ctx context.Context, claim *resourceapi.ResourceClaim, claimParameters ClaimParameters,
	class *resourceapi.DeviceClass, classParameters *v1alpha1.DeviceParameters, selectedNode string,
) (allocation *resourceapi.AllocationResult, _ error) {
	c.allocating.Lock()
	defer c.allocating.Unlock()
	err := retry.RetryOnConflict(retry.DefaultRetry, func() error {
		current, err := c.current(ctx, claim)
		if err != nil {
			return err
		} else if current == nil || current.DeletionTimestamp != nil {
			return fmt.Errorf("claim %q has been deleted", claim.Name)
		}
		request := ClaimAllocation{Claim: current, ClaimParameters: claimParameters, Class: class, ClassParameters: classParameters}
		if allocation, err = c.choose(ctx, request, selectedNode); err != nil || current.Status.Allocation != nil {
			return err
		}
		return c.record(ctx, current, allocation)
	})
	if err != nil {
		return nil, err
	}
	return allocation, nil
}

// current returns the server's copy of that very claim, or nil if it is gone.
func (c *Controller) current(ctx context.Context, claim *resourceapi.ResourceClaim) (*resourceapi.ResourceClaim, error) {
	current, err := c.client.ResourceClaims.In(claim.Namespace).Find(ctx, claim.Name)
	if current == nil || claim.UID != "" && current.UID != claim.UID {
		return nil, err
	}
	return current, nil
}

func (c *Controller) choose(ctx context.Context, request ClaimAllocation, selectedNode string) (*resourceapi.AllocationResult, error) {
	w, err := c.look(ctx)
	if err != nil {
		return nil, err
	}
	w.prefer(request.Class)
	claims, search, nodes := []*resourceapi.ResourceClaim{request.Claim}, w.allocator(), []string{selectedNode}
	if existing := request.Claim.Status.Allocation; existing != nil {
		if selectedNode != "" {
			_, err = w.fit(ctx, search, selectedNode, claims)
		}
		return existing, err
	}
	all, err := c.complete(ctx, request, w)
	if err != nil {
		return nil, err
	}
	switch home := c.home(request.Claim); {
	case home != "" && selectedNode != "" && selectedNode != home:
		return nil, fmt.Errorf("claim %q %w on node %s: its data is on node %s", request.Claim.Name, allocator.ErrNoFit, selectedNode, home)
	case home != "":
		nodes = []string{home}
	case selectedNode == "":
		nodes = w.nodes()
	}
	miss := fmt.Errorf("claim %q %w: no node publishes devices of %s", request.Claim.Name, allocator.ErrNoFit, v1alpha1.DRADriverName)
	for i, node := range nodes {
		switch results, err := w.fit(ctx, search, node, claims); {
		case err == nil:
			return &results[0], fixParameters(&results[0].Devices, all)
		case !errors.Is(err, allocator.ErrNoFit):
			return nil, err
		case len(nodes) == 1:
			miss = fmt.Errorf("on node %s, %w", node, err)
		case i == 0:
			miss = fmt.Errorf("none of %d nodes will do; on %s, %w", len(nodes), node, err)
		}
	}
	return nil, miss
}

// record adds the finalizer first, so that no allocation is ever without it. Each
// write fails if anyone else has changed the claim.
func (c *Controller) record(ctx context.Context, claim *resourceapi.ResourceClaim, allocation *resourceapi.AllocationResult) (err error) {
	if !slices.Contains(claim.Finalizers, finalizer) {
		claim.Finalizers = append(claim.Finalizers, finalizer)
		if claim, err = c.client.ResourceClaims.Update(ctx, claim); err != nil {
			return err
		}
	}
	failpoint.AllocateMarked.Reach()
	// A scheduler would add a missing time when it reserves the claim, which the server refuses.
	allocation.AllocationTimestamp = new(metav1.Now())
	claim.Status.Allocation = allocation
	claim.Status.ReservedFor = hold(claim)
	stored, err := c.client.ResourceClaims.UpdateStatus(ctx, claim)
	if err != nil {
		return err
	}
	failpoint.AllocateRecorded.Reach()
	if k := c.caches.Load(); k != nil {
		_, err = k.claims.Await(ctx, kube.Key(stored), func(seen *resourceapi.ResourceClaim) bool {
			if seen == nil {
				return true
			}
			order, err := resourceversion.CompareResourceVersion(seen.ResourceVersion, stored.ResourceVersion)
			return err != nil || order >= 0
		})
	}
	return err
}

// Deallocate gives a claim's devices back. It refuses one that is reserved for a
// pod. A claim that has no devices, or is gone, is no error.
func (c *Controller) Deallocate(ctx context.Context, claim *resourceapi.ResourceClaim) error {
	return retry.RetryOnConflict(retry.DefaultRetry, func() error {
		current, err := c.current(ctx, claim)
		if current == nil {
			return err
		}
		if users := others(current); len(users) > 0 {
			return fmt.Errorf("claim %q is still reserved for %s", claim.Name, users[0].Name)
		}
		return c.revoke(ctx, current)
	})
}

// revoke clears a claim's status and finalizer, unless it has changed since it was read.
func (c *Controller) revoke(ctx context.Context, claim *resourceapi.ResourceClaim) (err error) {
	if claim = claim.DeepCopy(); claim.Status.Allocation != nil {
		claim.Status = resourceapi.ResourceClaimStatus{}
		if claim, err = c.client.ResourceClaims.UpdateStatus(ctx, claim); err != nil {
			return kube.IgnoreNotFound(err)
		}
		failpoint.DeallocateRecorded.Reach()
	}
	if i := slices.Index(claim.Finalizers, finalizer); i >= 0 {
		claim.Finalizers = slices.Delete(claim.Finalizers, i, i+1)
		_, err = c.client.ResourceClaims.Update(ctx, claim)
	}
	return kube.IgnoreNotFound(err)
}

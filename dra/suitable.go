package dra

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/allocator"
)

// ClaimAllocation is one claim of a pod, and what UnsuitableNodes finds of it.
type ClaimAllocation struct {
	// Claim is required.
	Claim *resourceapi.ResourceClaim
	// ClaimParameters, Class and ClassParameters are as for Allocate.
	ClaimParameters ClaimParameters
	Class           *resourceapi.DeviceClass
	ClassParameters *v1alpha1.DeviceParameters

	// UnsuitableNodes is set to the nodes on which the pod cannot have all its
	// claims, in the order given, and Reasons to why, by node.
	UnsuitableNodes []string
	Reasons         map[string]string
}

// UnsuitableNodes finds the nodes that cannot give a pod all of these claims at
// once, and notes them in each. It changes nothing in the cluster. An error is
// a fault that no node would repair, such as bad parameters, or a failure to read.
func (c *Controller) UnsuitableNodes(ctx context.Context, pod *corev1.Pod, claims []*ClaimAllocation, potentialNodes []string) error {
	w, err := c.look(ctx)
	if err != nil {
		return err
	}
	var objects []*resourceapi.ResourceClaim
	for _, request := range claims {
		if pod != nil && request.Claim.Namespace != pod.Namespace {
			return fmt.Errorf("claim %q is not in the namespace of pod %q", request.Claim.Name, pod.Name)
		}
		if w.prefer(request.Class); request.Claim.Status.Allocation == nil {
			if _, err := c.complete(ctx, *request, w); err != nil {
				return err
			}
		}
		objects = append(objects, request.Claim)
	}
	var unsuitable []string
	reasons, search := map[string]string{}, w.allocator()
	for _, name := range potentialNodes {
		if _, err := w.fit(ctx, search, name, objects); errors.Is(err, allocator.ErrNoFit) {
			unsuitable, reasons[name] = append(unsuitable, name), err.Error()
		} else if err != nil {
			return err
		}
	}
	for _, request := range claims {
		request.UnsuitableNodes, request.Reasons = slices.Clone(unsuitable), maps.Clone(reasons)
	}
	return nil
}

// world is the cluster at one moment.
type world struct {
	classes []*resourceapi.DeviceClass
	slices  []*resourceapi.ResourceSlice
	claims  []*resourceapi.ResourceClaim
	node    func(name string) *corev1.Node
}

// look reads the caches, or the server if Run is not running.
func (c *Controller) look(ctx context.Context) (*world, error) {
	if k := c.caches.Load(); k != nil {
		return &world{k.classes.List(), k.slices.List(), k.claims.List(), k.nodes.Get}, nil
	}
	classes, err1 := c.client.DeviceClasses.List(ctx)
	published, err2 := c.client.ResourceSlices.List(ctx)
	nodes, err3 := c.client.Nodes.Map(ctx)
	claims, err4 := c.client.ResourceClaims.List(ctx)
	return &world{classes, published, claims, func(name string) *corev1.Node { return nodes[name] }}, cmp.Or(err1, err2, err3, err4)
}

// prefer lets a class, which may be nil, stand in for the cluster's of that name.
func (w *world) prefer(class *resourceapi.DeviceClass) {
	if class != nil {
		w.classes = slices.Insert(w.classes, 0, class)
	}
}

func (w *world) allocator() *allocator.Allocator { return allocator.New(w.classes, w.slices, w.claims) }

// fit returns allocations on a node for those of the claims that have none.
func (w *world) fit(ctx context.Context, search *allocator.Allocator, name string, claims []*resourceapi.ResourceClaim) ([]resourceapi.AllocationResult, error) {
	node := w.node(name)
	if node == nil {
		return nil, fmt.Errorf("a claim %w on node %q, which does not exist", allocator.ErrNoFit, name)
	}
	var pending []*resourceapi.ResourceClaim
	for _, claim := range claims {
		if claim.Status.Allocation == nil {
			pending = append(pending, claim)
		} else if !reaches(claim.Status.Allocation, node) {
			return nil, fmt.Errorf("claim %q %w here: it has devices on another node", claim.Name, allocator.ErrNoFit)
		}
	}
	return search.Allocate(ctx, node, pending)
}

func reaches(allocation *resourceapi.AllocationResult, node *corev1.Node) bool {
	if allocation.NodeSelector == nil {
		return true
	}
	matches, _ := nodeaffinity.NewLazyErrorNodeSelector(allocation.NodeSelector).Match(node) // The API server has validated the terms.
	return matches
}

// nodes returns those that publish berth's devices, by name.
func (w *world) nodes() (names []string) {
	for _, slice := range w.slices {
		if slice.Spec.Driver == v1alpha1.DRADriverName && slice.Spec.NodeName != nil {
			names = append(names, *slice.Spec.NodeName)
		}
	}
	slices.Sort(names)
	return slices.Compact(names)
}

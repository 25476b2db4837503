package standalone

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/driver/dra"
	"berth.io/berth/internal/kube/resourceslice"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/allocator"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/parameters"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/standalone/store"
)

// allocate fills in the allocations that the claims lack, all or none, from the
// devices and the stored ResourceSlices.
func (m Machine) allocate(ctx context.Context, claims []*resourceapi.ResourceClaim, devices []dra.Device, objects store.Objects) error {
	pending := slices.DeleteFunc(slices.Clone(claims), func(c *resourceapi.ResourceClaim) bool { return c.Status.Allocation != nil })
	if len(pending) == 0 {
		return nil
	}
	var offered []resourceapi.Device
	for _, d := range devices {
		if !d.Held && !d.Returning {
			offered = append(offered, d.Device)
		}
	}
	results, err := allocator.New(
		append(store.List[*resourceapi.DeviceClass](objects), allocator.BuiltInClasses()...),
		append(store.List[*resourceapi.ResourceSlice](objects), resourceslice.Plan(m.Name, nil, offered)...),
		store.List[*resourceapi.ResourceClaim](objects),
	).Allocate(ctx, m.node(), pending)
	if err != nil {
		return err
	}
	read := parameters.ConfigMaps(func(_ context.Context, namespace, name string) (*corev1.ConfigMap, error) {
		if object, ok := store.Get[*corev1.ConfigMap](objects, namespace, name); ok {
			return object, nil
		}
		return nil, errors.New("it does not exist")
	})
	for i, claim := range pending {
		claim.Status.Allocation = &results[i]
		for _, result := range results[i].Devices.Results {
			if _, err := read.Resolve(ctx, results[i].Devices.Config, claim.Namespace, result.Request); err != nil && result.Driver == v1alpha1.DRADriverName {
				return fmt.Errorf("claim %q, %w", claim.Name, err)
			}
		}
	}
	return nil
}

// reserveDevices allocates all of a pod's ResourceClaims or none, and reserves them for it.
func (n *Node) reserveDevices(ctx context.Context, pod *corev1.Pod, begun bool) error {
	objects := n.store.Snapshot()
	claims, err := resourceClaimsOf(pod, objects)
	if err != nil {
		return err
	}
	claims = slices.DeleteFunc(claims, func(c *resourceapi.ResourceClaim) bool { return resourceclaim.IsReservedForPod(pod, c, false) })
	if len(claims) == 0 {
		return nil
	}
	devices := n.agent.DRA.Devices()
	if begun {
		devices = n.regain(claims)
	}
	if err := n.allocate(ctx, claims, devices, objects); err != nil {
		return err
	}
	for _, claim := range claims {
		claim.Status.ReservedFor = append(claim.Status.ReservedFor, resourceapi.ResourceClaimConsumerReference{Resource: "pods", Name: pod.Name, UID: pod.UID})
	}
	if err := n.fitBeside(pod, claims); err != nil && !begun {
		return err
	}
	return n.putResourceClaims(claims)
}

// fitBeside says why the pod's volumes and disks by limit would not fit once the
// claims had their disks, so that a pod which must wait holds none.
func (n *Node) fitBeside(pod *corev1.Pod, claims []*resourceapi.ResourceClaim) error {
	objects, capacity := n.store.Snapshot(), n.agent.Capacity()
	for i := range capacity.Pools {
		capacity.Pools[i].Disks = slices.DeleteFunc(capacity.Pools[i].Disks, func(d placement.Disk) bool {
			return slices.ContainsFunc(claims, func(claim *resourceapi.ResourceClaim) bool {
				return slices.ContainsFunc(allocator.Results(claim), func(r resourceapi.DeviceRequestAllocationResult) bool {
					return r.Device == model.DiskID(d.ID).Short()
				})
			})
		})
	}
	p := placer{machine: n.Machine, objects: objects, find: n.agent.Volumes.Get, unclaimed: n.unclaimed(), needSources: true}
	request, err := p.podRequest(pod)
	if err == nil {
		_, err = placement.Fit(capacity, request)
	}
	return err
}

func (n *Node) putResourceClaims(claims []*resourceapi.ResourceClaim) error {
	defer n.setAllocated()
	return n.store.Edit(func(objects store.Objects) {
		for _, claim := range claims {
			objects.Put(claim)
		}
	})
}

// allocateImmediateClaims allocates the ResourceClaims that do not wait for a pod.
func (n *Node) allocateImmediateClaims(ctx context.Context) (err error) {
	for _, claim := range store.List[*resourceapi.ResourceClaim](n.store.Snapshot()) {
		if claim.Status.Allocation == nil && allocator.Immediate(claim) {
			claims := []*resourceapi.ResourceClaim{claim.DeepCopy()}
			failure := n.allocate(ctx, claims, n.agent.DRA.Devices(), n.store.Snapshot())
			if failure == nil {
				failure = n.putResourceClaims(claims)
			}
			err = errors.Join(err, failure)
		}
	}
	return err
}

// reallocateLostDisks finds other disks for the claims that lost one to another
// door before they could be prepared. A claim that must wait for that keeps its allocation.
func (n *Node) reallocateLostDisks(ctx context.Context) (err error) {
	taken := n.agent.View().TakenFromClaims()
	lost := func(r resourceapi.DeviceRequestAllocationResult) bool {
		return r.Driver == v1alpha1.DRADriverName && taken.Has(r.Device)
	}
	for _, claim := range store.List[*resourceapi.ResourceClaim](n.store.Snapshot()) {
		if !slices.ContainsFunc(allocator.Results(claim), lost) {
			continue
		}
		objects, claims := n.store.Snapshot().With(), []*resourceapi.ResourceClaim{claim.DeepCopy()}
		objects.Delete(manifest.KeyOf(claim))
		if claims[0].Status.Allocation = nil; n.allocate(ctx, claims, n.agent.DRA.Devices(), objects) == nil {
			err = errors.Join(err, n.putResourceClaims(claims))
		}
	}
	return err
}

// checkDevices says why a pod could not have its ResourceClaims even if every disk
// were free. Only a running agent knows its configured devices, so claims of other classes pass.
func (m Machine) checkDevices(ctx context.Context, pod *corev1.Pod, disks []dra.Device, objects store.Objects) error {
	claims, err := resourceClaimsOf(pod, objects)
	if err != nil || len(claims) == 0 {
		return err
	}
	claims = slices.DeleteFunc(claims, func(claim *resourceapi.ResourceClaim) bool {
		return slices.ContainsFunc(slices.Collect(maps.Values(allocator.ClassNames(claim))), func(class string) bool { return class != v1alpha1.DiskClass })
	})
	objects, disks = objects.With(), slices.Clone(disks)
	objects.Delete(objects.OfKinds("ResourceClaim").Keys()...)
	for i := range disks {
		disks[i].Held, disks[i].Returning = false, false
	}
	return m.allocate(ctx, claims, disks, objects)
}

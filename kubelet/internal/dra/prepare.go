package dra

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/dynamic-resource-allocation/resourceclaim"
	draapi "k8s.io/kubelet/pkg/apis/dra/v1"

	"berth.io/berth/internal/model/podspec"
)

// callTimeout is upstream's, which drivers are written for.
const callTimeout = 45 * time.Second

// Prepare has each of the pod's claims prepared. It asks the drivers every time,
// since what they set up does not outlast a reboot. Release follows, even after an error.
func (m *Manager) Prepare(ctx context.Context, pod *corev1.Pod) error {
	for _, reference := range pod.Spec.ResourceClaims {
		if err := m.prepare(ctx, pod, reference); err != nil {
			return fmt.Errorf("resource claim %q: %w", reference.Name, err)
		}
	}
	return m.prepareExtended(ctx, pod)
}

// find returns nil if the pod needs no claim for the reference.
func (m *Manager) find(ctx context.Context, pod *corev1.Pod, reference corev1.PodResourceClaim) (*resourceapi.ResourceClaim, error) {
	name, mustBeOwned, err := resourceclaim.Name(pod, &reference)
	if err != nil || name == nil {
		return nil, err
	}
	claim, err := m.config.Claims.ResourceClaim(ctx, pod.Namespace, *name)
	switch {
	case err != nil:
		return nil, err
	case claim.Status.Allocation == nil:
		return nil, errors.New("it is not allocated yet")
	case !resourceclaim.IsReservedForPod(pod, claim, false):
		return nil, errors.New("it is not reserved for the pod yet")
	case mustBeOwned:
		return claim, resourceclaim.IsForPod(pod, claim, false)
	}
	return claim, nil
}

func (m *Manager) prepare(ctx context.Context, pod *corev1.Pod, reference corev1.PodResourceClaim) error {
	claim, err := m.find(ctx, pod, reference)
	if err != nil || claim == nil {
		return err
	}
	unlock, err := m.claims.Lock(ctx, claim.UID)
	if err != nil {
		return err
	}
	defer unlock()
	u := use{Alias: reference.Name, Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID}
	if reference.Name == extendedAlias {
		u.Mappings = pod.Status.ExtendedResourceClaimStatus.RequestMappings
	}
	for _, result := range claim.Status.Allocation.Devices.Results {
		if !slices.Contains(u.Drivers, result.Driver) {
			// A driver that is never asked has nothing to undo, so its absence cannot keep the pod from ending.
			if _, err := m.client(result.Driver); err != nil {
				return err
			}
			u.Drivers = append(u.Drivers, result.Driver)
		}
	}
	if err := m.put(pod.UID, u); err != nil {
		return err
	}
	for _, name := range u.Drivers {
		devices, err := m.askToPrepare(ctx, name, u)
		if err != nil {
			return fmt.Errorf("driver %s: %w", name, err)
		}
		u.Devices = append(u.Devices, devices...)
	}
	return m.put(pod.UID, u)
}

func (m *Manager) put(pod types.UID, u use) error {
	uses := slices.Clone(m.usesOf(pod))
	i := slices.IndexFunc(uses, func(old use) bool { return old.Alias == u.Alias && old.UID == u.UID })
	if i < 0 {
		return m.record(pod, append(uses, u))
	}
	uses[i] = u
	return m.record(pod, uses)
}

func (u use) reference() []*draapi.Claim {
	return []*draapi.Claim{{Namespace: u.Namespace, Name: u.Name, Uid: string(u.UID)}}
}

func (m *Manager) askToPrepare(ctx context.Context, driver string, u use) (devices []device, _ error) {
	client, err := m.client(driver)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	reply, err := client.NodePrepareResources(ctx, &draapi.NodePrepareResourcesRequest{Claims: u.reference()})
	result, answered := reply.GetClaims()[string(u.UID)]
	for _, d := range result.GetDevices() {
		devices = append(devices, device{driver, d.GetPoolName(), d.GetDeviceName(), d.GetRequestNames(), d.GetCdiDeviceIds(), d.ShareId})
	}
	return devices, outcome(err, answered, result.GetError())
}

func outcome(err error, answered bool, failure string) error {
	switch {
	case err != nil:
		return err
	case !answered:
		return errors.New("its answer leaves the claim out")
	case failure != "":
		return errors.New(failure)
	}
	return nil
}

// Release has the claims of a pod whose containers have stopped unprepared, but
// for those that another pod uses.
func (m *Manager) Release(ctx context.Context, pod types.UID) error {
	for uses := m.usesOf(pod); len(uses) > 0; uses = uses[1:] {
		if err := m.release(ctx, pod, uses); err != nil {
			return fmt.Errorf("unprepare resource claim %q: %w", uses[0].Alias, err)
		}
	}
	return nil
}

// release ends the first of a pod's uses.
func (m *Manager) release(ctx context.Context, pod types.UID, uses []use) error {
	u := uses[0]
	unlock, err := m.claims.Lock(ctx, u.UID)
	if err != nil {
		return err
	}
	defer unlock()
	if !m.shared(pod, u.UID) {
		for _, name := range u.Drivers {
			if err := m.askToUnprepare(ctx, name, u); err != nil {
				return fmt.Errorf("driver %s: %w", name, err)
			}
		}
	}
	return m.record(pod, uses[1:])
}

func (m *Manager) shared(pod, claim types.UID) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	for other, uses := range m.pods {
		if other != pod && slices.ContainsFunc(uses, func(u use) bool { return u.UID == claim }) {
			return true
		}
	}
	return false
}

func (m *Manager) askToUnprepare(ctx context.Context, driver string, u use) error {
	client, err := m.client(driver)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	reply, err := client.NodeUnprepareResources(ctx, &draapi.NodeUnprepareResourcesRequest{Claims: u.reference()})
	result, answered := reply.GetClaims()[string(u.UID)]
	return outcome(err, answered, result.GetError())
}

// extendedAlias stands for the claim behind a pod's extended resources. No claim in a pod's spec can have this name.
const extendedAlias = "extended resources"

// prepareExtended prepares the claim that a scheduler made for the pod's extended
// resources. It fails for a DeviceClass that the pod asks for and has no claim for.
func (m *Manager) prepareExtended(ctx context.Context, pod *corev1.Pod) error {
	for _, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for _, amounts := range []corev1.ResourceList{c.Resources.Limits, c.Resources.Requests} {
			for _, name := range slices.Sorted(maps.Keys(amounts)) {
				amount := amounts[name]
				if _, ofClass := podspec.DeviceClassOf(name); ofClass && !amount.IsZero() && !podspec.ServedByClaim(pod, c.Name, name) {
					return fmt.Errorf("container %s asks for %s, and no scheduler has allocated that: make the pod again without nodeName, or use a ResourceClaim", c.Name, name)
				}
			}
		}
	}
	status := pod.Status.ExtendedResourceClaimStatus
	if status == nil {
		return nil
	}
	if err := m.prepare(ctx, pod, corev1.PodResourceClaim{Name: extendedAlias, ResourceClaimName: &status.ResourceClaimName}); err != nil {
		return fmt.Errorf("ResourceClaim %q, for the pod's extended resources: %w", status.ResourceClaimName, err)
	}
	return nil
}

package devices

import (
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/host/kubeletdir/checkpoint"
)

// Allocate grants devices to all of a pod's containers or to none, durably,
// before it returns. A pod that holds its devices already keeps them, with or
// without their plugin.
func (m *Manager) Allocate(ctx context.Context, pod *corev1.Pod, near Near) error {
	demands := m.servedDemands(pod)
	if len(demands) == 0 {
		return nil
	}
	unlock, err := m.turns.Lock(ctx, pod.UID)
	if err != nil {
		return err
	}
	defer unlock()
	defer m.unreserve(pod.UID)
	held := m.grantsOf(pod.UID)
	if missing, err := unmet(demands, held); err != nil || !missing {
		return err
	}
	preferred, err := m.preferences(ctx, demands, held, near)
	if err != nil {
		return err
	}
	grants, plugins, err := m.reserve(pod.UID, demands, held, near, preferred)
	if err != nil {
		return err
	}
	for i, g := range grants {
		if grants[i].Response, err = plugins[g.Resource].allocate(ctx, g.Devices.IDs()); err != nil {
			return fmt.Errorf("allocate %s for container %s: %w", g.Resource, g.Container, err)
		}
	}
	return m.record(pod.UID, slices.Concat(held, grants))
}

// Release frees a pod's devices, durably. Call it only when none of the pod's
// containers runs. If it fails, the pod keeps them.
func (m *Manager) Release(pod types.UID) error {
	unlock, err := m.turns.Lock(context.Background(), pod)
	if err != nil {
		return err
	}
	defer unlock()
	if len(m.grantsOf(pod)) == 0 {
		return nil
	}
	return m.record(pod, nil)
}

func (m *Manager) unreserve(pod types.UID) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.reserved, pod)
}

func (m *Manager) grantsOf(pod types.UID) []checkpoint.Grant {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.grants[pod]
}

// supply returns the plugin and the free devices of each resource that is still
// needed. The caller holds mu.
func (m *Manager) supply(demands []demand, held []checkpoint.Grant, near Near) (map[string]plugin, map[string][]device, error) {
	plugins, free := map[string]plugin{}, map[string][]device{}
	for _, d := range demands {
		if _, met := grantFor(d, held); met || plugins[d.resource].live {
			continue
		}
		p := m.plugins[d.resource]
		if p == nil || !p.live {
			return nil, nil, fmt.Errorf("%w %s", ErrNoPlugin, d.resource)
		}
		plugins[d.resource], free[d.resource] = *p, without(p.healthy, m.taken(d.resource))
	}
	near.narrow(demands, held, free)
	return plugins, free, nil
}

func (m *Manager) taken(resource string) []device {
	var taken []device
	for _, pods := range []map[types.UID][]checkpoint.Grant{m.grants, m.reserved} {
		for _, grants := range pods {
			taken = append(taken, heldOf(resource, grants)...)
		}
	}
	return taken
}

// preferences rehearses the plan with the plugins that have an opinion. It takes
// nothing, so a plugin that hangs here keeps nothing from other pods.
func (m *Manager) preferences(ctx context.Context, demands []demand, held []checkpoint.Grant, near Near) (map[demand][]string, error) {
	m.mu.Lock()
	if !slices.ContainsFunc(demands, func(d demand) bool {
		p := m.plugins[d.resource]
		return p != nil && p.options.GetGetPreferredAllocationAvailable()
	}) {
		m.mu.Unlock()
		return nil, nil
	}
	plugins, free, err := m.supply(demands, held, near)
	m.mu.Unlock()
	if err != nil {
		return nil, err
	}
	preferred := map[demand][]string{}
	var failure error
	_, err = plan(demands, held, free, func(d demand, reused, free []device) []string {
		if p := plugins[d.resource]; failure == nil && p.options.GetGetPreferredAllocationAvailable() {
			preferred[d], failure = p.prefer(ctx, d, reused, free)
		}
		return preferred[d]
	})
	if failure != nil {
		return nil, failure
	}
	return preferred, err
}

// reserve picks all of a pod's devices in one step, so that two pods cannot
// each take half of what they need.
func (m *Manager) reserve(pod types.UID, demands []demand, held []checkpoint.Grant, near Near, preferred map[demand][]string) ([]checkpoint.Grant, map[string]plugin, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	plugins, free, err := m.supply(demands, held, near)
	if err != nil {
		return nil, nil, err
	}
	grants, err := plan(demands, held, free, func(d demand, _, _ []device) []string { return preferred[d] })
	if err != nil {
		return nil, nil, err
	}
	for i := range grants {
		grants[i].Pod = pod
	}
	m.reserved[pod] = slices.Clone(grants)
	return grants, plugins, nil
}

// record replaces a pod's grants: on disk first, then in memory.
func (m *Manager) record(pod types.UID, grants []checkpoint.Grant) error {
	m.writing.Lock()
	defer m.writing.Unlock()
	m.mu.Lock()
	next, served := maps.Clone(m.grants), m.served.UnsortedList()
	m.mu.Unlock()
	if next[pod] = grants; len(grants) == 0 {
		delete(next, pod)
	}
	var all []checkpoint.Grant
	for _, uid := range slices.Sorted(maps.Keys(next)) {
		all = append(all, next[uid]...)
	}
	if err := checkpoint.Write(m.config.Dir, all, served...); err != nil {
		return fmt.Errorf("record which pods hold devices: %w", err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.grants = next
	return nil
}

func (p plugin) prefer(ctx context.Context, d demand, reused, free []device) ([]string, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	response, err := p.client.GetPreferredAllocation(ctx, &pluginapi.PreferredAllocationRequest{
		ContainerRequests: []*pluginapi.ContainerPreferredAllocationRequest{{
			AvailableDeviceIDs:   idsOf(slices.Concat(reused, free)),
			MustIncludeDeviceIDs: idsOf(reused),
			AllocationSize:       int32(d.count),
		}},
	})
	if err != nil {
		return nil, fmt.Errorf("ask which %s container %s should get: %w", d.resource, d.container, err)
	}
	if len(response.ContainerResponses) == 0 {
		return nil, nil
	}
	return response.ContainerResponses[0].DeviceIDs, nil
}

func (p plugin) allocate(ctx context.Context, ids []string) (*pluginapi.ContainerAllocateResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	response, err := p.client.Allocate(ctx, &pluginapi.AllocateRequest{
		ContainerRequests: []*pluginapi.ContainerAllocateRequest{{DevicesIds: ids}},
	})
	if err != nil {
		return nil, err
	}
	if n := len(response.ContainerResponses); n != 1 {
		return nil, fmt.Errorf("the plugin answered for %d containers, not 1", n)
	}
	return response.ContainerResponses[0], nil
}

package devices

import (
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/kubelet/internal/numa"
)

// Near says on which NUMA nodes a pod's devices should be. Its zero value is any.
type Near struct {
	Nodes []int
	// Only makes a pod wait, where it would otherwise take devices that are elsewhere.
	Only bool
}

// narrow leaves in free only the devices that are near, for each resource that has enough of them.
func (n Near) narrow(demands []demand, held []checkpoint.Grant, free map[string][]device) {
	far := func(d device) bool {
		return len(n.Nodes) > 0 && len(d.nodes) > 0 && !slices.ContainsFunc(d.nodes, func(id int64) bool { return slices.Contains(n.Nodes, int(id)) })
	}
	for resource, all := range free {
		near := slices.DeleteFunc(slices.Clone(all), far)
		if n.Only || len(near)+len(heldOf(resource, held)) >= peak(resource, demands) {
			free[resource] = near
		}
	}
}

// Hardware says where the devices are that a pod holds or could get. It fails as Allocate would.
func (m *Manager) Hardware(pod *corev1.Pod) (all []numa.Hardware, _ error) {
	demands, held := demandsOf(pod), m.grantsOf(pod.UID)
	m.mu.Lock()
	_, free, err := m.supply(demands, held, Near{})
	m.mu.Unlock()
	if err != nil {
		return nil, err
	}
	wanted := map[string]int{}
	for _, d := range demands {
		wanted[d.resource] = peak(d.resource, demands)
	}
	for _, resource := range slices.Sorted(maps.Keys(wanted)) {
		h := numa.Hardware{Name: "enough free " + resource, Count: wanted[resource]}
		for _, d := range slices.Concat(heldOf(resource, held), free[resource]) {
			var nodes []int
			for _, id := range d.nodes {
				nodes = append(nodes, int(id))
			}
			h.Places = append(h.Places, nodes)
		}
		if len(h.Places) < h.Count {
			return nil, shortage(resource, demands, held, len(free[resource]))
		}
		all = append(all, h)
	}
	return all, nil
}

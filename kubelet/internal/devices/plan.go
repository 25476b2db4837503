package devices

import (
	"fmt"
	"maps"
	"math"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/numa"
)

// demand is one container's limit of one resource.
type demand struct {
	container, resource string
	count               int
	// isInit marks an init container that ends before the next one starts.
	isInit bool
}

// demandsOf lists a pod's demands in the order in which its containers start.
func demandsOf(pod *corev1.Pod) []demand {
	var demands []demand
	for i, c := range slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers) {
		for _, name := range slices.Sorted(maps.Keys(c.Resources.Limits)) {
			limit := c.Resources.Limits[name]
			if limit.Sign() > 0 && podspec.CheckResourceName(string(name)) == nil && !podspec.ServedByClaim(pod, c.Name, name) {
				count := math.MaxInt32
				if limit.CmpInt64(math.MaxInt32) < 0 {
					count = int(limit.Value())
				}
				demands = append(demands, demand{c.Name, string(name), count, i < len(pod.Spec.InitContainers) && !podspec.IsSidecar(&c)})
			}
		}
	}
	return demands
}

// unmet reports whether some demand has no grant yet.
func unmet(demands []demand, held []checkpoint.Grant) (bool, error) {
	missing := false
	for _, d := range demands {
		g, found := grantFor(d, held)
		if n := len(g.Devices.IDs()); found && n != d.count {
			return false, fmt.Errorf("container %s holds %d of %s and now wants %d: only a new pod can change that", d.container, n, d.resource, d.count)
		}
		missing = missing || !found
	}
	return missing, nil
}

func grantFor(d demand, held []checkpoint.Grant) (checkpoint.Grant, bool) {
	for _, g := range held {
		if g.Container == d.container && g.Resource == d.resource {
			return g, true
		}
	}
	return checkpoint.Grant{}, false
}

// preference returns the devices that a plugin would like a demand to get, on
// top of those that it reuses.
type preference func(d demand, reused, free []device) []string

// plan picks devices for the demands that held does not meet. free lists, by
// resource, the healthy devices that no pod holds. The grants lack Pod and Response.
func plan(demands []demand, held []checkpoint.Grant, free map[string][]device, prefer preference) ([]checkpoint.Grant, error) {
	left := maps.Clone(free)
	// spare holds the devices of init containers that have ended by this point.
	spare := map[string][]device{}
	var grants []checkpoint.Grant
	for _, d := range demands {
		var chosen []device
		if g, found := grantFor(d, held); found {
			chosen = devicesOf(g)
		} else {
			chosen = slices.Clone(spare[d.resource][:min(d.count, len(spare[d.resource]))])
			if d.count > len(chosen)+len(left[d.resource]) {
				return nil, shortage(d.resource, demands, held, len(free[d.resource]))
			}
			if len(chosen) < d.count {
				chosen = choose(d.count, chosen, left[d.resource], prefer(d, chosen, left[d.resource]))
				left[d.resource] = without(left[d.resource], chosen)
			}
			grants = append(grants, checkpoint.Grant{Container: d.container, Resource: d.resource, Devices: perNUMA(chosen)})
		}
		spare[d.resource] = without(spare[d.resource], chosen)
		if d.isInit {
			spare[d.resource] = slices.Concat(chosen, spare[d.resource])
		}
	}
	return grants, nil
}

// shortage compares what the whole pod needs at once with what it could have.
func shortage(resource string, demands []demand, held []checkpoint.Grant, free int) error {
	return fmt.Errorf("%w of %s (wants %d, %d free)", ErrShortage, resource, peak(resource, demands), free+len(heldOf(resource, held)))
}

// peak is the most devices of a resource that a pod needs at one time.
func peak(resource string, demands []demand) (most int) {
	lasting := 0
	for _, d := range demands {
		if d.resource != resource {
			continue
		}
		if most = max(most, lasting+d.count); !d.isInit {
			lasting += d.count
		}
	}
	return most
}

func heldOf(resource string, held []checkpoint.Grant) (all []device) {
	for _, g := range held {
		if g.Resource == resource {
			all = append(all, without(devicesOf(g), all)...)
		}
	}
	return all
}

// choose tops chosen up to count from free: first with the preferred devices,
// then from as few NUMA nodes as it can.
func choose(count int, chosen, free []device, preferred []string) []device {
	if len(preferred) > 0 {
		index := make(map[string]device, len(free))
		for _, d := range free {
			index[d.id] = d
		}
		for _, id := range preferred {
			if d, ok := index[id]; ok && len(chosen) < count {
				chosen = append(chosen, d)
				delete(index, id)
			}
		}
		free = without(free, chosen)
	}
	return placement.PackNUMA(chosen, free, count, device.home)
}

func (d device) home() int64 {
	if len(d.nodes) == 0 {
		return checkpoint.NoNUMANode
	}
	return d.nodes[0]
}

func without(devices, taken []device) []device {
	ids := make(map[string]bool, len(taken))
	for _, d := range taken {
		ids[d.id] = true
	}
	return slices.DeleteFunc(slices.Clone(devices), func(d device) bool { return ids[d.id] })
}

func idsOf(devices []device) []string {
	ids := make([]string, len(devices))
	for i, d := range devices {
		ids[i] = d.id
	}
	return ids
}

func perNUMA(devices []device) checkpoint.DevicesPerNUMA {
	byNode := checkpoint.DevicesPerNUMA{}
	for _, d := range devices {
		if len(d.nodes) == 0 {
			byNode[checkpoint.NoNUMANode] = append(byNode[checkpoint.NoNUMANode], d.id)
		}
		for _, node := range d.nodes {
			byNode[node] = append(byNode[node], d.id)
		}
	}
	return byNode
}

// devicesOf undoes perNUMA.
func devicesOf(g checkpoint.Grant) []device {
	nodes := map[string][]int64{}
	for _, node := range slices.Sorted(maps.Keys(g.Devices)) {
		if node != checkpoint.NoNUMANode {
			for _, id := range g.Devices[node] {
				nodes[id] = append(nodes[id], node)
			}
		}
	}
	var devices []device
	for _, id := range g.Devices.IDs() {
		devices = append(devices, device{id, nodes[id]})
	}
	return devices
}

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
	demands, held := m.servedDemands(pod), m.grantsOf(pod.UID)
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

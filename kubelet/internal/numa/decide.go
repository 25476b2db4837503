package numa

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"

	"berth.io/berth/internal/base/units"
)

// Pin is what one pod has to itself.
type Pin struct {
	// Nodes are where its CPUs and memory are.
	Nodes []int `json:"nodes"`
	CPUs  []int `json:"cpus,omitempty"`
	// Memory is what is counted against each node.
	Memory map[int]Memory `json:"memory"`
	// Containers has the CPUs of each container that has its own.
	Containers map[string][]int `json:"containers,omitempty"`
	// Pool is the CPUs that the other containers share, in a pod whose own resources ask for whole ones.
	Pool []int `json:"pool,omitempty"`
	// Pooled marks such a pod.
	Pooled bool `json:"pooled,omitempty"`
}

// MemoryNodes returns the nodes from which the pod's memory comes.
func (p Pin) MemoryNodes() cpuset.CPUSet { return cpuset.New(slices.Collect(maps.Keys(p.Memory))...) }

// AffinityError says why a need cannot be met.
type AffinityError string

func (m AffinityError) Error() string { return string(m) }

// Decide meets a need from what is free, or returns an AffinityError. It prefers one node, and
// of those the nearest to the hardware. If strict, only one node that is near all of it will do.
func Decide(free Topology, need Need, strict bool) (Pin, error) {
	ranked := slices.SortedStableFunc(slices.Values(free.Nodes), need.prefer)
	for _, node := range ranked {
		if len(need.short(node)) == 0 && (!strict || len(need.far(node)) == 0) {
			return free.pin(need, node), nil
		}
	}
	if strict {
		var faults []string
		for _, node := range free.Nodes {
			faults = append(faults, fmt.Sprintf("node %d %s", node.ID, strings.Join(append(need.short(node), need.far(node)...), " and ")))
		}
		return Pin{}, AffinityError("no one NUMA node suits the pod: " + strings.Join(faults, "; "))
	}
	if short := need.short(ranked...); len(short) > 0 {
		return Pin{}, AffinityError("the machine " + strings.Join(short, " and "))
	}
	// Do without as many nodes as can be spared: the farthest first, then the smallest.
	slices.SortStableFunc(ranked, func(a, b Node) int {
		return cmp.Or(need.nearer(a, b), cmp.Compare(b.CPUs.Size(), a.CPUs.Size()), emptier(a, b))
	})
	for i := range slices.Backward(ranked) {
		if fewer := slices.Concat(ranked[:i], ranked[i+1:]); len(need.short(fewer...)) == 0 {
			ranked = fewer
		}
	}
	return free.pin(need, ranked...), nil
}

// prefer orders nodes, the best first. Taking CPUs where fewest are free keeps space for large pods.
func (n Need) prefer(a, b Node) int {
	byCPUs := cmp.Compare(a.CPUs.Size(), b.CPUs.Size())
	if n.CPUs == 0 {
		byCPUs = -byCPUs // Memory is best where most CPUs are shared, and worst on a node with none.
	}
	return cmp.Or(n.nearer(a, b), byCPUs, emptier(a, b))
}

func (n Need) nearer(a, b Node) int { return cmp.Compare(len(n.far(a)), len(n.far(b))) }

func emptier(a, b Node) int {
	return cmp.Compare(b.Memory[corev1.ResourceMemory], a.Memory[corev1.ResourceMemory])
}

// far says which hardware a node is not near.
func (n Need) far(node Node) (faults []string) {
	for _, h := range n.Near {
		if !h.isNear(node.ID) {
			faults = append(faults, "is not near "+h.Name)
		}
	}
	return faults
}

// short says what some nodes together have too little of.
func (n Need) short(nodes ...Node) (faults []string) {
	if cpus := (Topology{Nodes: nodes}).CPUs().Size(); cpus < n.CPUs {
		faults = append(faults, fmt.Sprintf("has %d of %d exclusive CPUs free", cpus, n.CPUs))
	}
	for _, name := range slices.Sorted(maps.Keys(n.Memory)) {
		var bytes int64
		for _, node := range nodes {
			bytes += node.Memory[name]
		}
		if bytes < n.Memory[name] {
			faults = append(faults, fmt.Sprintf("has %s of %s %s free", units.Bytes(bytes), units.Bytes(n.Memory[name]), name))
		}
	}
	return faults
}

// pin fills the need from nodes that have enough, in their order.
func (t Topology) pin(need Need, nodes ...Node) Pin {
	pin := Pin{Memory: map[int]Memory{}, Pooled: need.Pooled}
	cpus, wanted := cpuset.New(), maps.Clone(need.Memory)
	for _, node := range nodes {
		pin.Nodes, cpus = append(pin.Nodes, node.ID), cpus.Union(t.take(node.CPUs, need.CPUs-cpus.Size()))
		share := Memory{}
		for name, bytes := range wanted {
			if part := min(bytes, node.Memory[name]); part > 0 {
				share[name], wanted[name] = part, bytes-part
			}
		}
		// The pod may take memory beside any of its CPUs, so each of its nodes that has some is listed.
		if len(share) > 0 || node.Memory[corev1.ResourceMemory] > 0 {
			pin.Memory[node.ID] = share
		}
	}
	slices.Sort(pin.Nodes)
	pin.CPUs, pin.Containers = cpus.List(), map[string][]int{}
	for _, c := range need.Containers {
		own := t.take(cpus, c.CPUs)
		if pin.Containers[c.Name] = own.List(); !c.Init {
			cpus = cpus.Difference(own)
		}
	}
	if need.Pooled {
		pin.Pool = cpus.List()
	}
	return pin
}

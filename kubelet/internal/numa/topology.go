// Package numa decides which CPUs and which NUMA nodes' memory a Guaranteed pod gets,
// and remembers that across restarts. It enforces nothing.
package numa

import (
	"fmt"
	"io/fs"
	"maps"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"

	"berth.io/berth/internal/host/machine"
	"berth.io/berth/internal/model/allocatable"
)

// Memory is bytes of memory, and of each size of huge page.
type Memory map[corev1.ResourceName]int64

// Node is one NUMA node.
type Node struct {
	ID     int
	CPUs   cpuset.CPUSet
	Memory Memory
}

// Topology is a machine, or the part of one that can be given out.
type Topology struct {
	// Nodes is in the order of their IDs.
	Nodes []Node
	// Cores has the threads of each of the machine's cores.
	Cores []cpuset.CPUSet
}

// Read returns the topology of the CPUs and memory that cgroups can use. sys is sysfs.
// A kernel without NUMA has one node, with the allocatable memory.
func Read(sys fs.FS, offered corev1.ResourceList) (t Topology) {
	const system = "devices/system/"
	cpus := machine.CPUSet(sys, "fs/cgroup/cpuset.cpus.effective")
	for rest := cpus; !rest.IsEmpty(); {
		first := rest.List()[0]
		siblings := machine.CPUSet(sys, fmt.Sprintf(system+"cpu/cpu%d/topology/thread_siblings_list", first))
		core := siblings.Intersection(rest).Union(cpuset.New(first))
		t.Cores, rest = append(t.Cores, core), rest.Difference(core)
	}
	withMemory := machine.CPUSet(sys, "fs/cgroup/cpuset.mems.effective")
	for _, id := range machine.CPUSet(sys, system+"node/online").List() {
		dir := fmt.Sprintf(system+"node/node%d/", id)
		node := Node{id, machine.CPUSet(sys, dir+"cpulist").Intersection(cpus), Memory{}}
		if withMemory.Contains(id) {
			node.Memory = readMemory(sys, dir)
		}
		t.Nodes = append(t.Nodes, node)
	}
	if len(t.Nodes) == 0 {
		t.Nodes = []Node{{0, cpus, MemoryOf(offered)}}
	}
	return t
}

func readMemory(sys fs.FS, dir string) Memory {
	info, _ := fs.ReadFile(sys, dir+"meminfo") // Without it, the node has none to give.
	_, rest, _ := strings.Cut(string(info), "MemTotal:")
	var kibibytes int64
	_, _ = fmt.Sscan(rest, &kibibytes)
	memory, plain := Memory(machine.HugePages(sys, dir+"hugepages")), kibibytes<<10
	for _, bytes := range memory {
		plain -= bytes
	}
	memory[corev1.ResourceMemory] = max(plain, 0)
	return memory
}

// MemoryOf picks the memory and huge pages out of a list.
func MemoryOf(list corev1.ResourceList) Memory {
	memory := Memory{}
	for name, amount := range list {
		if (name == corev1.ResourceMemory || allocatable.PageSize(name) > 0) && amount.Sign() > 0 {
			memory[name] = amount.Value()
		}
	}
	return memory
}

// CPUs returns those of every node.
func (t Topology) CPUs() cpuset.CPUSet {
	all := cpuset.New()
	for _, node := range t.Nodes {
		all = all.Union(node.CPUs)
	}
	return all
}

// FirstCPUs returns count of the CPUs, a core at a time from the lowest.
func (t Topology) FirstCPUs(count int) cpuset.CPUSet { return t.take(t.CPUs(), count) }

// Offer returns what can be given out: no shared CPU, and in all no more than that
// much memory. Each node gives up the same share of its own.
func (t Topology) Offer(shared cpuset.CPUSet, memory int64) Topology {
	offer := t.clone()
	var all int64
	for _, node := range t.Nodes {
		all += node.Memory[corev1.ResourceMemory]
	}
	for i, node := range offer.Nodes {
		offer.Nodes[i].CPUs = node.CPUs.Difference(shared)
		if own := node.Memory[corev1.ResourceMemory]; all > memory {
			node.Memory[corev1.ResourceMemory] = int64(float64(own) / float64(all) * float64(memory))
		}
	}
	return offer
}

// Without returns what the pins leave.
func (t Topology) Without(pins ...Pin) Topology {
	left := t.clone()
	for _, pin := range pins {
		for i, node := range left.Nodes {
			left.Nodes[i].CPUs = node.CPUs.Difference(cpuset.New(pin.CPUs...))
			for name, bytes := range pin.Memory[node.ID] {
				node.Memory[name] = max(0, node.Memory[name]-bytes)
			}
		}
	}
	return left
}

// Has reports whether a pin's CPUs and memory are still there, as after a reboot they may not be.
func (t Topology) Has(pin Pin) bool {
	for id := range pin.Memory {
		if !slices.ContainsFunc(t.Nodes, func(node Node) bool { return node.ID == id && node.Memory[corev1.ResourceMemory] > 0 }) {
			return false
		}
	}
	return cpuset.New(pin.CPUs...).IsSubsetOf(t.CPUs())
}

func (t Topology) clone() Topology {
	t.Nodes = slices.Clone(t.Nodes)
	for i := range t.Nodes {
		t.Nodes[i].Memory = maps.Clone(t.Nodes[i].Memory)
	}
	return t
}

// take picks up to count of the free CPUs: whole cores, then threads of cores that
// are split already, and only then part of a whole one.
func (t Topology) take(free cpuset.CPUSet, count int) cpuset.CPUSet {
	var taken, ofSplit, ofWhole []int
	for _, core := range t.Cores {
		switch threads := core.Intersection(free).List(); {
		case len(threads) < core.Size():
			ofSplit = append(ofSplit, threads...)
		case len(taken)+len(threads) <= count:
			taken = append(taken, threads...)
		default:
			ofWhole = append(ofWhole, threads...)
		}
	}
	taken = slices.Concat(taken, ofSplit, ofWhole)
	return cpuset.New(taken[:min(count, len(taken))]...)
}

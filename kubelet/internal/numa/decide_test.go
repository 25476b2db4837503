package numa_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/cpuset"
	"pgregory.net/rapid"
	"sigs.k8s.io/yaml"

	"berth.io/berth/kubelet/internal/numa"
)

const (
	gi    = 1 << 30
	plain = corev1.ResourceMemory
	huge  = corev1.ResourceName("hugepages-1Gi")
)

// twoSockets has four cores of two threads on each node, numbered as Linux does, and huge pages only on node 1.
func twoSockets() numa.Topology {
	t := numa.Topology{Nodes: []numa.Node{
		{ID: 0, CPUs: cpuset.New(0, 1, 2, 3, 8, 9, 10, 11), Memory: numa.Memory{plain: 16 * gi}},
		{ID: 1, CPUs: cpuset.New(4, 5, 6, 7, 12, 13, 14, 15), Memory: numa.Memory{plain: 12 * gi, huge: 4 * gi}},
	}}
	for core := range 8 {
		t.Cores = append(t.Cores, cpuset.New(core, core+8))
	}
	return t
}

func on(name string, nodes ...int) numa.Hardware {
	return numa.Hardware{Name: name, Count: 1, Places: [][]int{nodes}}
}

func TestDecide(t *testing.T) {
	little := numa.Memory{plain: gi}
	pair := numa.Hardware{Name: "two cards", Count: 2, Places: [][]int{{0}, {1}, {1}}}
	for name, c := range map[string]struct {
		need               numa.Need
		bestEffort, strict string
	}{
		"whole cores, where fewest are free": {need: numa.Need{CPUs: 4, Memory: little}, bestEffort: "1-2,9-10 on 0"},
		"the odd thread from a split core":   {need: numa.Need{CPUs: 3, Memory: little}, bestEffort: "1,8-9 on 0"},
		"the only node with enough":          {need: numa.Need{CPUs: 8, Memory: little}, bestEffort: "4-7,12-15 on 1"},
		"beside its huge pages":              {need: numa.Need{CPUs: 2, Memory: numa.Memory{plain: gi, huge: gi}}, bestEffort: "4,12 on 1"},
		"beside its disk":                    {need: numa.Need{CPUs: 2, Memory: little, Near: []numa.Hardware{on("a", 1)}}, bestEffort: "4,12 on 1"},
		"beside enough devices":              {need: numa.Need{CPUs: 2, Memory: little, Near: []numa.Hardware{pair}}, bestEffort: "4,12 on 1"},
		"hardware that is nowhere":           {need: numa.Need{CPUs: 2, Memory: little, Near: []numa.Hardware{on("a")}}, bestEffort: "1,9 on 0"},
		"memory alone":                       {need: numa.Need{Memory: little, Near: []numa.Hardware{on("a", 0)}}, bestEffort: " on 0"},
		"disks on both nodes": {
			numa.Need{CPUs: 2, Memory: little, Near: []numa.Hardware{on("a", 0), on("b", 1), on("c", 1)}}, "4,12 on 1",
			"no one NUMA node suits the pod: node 0 is not near b and is not near c; node 1 is not near a",
		},
		"more CPUs than a node has": {
			numa.Need{CPUs: 10, Memory: little}, "1,4-7,9,12-15 on 0-1",
			"no one NUMA node suits the pod: node 0 has 7 of 10 exclusive CPUs free; node 1 has 8 of 10 exclusive CPUs free",
		},
		"more than the machine has": {
			numa.Need{Memory: numa.Memory{plain: gi, huge: 5 * gi}}, "the machine has 4Gi of 5Gi hugepages-1Gi free",
			"no one NUMA node suits the pod: node 0 has 0 of 5Gi hugepages-1Gi free; node 1 has 4Gi of 5Gi hugepages-1Gi free",
		},
	} {
		if c.strict == "" {
			c.strict = c.bestEffort
		}
		for strict, want := range map[bool]string{false: c.bestEffort, true: c.strict} {
			machine := twoSockets()
			pin, err := numa.Decide(machine.Offer(machine.FirstCPUs(1), 28*gi), c.need, strict)
			got := fmt.Sprint(cpuset.New(pin.CPUs...), " on ", pin.MemoryNodes())
			if err != nil {
				got = err.Error()
			}
			if got != want {
				t.Errorf("%s, strict %v:\n got %s\nwant %s", name, strict, got, want)
			}
		}
	}
}

func TestAPodsCPUsAreDividedAmongItsContainers(t *testing.T) {
	cpus := func(name, amount string) string {
		return fmt.Sprintf("{name: %s, resources: {limits: &%[1]s {cpu: %s, memory: 1Gi}, requests: *%[1]s}}", name, amount)
	}
	const own = "resources: {limits: &pod {cpu: 4, memory: 4Gi}, requests: *pod}, "
	for spec, want := range map[string]string{
		"containers: [" + cpus("a", "2") + ", " + cpus("b", "1500m") + "]":                                                                   "[4 12] map[a:[4 12]] []",
		"initContainers: [" + cpus("i", "4") + "], containers: [" + cpus("a", "2") + "]":                                                     "[4 5 12 13] map[a:[4 12] i:[4 5 12 13]] []",
		"initContainers: [{restartPolicy: Always, " + cpus("s", "2")[1:] + ", " + cpus("i", "2") + "], containers: [" + cpus("a", "1") + "]": "[4 5 12 13] map[a:[5] i:[5 13] s:[4 12]] []",
		own + "containers: [" + cpus("a", "2") + ", {name: b}]":                                                                              "[4 5 12 13] map[a:[4 12]] [5 13]",
		own + "containers: [" + cpus("a", "4") + ", {name: b}]":                                                                              "[4 5 12 13] map[] [4 5 12 13]",
	} {
		pod := new(corev1.Pod)
		if err := yaml.UnmarshalStrict([]byte("{"+spec+"}"), &pod.Spec); err != nil {
			t.Fatal(err)
		}
		need := numa.NeedOf(pod)
		need.Near = []numa.Hardware{on("its disk", 1)}
		pin, err := numa.Decide(twoSockets(), need, true)
		if got := fmt.Sprint(pin.CPUs, pin.Containers, pin.Pool); err != nil || got != want {
			t.Errorf("%s:\n got %s (%v)\nwant %s", spec, got, err, want)
		}
	}
}

func anyMachine(t *rapid.T) (machine numa.Topology) {
	threads, next := rapid.IntRange(1, 2).Draw(t, "threads"), 0
	for id := range rapid.IntRange(1, 4).Draw(t, "nodes") {
		node := numa.Node{ID: 2 * id, CPUs: cpuset.New(), Memory: numa.Memory{plain: rapid.Int64Range(0, 16).Draw(t, "memory"), huge: rapid.Int64Range(0, 4).Draw(t, "pages")}}
		for range rapid.IntRange(0, 4).Draw(t, "cores") {
			core := cpuset.New(next, next+threads-1)
			machine.Cores, node.CPUs, next = append(machine.Cores, core), node.CPUs.Union(core), next+threads
		}
		machine.Nodes = append(machine.Nodes, node)
	}
	return machine
}

func anyNeed(t *rapid.T) numa.Need {
	need := numa.Need{Memory: numa.Memory{plain: rapid.Int64Range(1, 12).Draw(t, "memory"), huge: rapid.Int64Range(0, 2).Draw(t, "pages")}}
	for i, count := range rapid.SliceOfN(rapid.IntRange(1, 3), 0, 3).Draw(t, "containers") {
		need.CPUs, need.Containers = need.CPUs+count, append(need.Containers, numa.Container{Name: fmt.Sprint(i), CPUs: count})
	}
	for _, node := range rapid.SliceOfN(rapid.IntRange(0, 3), 0, 2).Draw(t, "disks") {
		need.Near = append(need.Near, on("a disk", 2*node))
	}
	return need
}

func enough(need numa.Need, nodes ...numa.Node) bool {
	cpus, memory := 0, numa.Memory{}
	for _, node := range nodes {
		cpus, memory[plain], memory[huge] = cpus+node.CPUs.Size(), memory[plain]+node.Memory[plain], memory[huge]+node.Memory[huge]
	}
	return cpus >= need.CPUs && memory[plain] >= need.Memory[plain] && memory[huge] >= need.Memory[huge]
}

func ideal(need numa.Need, node numa.Node) bool {
	return enough(need, node) && !slices.ContainsFunc(need.Near, func(h numa.Hardware) bool { return h.Places[0][0] != node.ID })
}

// checkPin holds a pin to its need, and to what was free.
func checkPin(t *rapid.T, free numa.Topology, need numa.Need, pin numa.Pin) {
	nodes := slices.DeleteFunc(slices.Clone(free.Nodes), func(node numa.Node) bool { return !slices.Contains(pin.Nodes, node.ID) })
	cpus, given, memory := cpuset.New(pin.CPUs...), cpuset.New(), numa.Memory{plain: 0, huge: 0}
	if cpus.Size() != need.CPUs || !cpus.IsSubsetOf(numa.Topology{Nodes: nodes}.CPUs()) {
		t.Fatalf("%+v does not have %d free CPUs of its nodes", pin, need.CPUs)
	}
	for _, c := range need.Containers {
		if given = given.Union(cpuset.New(pin.Containers[c.Name]...)); len(pin.Containers[c.Name]) != c.CPUs {
			t.Fatalf("in %+v, container %s should have %d CPUs", pin, c.Name, c.CPUs)
		}
	}
	for i, node := range nodes {
		for name, bytes := range pin.Memory[node.ID] {
			if memory[name] += bytes; bytes > node.Memory[name] {
				t.Fatalf("%+v takes more %s than node %d has", pin, name, node.ID)
			}
		}
		if len(nodes) > 1 && enough(need, slices.Concat(nodes[:i], nodes[i+1:])...) {
			t.Fatalf("%+v could do without node %d", pin, node.ID)
		}
	}
	if !given.Equals(cpus) || !cmp.Equal(memory, need.Memory) {
		t.Fatalf("%+v is not what %+v needs", pin, need)
	}
	if slices.ContainsFunc(free.Nodes, func(n numa.Node) bool { return enough(need, n) }) && len(nodes) > 1 {
		t.Fatalf("%+v is spread, though one node would do", pin)
	}
	if slices.ContainsFunc(free.Nodes, func(n numa.Node) bool { return ideal(need, n) }) && !ideal(need, nodes[0]) {
		t.Fatalf("%+v is far from its disks, though it need not be", pin)
	}
}

// A failure prints the seed with which -rapid.seed repeats it.
func TestPodsThatComeAndGoNeverShareAndAreRefusedOnlyIfTheyMustBe(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		machine, strict := anyMachine(t), rapid.Bool().Draw(t, "strict")
		shared := machine.FirstCPUs(1)
		offer := machine.Offer(shared, 1<<20)
		var pins []numa.Pin
		t.Repeat(map[string]func(*rapid.T){
			"arrive": func(t *rapid.T) {
				free, need := offer.Without(pins...), anyNeed(t)
				possible := enough(need, free.Nodes...)
				if strict {
					possible = slices.ContainsFunc(free.Nodes, func(node numa.Node) bool { return ideal(need, node) })
				}
				pin, err := numa.Decide(free, need, strict)
				if _, misfit := errors.AsType[numa.AffinityError](err); possible != (err == nil) || err != nil && !misfit {
					t.Fatalf("the answer is %v, and whether it can be met is %v", err, possible)
				}
				if err == nil {
					checkPin(t, free, need, pin)
					pins = append(pins, pin)
				}
			},
			"leave": func(t *rapid.T) {
				if len(pins) > 0 {
					i := rapid.IntRange(0, len(pins)-1).Draw(t, "pod")
					pins = slices.Delete(pins, i, i+1)
				}
			},
			"": func(t *rapid.T) {
				taken := shared
				for _, pin := range pins {
					if !taken.Intersection(cpuset.New(pin.CPUs...)).IsEmpty() {
						t.Fatalf("%v are shared or another pod's", pin.CPUs)
					}
					taken = taken.Union(cpuset.New(pin.CPUs...))
				}
				for _, node := range machine.Nodes {
					for name, left := range node.Memory {
						for _, pin := range pins {
							left -= pin.Memory[node.ID][name]
						}
						if left < 0 {
							t.Fatalf("node %d has promised more %s than it has", node.ID, name)
						}
					}
				}
			},
		})
	})
}

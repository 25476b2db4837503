package numa_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"testing/fstest"

	"github.com/google/go-cmp/cmp"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"berth.io/berth/kubelet/internal/numa"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestTheTopologyIsWhatCgroupsCanUse(t *testing.T) {
	sys := fstest.MapFS{}
	put := func(file, text string) { sys[file] = &fstest.MapFile{Data: []byte(text + "\n")} }
	put("fs/cgroup/cpuset.cpus.effective", "0-2")
	put("fs/cgroup/cpuset.mems.effective", "0")
	for cpu, siblings := range []string{"0,2", "1,3", "0,2"} {
		put(fmt.Sprintf("devices/system/cpu/cpu%d/topology/thread_siblings_list", cpu), siblings)
	}
	read := func() string {
		return fmt.Sprint(numa.Read(sys, corev1.ResourceList{plain: resource.MustParse("7"), corev1.ResourceCPU: resource.MustParse("3")}))
	}
	if got, want := read(), "{[{0 0-2 map[memory:7]}] [0,2 1]}"; got != want {
		t.Errorf("without NUMA: got %s, want %s", got, want)
	}
	put("devices/system/node/online", "0,2")
	put("devices/system/node/node0/cpulist", "0,2")
	put("devices/system/node/node0/meminfo", "Node 0 MemTotal:        4097 kB\nNode 0 MemFree: 1 kB")
	put("devices/system/node/node0/hugepages/hugepages-2048kB/nr_hugepages", "2")
	put("devices/system/node/node2/cpulist", "1,3")
	put("devices/system/node/node2/meminfo", "Node 2 MemTotal: 9 kB")
	if got, want := read(), "{[{0 0,2 map[hugepages-2Mi:4194304 memory:1024]} {2 1 map[]}] [0,2 1]}"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestEachNodeGivesUpItsShareOfReservedMemory(t *testing.T) {
	machine := twoSockets()
	offer := machine.Offer(machine.FirstCPUs(2), 14*gi)
	if got, want := fmt.Sprint(offer.CPUs(), offer.Nodes[0].Memory[plain]/gi, offer.Nodes[1].Memory[plain]/gi), "1-7,9-15 8 6"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestPinsAreKeptAndAFileThatCannotBeTrustedIsRefused(t *testing.T) {
	path := filepath.Join(t.TempDir(), "numa.json")
	const first = `{"version":1,"pods":{"p":{"nodes":[1],"cpus":[4,12],"memory":{"1":{"memory":64}},"containers":{"a":[4]},"pool":[12],"pooled":true}}}`
	pins, err := numa.Load(path)
	check(t, err)
	pins["p"] = numa.Pin{Nodes: []int{1}, CPUs: []int{4, 12}, Memory: map[int]numa.Memory{1: {plain: 64}}, Containers: map[string][]int{"a": {4}}, Pool: []int{12}, Pooled: true}
	check(t, numa.Save(path, pins))
	loaded, err := numa.Load(path)
	if text, _ := os.ReadFile(path); err != nil || string(text) != first || !cmp.Equal(loaded, pins) {
		t.Errorf("wrote %s, and read %v, %v", text, loaded, err)
	}
	smaller := twoSockets()
	smaller.Nodes = smaller.Nodes[:1]
	if !twoSockets().Has(pins["p"]) || smaller.Has(pins["p"]) {
		t.Error("a pin should be valid just where its node is")
	}
	for _, text := range []string{"", first[:40], `{"version":2}`, `{}`} {
		check(t, os.WriteFile(path, []byte(text), 0o600))
		if _, err := numa.Load(path); err == nil || !strings.Contains(err.Error(), path) {
			t.Errorf("%q gives %v, want an error that names the file", text, err)
		}
	}
}

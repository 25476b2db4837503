package cgroup

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"k8s.io/utils/cpuset"
)

// Period is the span in which a CPU quota holds, in microseconds.
const Period = 100_000

// Limits bound a group. Zero is no limit.
type Limits struct {
	// Shares is the claim on a busy CPU, from 2 to 262144. 1024 stands for one CPU.
	Shares int64
	// Quota is the microseconds of CPU time in each Period.
	Quota int64
	// Memory is in bytes. A group that has such a limit gets no swap.
	Memory int64
	PIDs   int64
	// HugePages has bytes by the size of a page. Here zero allows none.
	HugePages map[int64]int64
}

type setting struct {
	file, value string
	// optional says that some kernels lack the file.
	optional bool
}

func (l Limits) settings() []setting {
	swap := "max"
	if l.Memory > 0 {
		swap = "0"
	}
	all := []setting{
		{"cpu.weight", strconv.FormatUint(l.weight(), 10), false},
		{"cpu.max", fmt.Sprint(orMax(l.Quota), " ", Period), l.Quota == 0},
		{"memory.max", orMax(l.Memory), false},
		{"memory.swap.max", swap, true},
		{"pids.max", orMax(l.PIDs), false},
	}
	for size, bytes := range l.HugePages {
		// The limit on reservations makes mmap fail, where the other alone would end in SIGBUS.
		for _, kind := range []string{".max", ".rsvd.max"} {
			all = append(all, setting{"hugetlb." + PageName(size) + kind, strconv.FormatInt(bytes, 10), true})
		}
	}
	return all
}

// weight maps shares onto 1 to 10000, as upstream kubelet does.
func (l Limits) weight() uint64 { return uint64(1 + (max(l.Shares, 2)-2)*9999/262142) }

func orMax(limit int64) string {
	if limit == 0 {
		return "max"
	}
	return strconv.FormatInt(limit, 10)
}

// PageName is the kernel's and CRI's name for a size of huge page, such as 2MB.
func PageName(bytes int64) string {
	switch {
	case bytes >= 1<<30:
		return fmt.Sprint(bytes>>30, "GB")
	case bytes >= 1<<20:
		return fmt.Sprint(bytes>>20, "MB")
	default:
		return fmt.Sprint(bytes>>10, "KB")
	}
}

// SetCPUs keeps the group, and all within it, on these CPUs. It fails unless the kernel does.
func (g Group) SetCPUs(ctx context.Context, cpus cpuset.CPUSet) error {
	return g.restrict(ctx, "cpuset.cpus", "AllowedCPUs", cpus)
}

// SetMemoryNodes is SetCPUs for the NUMA nodes from which memory comes.
func (g Group) SetMemoryNodes(ctx context.Context, nodes cpuset.CPUSet) error {
	return g.restrict(ctx, "cpuset.mems", "AllowedMemoryNodes", nodes)
}

func (g Group) restrict(ctx context.Context, file, property string, set cpuset.CPUSet) error {
	effective := func() string { return strings.Join(words(g.Dir()+"/"+file+".effective"), "") }
	if effective() == set.String() {
		return nil
	}
	if g.driver == Systemd {
		if err := g.restrictSlice(ctx, property, set); err != nil {
			return err
		}
	}
	if err := g.write(file, set.String()); err != nil {
		return err
	}
	if got := effective(); got != set.String() {
		return fmt.Errorf("%s/%s is set to %s, and the kernel gives it %s", g.Dir(), file, set, got)
	}
	return nil
}

package stats

import (
	"fmt"
	"os"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	statsapi "k8s.io/kubelet/pkg/apis/stats/v1alpha1"
)

// tick is the unit of the times in procfs, on every architecture that Go supports.
const tick = uint64(10 * time.Millisecond)

func (r round) node() statsapi.NodeStats {
	stats := statsapi.NodeStats{NodeName: r.Name, Fs: r.filesystem(r.Node.Dir)}
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return stats
	}
	if kernel, err := proc.Stat(); err == nil {
		c := kernel.CPUTotal
		stats.StartTime, stats.CPU = metav1.Unix(int64(kernel.BootTime), 0), r.cpu("", uint64((c.User+c.Nice+c.System+c.IRQ+c.SoftIRQ)*1e9))
	}
	if m, err := proc.Meminfo(); err == nil && m.MemTotalBytes != nil && m.MemFreeBytes != nil && m.InactiveFileBytes != nil {
		used := *m.MemTotalBytes - *m.MemFreeBytes
		working := used - min(used, *m.InactiveFileBytes)
		stats.Memory = &statsapi.MemoryStats{
			Time: r.now, UsageBytes: &used, WorkingSetBytes: &working, AvailableBytes: new(*m.MemTotalBytes - working), RSSBytes: m.AnonPagesBytes,
		}
	}
	return stats
}

func (r round) filesystem(path string) *statsapi.FsStats {
	var fs unix.Statfs_t
	if unix.Statfs(path, &fs) != nil {
		return nil
	}
	return r.filesystemStats(fs)
}

func (r round) filesystemStats(fs unix.Statfs_t) *statsapi.FsStats {
	block := uint64(fs.Bsize)
	return &statsapi.FsStats{
		Time: r.now, CapacityBytes: new(fs.Blocks * block), AvailableBytes: new(fs.Bavail * block), UsedBytes: new((fs.Blocks - fs.Bfree) * block),
		Inodes: &fs.Files, InodesFree: &fs.Ffree, InodesUsed: new(fs.Files - fs.Ffree),
	}
}

// processes has the machine's by mount namespace, of which each container has its own.
type processes map[string][]procfs.Proc

func namespaceOf(pid int) string {
	name, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/mnt", pid)) // One that has ended is in none.
	return name
}

func listProcesses() processes {
	list, _ := procfs.AllProcs() // Nothing is then measured.
	all := processes{}
	for _, p := range list {
		if name := namespaceOf(p.PID); name != "" {
			all[name] = append(all[name], p)
		}
	}
	return all
}

// usage is in nanoseconds and bytes.
type usage struct{ cpu, memory uint64 }

// usage sums the container whose first process is pid: its time with that of the
// children which it has reaped, and its proportional share of resident memory.
func (all processes) usage(pid int) (total usage, ok bool) {
	for _, p := range all[namespaceOf(pid)] {
		stat, err := p.Stat()
		if err != nil {
			continue
		}
		if memory, err := p.ProcSMapsRollup(); err == nil {
			total.cpu += (uint64(stat.UTime+stat.STime) + uint64(stat.CUTime+stat.CSTime)) * tick
			total.memory, ok = total.memory+memory.Pss, true
		}
	}
	return total, ok
}

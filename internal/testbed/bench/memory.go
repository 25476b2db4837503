package bench

import (
	"errors"
	"fmt"
	"io/fs"
	"strings"
	"syscall"

	"github.com/prometheus/procfs"
)

// Memory is what some processes use together, in MiB.
type Memory struct {
	// Anonymous is the heaps and stacks, which the kernel cannot drop and read again.
	Anonymous float64
	// PSS adds the mapped pages of files, each divided among the processes that map it.
	PSS float64
}

func (m Memory) plus(o Memory) Memory { return Memory{m.Anonymous + o.Anonymous, m.PSS + o.PSS} }

func (m Memory) max(o Memory) Memory {
	return Memory{max(m.Anonymous, o.Anonymous), max(m.PSS, o.PSS)}
}

// Footprint is a daemon's memory. The pods' own processes are never part of it.
type Footprint struct {
	// Alone is the daemon and its children, but for containerd.
	Alone Memory
	// WithRuntime adds containerd and its shims.
	WithRuntime Memory
}

// Max returns the larger of each figure.
func (f Footprint) Max(o Footprint) Footprint {
	return Footprint{f.Alone.max(o.Alone), f.WithRuntime.max(o.WithRuntime)}
}

// MeasureMemory counts every containerd that it can see, so it is for the test bed and the guest.
func MeasureMemory(daemon int) (Footprint, error) {
	return measureMemory(procfs.DefaultMountPoint, daemon)
}

func measureMemory(procDir string, daemon int) (f Footprint, _ error) {
	proc, err := procfs.NewFS(procDir)
	if err != nil {
		return f, err
	}
	processes, err := proc.AllProcs()
	if err != nil {
		return f, err
	}
	found := false
	for _, p := range processes {
		stat, err := p.Stat()
		runtime := strings.HasPrefix(stat.Comm, "containerd")
		var pages procfs.ProcSMapsRollup
		if err == nil && (runtime || p.PID == daemon || stat.PPID == daemon) {
			pages, err = p.ProcSMapsRollup()
		}
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ESRCH) {
			continue // It has ended.
		} else if err != nil {
			return f, err
		}
		used := Memory{float64(pages.Anonymous) / (1 << 20), float64(pages.Pss) / (1 << 20)}
		if f.WithRuntime = f.WithRuntime.plus(used); !runtime {
			f.Alone = f.Alone.plus(used)
		}
		found = found || p.PID == daemon
	}
	if !found {
		return f, fmt.Errorf("process %d has ended", daemon)
	}
	return f, nil
}

// Results returns the four figures. Only the daemon's own anonymous memory has a target.
func (f Footprint) Results(when string, limitMiB float64) []Result {
	return []Result{
		AtMost(when+": anonymous memory, alone (MiB)", f.Alone.Anonymous, limitMiB),
		Figure(when+": PSS, alone (MiB)", f.Alone.PSS),
		Figure(when+": anonymous memory, with containerd and shims (MiB)", f.WithRuntime.Anonymous),
		Figure(when+": PSS, with containerd and shims (MiB)", f.WithRuntime.PSS),
	}
}

// Against is Results beside another daemon's. The target is factor times that one's anonymous memory.
func (f Footprint) Against(when string, other Footprint, factor float64) []Result {
	results := f.Results(when, 0)
	for i, baseline := range other.Results(when, 0) {
		results[i].Baseline = &baseline.Berth
	}
	results[0] = AtMostTimes(results[0].Name, f.Alone.Anonymous, other.Alone.Anonymous, factor)
	return results
}

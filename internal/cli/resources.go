package cli

import (
	"errors"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/cpuset"

	"berth.io/berth/internal/host/cgroup"
	"berth.io/berth/internal/host/machine"
	"berth.io/berth/internal/model/allocatable"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone"
	"berth.io/berth/kubelet"
)

// mostPIDs is the highest limit that the kernel takes.
const mostPIDs = 1 << 22

// parsed is a flag whose value is read by a function. It shows no default.
type parsed struct {
	kind  string
	parse func(string) error
}

func (p parsed) Set(text string) error { return p.parse(text) }
func (p parsed) String() string        { return "" }
func (p parsed) Type() string          { return p.kind }

func quantityFlag(into *resource.Quantity) parsed {
	return parsed{"quantity", func(text string) (err error) {
		*into, err = resource.ParseQuantity(text)
		return err
	}}
}

// resourceFlags adds the flags that divide the machine among pods.
func resourceFlags(cmd *cobra.Command, r *kubelet.Resources) {
	flags := cmd.Flags()
	flags.Var(quantityFlag(&r.ReservedCPU), "reserved-cpu", "keep this `amount` of CPU from pods, such as 500m")
	flags.Var(quantityFlag(&r.ReservedMemory), "reserved-memory", "keep this `amount` of memory from pods, such as 1Gi")
	flags.IntVar(&r.MaxPods, "max-pods", 0, "run at most this `number` of pods (default: 250, or 110 in a cluster)")
	flags.Int64Var(&r.PodPIDs, "pod-max-pids", 0, "allow each pod this `number` of processes and threads (default: no limit)")
	flags.BoolVar(&r.LeaveCgroups, "no-cgroups", false, "leave cgroups alone even on cgroup v2, and so enforce no limit")
	r.NUMAPolicy = kubelet.NUMANone
	choiceFlag(cmd, &r.NUMAPolicy, "numa-policy", "", "how Guaranteed pods get CPUs and memory of their own, near their disks and devices",
		kubelet.NUMANone, kubelet.NUMABestEffort, kubelet.NUMASingleNode)
	flags.Var(parsed{"list", func(text string) (err error) {
		r.SharedCPUs, err = cpuset.Parse(text)
		return err
	}}, "shared-cpus", "with a NUMA policy, give no pod this `list` of CPUs as its own, such as 0-1,8 (default: the first that cover --reserved-cpu, and at least one)")
}

// checkResourceFlags also works out what the node has for pods.
func checkResourceFlags(config *standalone.Config) (err error) {
	switch r := config.Runtime.Resources; {
	case r.MaxPods < 0:
		return badInput("--max-pods cannot be negative")
	case r.PodPIDs < 0 || r.PodPIDs > mostPIDs:
		return badInput("--pod-max-pids is from 0 to %d, not %d", mostPIDs, r.PodPIDs)
	case r.NUMAPolicy == kubelet.NUMANone && !r.SharedCPUs.IsEmpty():
		return badInput("--shared-cpus needs a --numa-policy")
	case r.NUMAPolicy != kubelet.NUMANone && r.LeaveCgroups:
		return badInput("--numa-policy needs cgroups, so it cannot go with --no-cgroups")
	default:
		config.Cgroups = !r.LeaveCgroups && cgroup.Usable() == nil
		config.Allocatable, err = allocatable.Allocatable(machine.Capacity(), r.ReservedCPU, r.ReservedMemory)
		return control.BadInput(err)
	}
}

// pressureFlags adds the flags that say what a node keeps free.
func pressureFlags(cmd *cobra.Command, pressure *kubelet.Pressure) {
	flags := cmd.Flags()
	threshold := func(into **kubelet.Threshold) func(string) error {
		return func(text string) error {
			t, err := parseThreshold(text)
			*into = &t
			return err
		}
	}
	flags.Func("min-free-memory", "evict pods to keep this `size` or percentage of memory available; 0 for never (default: 100Mi)", threshold(&pressure.MinFreeMemory))
	flags.Func("min-free-disk", "remove pulled images, then evict pods, to keep this `size` or percentage of disk free; 0 for never (default: 10%, and at most 1Gi on one machine)",
		threshold(&pressure.MinFreeDisk))
	flags.Func("pressure-period", "keep new pods out for this `duration` after a shortage (default: 1m, or 5m in a cluster)", func(text string) (err error) {
		if pressure.Period, err = time.ParseDuration(text); err != nil || pressure.Period <= 0 {
			return errors.New("give a duration above 0, such as 30s")
		}
		return nil
	})
}

// parseThreshold reads a quantity such as "500Mi", or a percentage such as "5%".
func parseThreshold(text string) (kubelet.Threshold, error) {
	var t kubelet.Threshold
	var err error
	if number, relative := strings.CutSuffix(text, "%"); relative {
		t.Percent, err = strconv.ParseFloat(number, 64)
	} else {
		var bytes resource.Quantity
		bytes, err = resource.ParseQuantity(text)
		t.Bytes = bytes.Value()
	}
	if inRange := t.Bytes >= 0 && t.Percent >= 0 && t.Percent < 100; err != nil || !inRange {
		return t, errors.New("give a size such as 500Mi, a percentage below 100 such as 5%, or 0")
	}
	return t, nil
}

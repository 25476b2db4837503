package kubelet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/utils/cpuset"

	"berth.io/berth/internal/host/cgroup"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/host/machine"
	"berth.io/berth/internal/model/allocatable"
	"berth.io/berth/kubelet/internal/confine"
)

const defaultMaxPods = 110

// Resources says how much of the machine pods get, and how it is divided among them.
type Resources struct {
	// ReservedCPU and ReservedMemory are kept from pods, for the system and the kubelet.
	ReservedCPU, ReservedMemory resource.Quantity
	// MaxPods defaults to 110.
	MaxPods int
	// PodPIDs, if set, is the most processes and threads in one pod.
	PodPIDs int64
	// NUMAPolicy defaults to NUMANone. Any other needs cgroup v2.
	NUMAPolicy NUMAPolicy
	// SharedCPUs are never one pod's own. The default is the first that cover ReservedCPU, and at least one.
	SharedCPUs cpuset.CPUSet
	// LeaveCgroups has the kubelet act as it does without cgroup v2: it admits pods
	// by their requests, and enforces no limit.
	LeaveCgroups bool
}

// NUMAPolicy says whether Guaranteed pods get CPUs, memory and huge pages of their own.
type NUMAPolicy string

// The policies.
const (
	// NUMANone gives them none.
	NUMANone NUMAPolicy = "none"
	// NUMABestEffort takes them from few NUMA nodes, as near to the pod's disks and devices as it can.
	NUMABestEffort NUMAPolicy = "best-effort"
	// NUMASingleNode admits a pod only if all of those are on one node.
	NUMASingleNode NUMAPolicy = "single-numa-node"
)

func (r *Resources) complete() error {
	r.MaxPods, r.NUMAPolicy = cmp.Or(r.MaxPods, defaultMaxPods), cmp.Or(r.NUMAPolicy, NUMANone)
	switch {
	case r.MaxPods < 0 || r.PodPIDs < 0:
		return fmt.Errorf("MaxPods is %d and PodPIDs is %d, and neither can be negative", r.MaxPods, r.PodPIDs)
	case !slices.Contains([]NUMAPolicy{NUMANone, NUMABestEffort, NUMASingleNode}, r.NUMAPolicy):
		return fmt.Errorf("NUMAPolicy is %q, not %s, %s or %s", r.NUMAPolicy, NUMANone, NUMABestEffort, NUMASingleNode)
	case r.NUMAPolicy != NUMANone && r.LeaveCgroups:
		return errors.New("a NUMAPolicy needs cgroups, so it cannot go with LeaveCgroups")
	}
	return nil
}

// measure sets the node's Capacity and Allocatable.
func (k *Kubelet) measure() (err error) {
	r, all := k.options.Resources, machine.Capacity()
	all[corev1.ResourcePods] = *resource.NewQuantity(int64(r.MaxPods), resource.DecimalSI)
	if stat := new(unix.Statfs_t); unix.Statfs(k.options.KubeletDir, stat) == nil {
		all[corev1.ResourceEphemeralStorage] = *resource.NewQuantity(int64(stat.Blocks)*stat.Bsize, resource.BinarySI)
	}
	k.node.Capacity = all
	k.node.Allocatable, err = allocatable.Allocatable(all, r.ReservedCPU, r.ReservedMemory)
	return err
}

// openCgroups readies the cgroups of pods, if the machine allows them. It needs the runtime.
func (k *Kubelet) openCgroups(ctx context.Context) error {
	r, log := k.options.Resources, k.options.Logger
	k.node.Cgroups = new(confine.Manager)
	if r.LeaveCgroups {
		return nil
	}
	if err := cgroup.Usable(); err != nil && r.NUMAPolicy != NUMANone {
		return fmt.Errorf("the NUMA policy %s needs cgroups: %w", r.NUMAPolicy, err)
	} else if err != nil {
		log.Info("leaving cgroups alone, so no CPU or memory limit is enforced", "because", err)
		return nil
	}
	driver, err := k.node.Runtime.CgroupDriver(ctx)
	if err != nil {
		return err
	}
	top := cgroup.Top(driver, topName(k.options.KubeletDir))
	k.node.Cgroups, err = confine.Open(ctx, confine.Config{
		Top: top, Capacity: k.node.Capacity, Allocatable: k.node.Allocatable, ReservedCPU: r.ReservedCPU, ReservedMemory: r.ReservedMemory,
		PodPIDs: r.PodPIDs, Pin: r.NUMAPolicy != NUMANone, Strict: r.NUMAPolicy == NUMASingleNode, SharedCPUs: r.SharedCPUs,
		PinFile: filepath.Join(k.options.KubeletDir, "numa.json"), Log: log,
	})
	if err != nil {
		return fmt.Errorf("set up the cgroups of pods: %w", err)
	}
	log.Info("enforcing pods' limits", "cgroup", top.Dir(), "driver", driver, "numa-policy", r.NUMAPolicy)
	return nil
}

// topName keeps the cgroups of kubelets that share a machine apart. Only the
// one in upstream's directory, where upstream cannot be running, takes its name.
func topName(dir string) string {
	if dir == string(kubeletdir.Stock) {
		return "kubepods"
	}
	return fmt.Sprintf("kubepods_%08x", crc32.ChecksumIEEE([]byte(dir)))
}

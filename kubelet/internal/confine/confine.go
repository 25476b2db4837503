// Package confine holds pods to their resources: it keeps a cgroup for each, under one for
// its QoS class, and keeps the rest off the CPUs that some have to themselves. Containers'
// own cgroups are the runtime's. A Manager without cgroups does nothing, and reports nothing.
package confine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"
	"k8s.io/utils/cpuset"

	"berth.io/berth/internal/host/cgroup"
	"berth.io/berth/internal/model/allocatable"
	"berth.io/berth/kubelet/internal/lifecycle"
	"berth.io/berth/kubelet/internal/numa"
)

// Config is what a Manager needs.
type Config struct {
	// Top is the cgroup above all of this kubelet's pods, and nobody else's.
	Top      cgroup.Group
	Capacity corev1.ResourceList
	// ReservedCPU and ReservedMemory are what Top leaves to the rest of the machine.
	ReservedCPU, ReservedMemory resource.Quantity
	Allocatable                 corev1.ResourceList
	// PodPIDs is the most processes and threads in one pod, or 0.
	PodPIDs int64
	// Pin gives Guaranteed pods their own CPUs and memory, and Strict only on one NUMA node.
	Pin, Strict bool
	// SharedCPUs are never given to one pod. The default is enough for ReservedCPU, and at least one.
	SharedCPUs cpuset.CPUSet
	// PinFile keeps the pins.
	PinFile string
	Log     *slog.Logger
}

// Manager keeps one kubelet's cgroups. Its methods may be called concurrently. Its zero value has no cgroups.
type Manager struct {
	config  Config
	enabled bool
	// machine has no CPUs if the kernel lacks cpusets. offer is the part that can be pinned.
	machine, offer numa.Topology

	// mu orders the changes to the tree.
	mu sync.Mutex
	// pins mirrors the file. A change replaces it.
	pins numa.Pins
	// inForce has the pinned pods whose cgroups hold them.
	inForce map[types.UID]bool
	// burstable has the thousandths of a CPU that each such pod requests.
	burstable map[types.UID]int64
}

// Open makes the cgroups of the QoS classes, or takes over those of the last kubelet.
func Open(ctx context.Context, config Config) (*Manager, error) {
	m := &Manager{config: config, enabled: true, inForce: map[types.UID]bool{}, burstable: map[types.UID]int64{}}
	if err := m.loadPins(); err != nil {
		return nil, err
	}
	top := cgroup.Limits{Shares: shares(milliCPUs(config.Capacity.Cpu()) - milliCPUs(&config.ReservedCPU))}
	if !config.ReservedMemory.IsZero() {
		left, err := allocatable.Allocatable(config.Capacity, config.ReservedCPU, config.ReservedMemory)
		if err != nil {
			return nil, err
		}
		top.Memory = left.Memory().Value()
	}
	if err := config.Top.Make(ctx, top); err != nil {
		return nil, err
	}
	for _, class := range []corev1.PodQOSClass{corev1.PodQOSBurstable, corev1.PodQOSBestEffort} {
		if err := m.class(class).Make(ctx, cgroup.Limits{}); err != nil {
			return nil, err
		}
	}
	return m, m.share(ctx)
}

// Close removes the cgroups, unless pods are left in them.
func (m *Manager) Close(ctx context.Context) error {
	if !m.enabled || m.config.Top.Populated() {
		return nil
	}
	return m.config.Top.Remove(ctx)
}

// Enabled reports whether pods are in cgroups.
func (m *Manager) Enabled() bool { return m.enabled }

// Parent returns a pod's cgroup as the runtime takes it, or "".
func (m *Manager) Parent(pod *corev1.Pod) string {
	if !m.enabled {
		return ""
	}
	return m.groupOf(pod).Path()
}

func (m *Manager) class(class corev1.PodQOSClass) cgroup.Group {
	switch class {
	case corev1.PodQOSBurstable:
		return m.config.Top.Child("burstable")
	case corev1.PodQOSBestEffort:
		return m.config.Top.Child("besteffort")
	default:
		return m.config.Top
	}
}

func (m *Manager) group(class corev1.PodQOSClass, pod types.UID) cgroup.Group {
	return m.class(class).Child("pod" + string(pod))
}

func (m *Manager) groupOf(pod *corev1.Pod) cgroup.Group {
	return m.group(lifecycle.QOSClass(pod), pod.UID)
}

// Confine makes the pod's cgroup, with its limits and its pin. Once it has returned,
// no other pod runs on the pod's own CPUs. It may be repeated.
func (m *Manager) Confine(ctx context.Context, pod *corev1.Pod) error {
	if !m.enabled {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	group, limits := m.groupOf(pod), podLimits(pod, m.config.Capacity)
	pin, pinned := m.pins[pod.UID]
	if limits.PIDs = m.config.PodPIDs; len(pin.CPUs) > 0 {
		limits.Quota = 0 // It would only throttle CPUs that nobody else can use.
	}
	if err := group.Make(ctx, limits); err != nil {
		return err
	}
	switch class := lifecycle.QOSClass(pod); {
	case pinned:
		err := errors.Join(group.SetMemoryNodes(ctx, pin.MemoryNodes()), m.share(ctx))
		m.inForce[pod.UID] = err == nil
		return err
	case class == corev1.PodQOSBurstable:
		requests := allocatable.Requests(pod)
		m.burstable[pod.UID] = milliCPUs(requests.Cpu())
		return m.weighBurstable(ctx)
	case class == corev1.PodQOSGuaranteed && m.hasCPUSets():
		return group.SetCPUs(ctx, m.shared())
	}
	return nil
}

// weighBurstable gives the class the weight of its pods together.
func (m *Manager) weighBurstable(ctx context.Context) error {
	var sum int64
	for milli := range maps.Values(m.burstable) {
		sum += milli
	}
	return m.class(corev1.PodQOSBurstable).Make(ctx, cgroup.Limits{Shares: shares(sum)})
}

// Release removes the cgroup of a pod whose containers have stopped, and kills whatever
// has outlived them. It fails until that has gone. The pod keeps its pin.
func (m *Manager) Release(ctx context.Context, pod types.UID) error {
	if !m.enabled {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.inForce, pod)
	// The class of a pod that no source knows any more may be unknown.
	for _, class := range []corev1.PodQOSClass{corev1.PodQOSGuaranteed, corev1.PodQOSBurstable, corev1.PodQOSBestEffort} {
		group := m.group(class, pod)
		if err := errors.Join(group.Kill(), group.Remove(ctx)); err != nil {
			return fmt.Errorf("remove the pod's cgroup: %w", err)
		}
	}
	if _, counted := m.burstable[pod]; !counted {
		return nil
	}
	delete(m.burstable, pod)
	return m.weighBurstable(ctx)
}

// Container returns the limits that the runtime is to put on one container, or nil.
func (m *Manager) Container(pod *corev1.Pod, c *corev1.Container) *runtimeapi.LinuxContainerResources {
	if !m.enabled {
		return nil
	}
	r := containerLimits(pod, c, m.config.Capacity)
	// A runtime fails on a limit that the kernel has no file for.
	if r.MemoryLimitInBytes > 0 && m.config.Top.Has("memory.swap.max") {
		r.Unified["memory.swap.max"] = "0"
	}
	if len(r.HugepageLimits) > 0 && !m.config.Top.Has("hugetlb."+r.HugepageLimits[0].PageSize+".max") {
		r.HugepageLimits = nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if pin, pinned := m.pins[pod.UID]; pinned {
		r.CpusetCpus, r.CpusetMems = m.cpusOf(pin, c.Name).String(), pin.MemoryNodes().String()
		if len(pin.Containers[c.Name]) > 0 {
			r.CpuQuota = 0
		}
	}
	return r
}

// Report adds to what PodResources says of a pod its CPUs and memory, if they are in force.
func (m *Manager) Report(pod *corev1.Pod, held *podresourcesapi.PodResources) {
	m.mu.Lock()
	pin, inForce := m.pins[pod.UID], m.inForce[pod.UID]
	m.mu.Unlock()
	if !inForce {
		return
	}
	nodes := pin.MemoryNodes().List()
	if pod.Spec.Resources != nil {
		held.Memory = blocks(numa.MemoryOf(pod.Spec.Resources.Requests), nodes...)
	}
	if pin.Pooled {
		held.CpuIds = int64s(pin.CPUs)
	}
	for _, entry := range held.Containers {
		entry.CpuIds = int64s(pin.Containers[entry.Name])
		entry.Memory = blocks(numa.MemoryOf(lifecycle.Container(pod, entry.Name).Resources.Requests), nodes...)
	}
}

// Offer returns the CPUs and memory that pods can have to themselves, held or not.
func (m *Manager) Offer() (cpus []int64, memory []*podresourcesapi.ContainerMemory) {
	for _, node := range m.offer.Nodes {
		memory = append(memory, blocks(node.Memory, node.ID)...)
	}
	return int64s(m.offer.CPUs().List()), memory
}

func blocks(memory numa.Memory, nodes ...int) (all []*podresourcesapi.ContainerMemory) {
	topology := new(podresourcesapi.TopologyInfo)
	for _, id := range int64s(nodes) {
		topology.Nodes = append(topology.Nodes, &podresourcesapi.NUMANode{ID: id})
	}
	for _, name := range slices.Sorted(maps.Keys(memory)) {
		if memory[name] > 0 {
			all = append(all, &podresourcesapi.ContainerMemory{MemoryType: string(name), Size: uint64(memory[name]), Topology: topology})
		}
	}
	return all
}

func int64s(ids []int) (all []int64) {
	for _, id := range ids {
		all = append(all, int64(id))
	}
	return all
}

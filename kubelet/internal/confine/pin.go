package confine

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/cpuset"

	"berth.io/berth/internal/host/cgroup"
	"berth.io/berth/internal/host/machine"
	"berth.io/berth/kubelet/internal/lifecycle"
	"berth.io/berth/kubelet/internal/numa"
)

func (m *Manager) hasCPUSets() bool { return len(m.machine.Cores) > 0 }

// loadPins reads the machine, and keeps those of the last kubelet's pins that it still allows.
func (m *Manager) loadPins() error {
	c := m.config
	m.machine = numa.Read(os.DirFS("/sys"), c.Allocatable)
	if all := m.machine.CPUs(); c.Pin {
		shared := c.SharedCPUs
		switch {
		case !m.hasCPUSets():
			return errors.New("a NUMA policy needs the cpuset controller, which " + cgroup.Root + " lacks")
		case !shared.IsSubsetOf(all):
			return fmt.Errorf("the shared CPUs are %s, and the machine has %s", shared, all)
		case shared.IsEmpty():
			shared = m.machine.FirstCPUs(max(1, int(c.ReservedCPU.Value())))
		}
		m.offer = m.machine.Offer(shared, c.Allocatable.Memory().Value())
	}
	stored, err := numa.Load(c.PinFile)
	if err != nil {
		return err
	}
	m.pins = numa.Pins{}
	for _, uid := range slices.Sorted(maps.Keys(stored)) {
		pin := stored[uid]
		if !m.hasCPUSets() || !m.machine.Has(pin) || len(pin.CPUs) >= m.shared().Size() {
			c.Log.Warn("a pod loses its own CPUs and memory, which the machine no longer has", "uid", uid, "cpus", pin.CPUs, "nodes", pin.Nodes)
			continue
		}
		m.pins[uid], m.inForce[uid] = pin, m.group(corev1.PodQOSGuaranteed, uid).Populated()
	}
	if len(m.pins) == len(stored) {
		return nil
	}
	return numa.Save(c.PinFile, m.pins)
}

// Wants reports whether the pod is one to pin, and has no pin yet.
func (m *Manager) Wants(pod *corev1.Pod) bool {
	return m.config.Pin && lifecycle.QOSClass(pod) == corev1.PodQOSGuaranteed && m.Nodes(pod.UID) == nil
}

// Strict reports whether a pinned pod must have everything on one NUMA node.
func (m *Manager) Strict() bool { return m.config.Strict }

// Nodes returns the NUMA nodes of a pod's pin, or nil.
func (m *Manager) Nodes(pod types.UID) []int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.pins[pod].Nodes
}

// Pods returns those that have a pin.
func (m *Manager) Pods() []types.UID {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Sorted(maps.Keys(m.pins))
}

// Pin gives the pod its CPUs and memory, durably, or returns a numa.AffinityError. Confine puts them in force.
func (m *Manager) Pin(pod *corev1.Pod, near []numa.Hardware) error {
	need := numa.NeedOf(pod)
	need.Near = near
	m.mu.Lock()
	defer m.mu.Unlock()
	gone := numa.Pin{CPUs: m.offer.CPUs().Difference(online()).List()}
	free := m.offer.Without(append(slices.Collect(maps.Values(m.pins)), gone)...)
	pin, err := numa.Decide(free, need, m.config.Strict)
	if err != nil {
		return err
	}
	if len(pin.CPUs) >= m.shared().Size() { // Older pins may hold the CPUs that are now meant to be shared.
		return numa.AffinityError("the pod's exclusive CPUs would leave none for other pods")
	}
	next := maps.Clone(m.pins)
	next[pod.UID] = pin
	return m.record(next)
}

// Unpin gives the CPUs and memory of a pod that has stopped back to the rest.
func (m *Manager) Unpin(ctx context.Context, pod types.UID) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if _, pinned := m.pins[pod]; !pinned {
		return nil
	}
	next := maps.Clone(m.pins)
	delete(next, pod)
	if err := m.record(next); err != nil {
		return err
	}
	if err := m.share(ctx); err != nil {
		// The pod itself is done with, and the next change tries again.
		m.config.Log.Warn("cannot give a pod's CPUs back to the rest", "error", err)
	}
	return nil
}

func (m *Manager) record(pins numa.Pins) error {
	if err := numa.Save(m.config.PinFile, pins); err != nil {
		return fmt.Errorf("record which CPUs pods have: %w", err)
	}
	m.pins = pins
	return nil
}

// online returns the machine's CPUs as they are now, since they can be plugged in and out.
func online() cpuset.CPUSet {
	return machine.CPUSet(os.DirFS(cgroup.Root), "cpuset.cpus.effective")
}

// shared returns the CPUs that no pod has to itself.
func (m *Manager) shared() cpuset.CPUSet {
	shared := online()
	for _, pin := range m.pins {
		shared = shared.Difference(cpuset.New(pin.CPUs...))
	}
	return shared
}

// share keeps each class and each Guaranteed pod on the shared CPUs and its own.
// The kernel then does the same for every container within them, running or yet to start.
func (m *Manager) share(ctx context.Context) error {
	if !m.hasCPUSets() {
		return nil
	}
	own := map[cgroup.Group]cpuset.CPUSet{}
	for uid, pin := range m.pins {
		own[m.group(corev1.PodQOSGuaranteed, uid)] = cpuset.New(pin.CPUs...).Intersection(online())
	}
	groups, err := m.config.Top.Children()
	shared := m.shared()
	for _, group := range groups {
		err = errors.Join(err, group.SetCPUs(ctx, shared.Union(own[group])))
	}
	return err
}

// cpusOf returns the cpuset for one container of a pinned pod. One with no CPUs of
// its own gets all but the pod's, which its pod's cgroup narrows to the shared ones.
func (m *Manager) cpusOf(pin numa.Pin, container string) cpuset.CPUSet {
	switch own := pin.Containers[container]; {
	case len(own) > 0:
		return cpuset.New(own...)
	case len(pin.Pool) > 0:
		return cpuset.New(pin.Pool...)
	default:
		return online().Difference(cpuset.New(pin.CPUs...))
	}
}

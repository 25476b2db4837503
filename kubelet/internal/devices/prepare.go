package devices

import (
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/host/kubeletdir/checkpoint"
)

// Edits is what plugins add to a container's CRI configuration. Where two name
// the same variable, path or key, the first resource by name wins.
type Edits struct {
	Envs        []*runtimeapi.KeyValue
	Mounts      []*runtimeapi.Mount
	Devices     []*runtimeapi.Device
	Annotations map[string]string
	CDIDevices  []*runtimeapi.CDIDevice
	// MountOptions has those of the Mounts that come from CDI, by their path in the container.
	MountOptions map[string][]string
}

// Prepare readies a container's devices. Call it after Allocate, before every
// start of the container. It returns ErrNoPlugin while a plugin is away
// that wants a say in starts, or might: a path granted before a reboot may by
// now lead to another disk.
func (m *Manager) Prepare(ctx context.Context, pod *corev1.Pod, container *corev1.Container) (Edits, error) {
	var edits Edits
	held := m.grantsOf(pod.UID)
	for _, d := range demandsOf(pod) {
		if d.container != container.Name {
			continue
		}
		g, found := grantFor(d, held)
		if !found && m.maySkip(pod, d.resource) {
			continue
		}
		if !found {
			return Edits{}, fmt.Errorf("container %s has not been allocated its %s", d.container, d.resource)
		}
		if err := m.preStart(ctx, g); err != nil {
			return Edits{}, err
		}
		edits.add(g.Response)
	}
	return edits, nil
}

func (m *Manager) preStart(ctx context.Context, g checkpoint.Grant) error {
	var p plugin
	m.mu.Lock()
	if registered := m.plugins[g.Resource]; registered != nil {
		p = *registered
	}
	m.mu.Unlock()
	if p.options != nil && !p.options.PreStartRequired {
		return nil
	}
	if !p.live {
		return fmt.Errorf("%w %s", ErrNoPlugin, g.Resource)
	}
	// Plugins read the checkpoint to learn whose devices these are.
	if _, damage := checkpoint.Read(m.config.Dir); damage != nil {
		m.config.Log.Warn("writing the device checkpoint again", "because", damage)
		if err := m.record(g.Pod, m.grantsOf(g.Pod)); err != nil {
			return err
		}
	}
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if _, err := p.client.PreStartContainer(ctx, &pluginapi.PreStartContainerRequest{DevicesIds: g.Devices.IDs()}); err != nil {
		return fmt.Errorf("prepare %s for container %s: %w", g.Resource, g.Container, err)
	}
	return nil
}

func (e *Edits) add(r *pluginapi.ContainerAllocateResponse) {
	for _, key := range slices.Sorted(maps.Keys(r.Envs)) {
		e.Envs = appendNew(e.Envs, (*runtimeapi.KeyValue).GetKey, &runtimeapi.KeyValue{Key: key, Value: []byte(r.Envs[key])})
	}
	for _, m := range r.Mounts {
		e.Mounts = appendNew(e.Mounts, (*runtimeapi.Mount).GetContainerPath,
			&runtimeapi.Mount{ContainerPath: m.ContainerPath, HostPath: m.HostPath, Readonly: m.ReadOnly})
	}
	for _, d := range r.Devices {
		e.Devices = appendNew(e.Devices, (*runtimeapi.Device).GetContainerPath,
			&runtimeapi.Device{ContainerPath: d.ContainerPath, HostPath: d.HostPath, Permissions: d.Permissions})
	}
	for _, d := range r.CdiDevices {
		e.CDIDevices = appendNew(e.CDIDevices, (*runtimeapi.CDIDevice).GetName, &runtimeapi.CDIDevice{Name: d.Name})
	}
	if len(r.Annotations) > 0 {
		merged := maps.Clone(r.Annotations)
		maps.Copy(merged, e.Annotations)
		e.Annotations = merged
	}
}

func appendNew[T any](items []T, key func(T) string, item T) []T {
	if slices.ContainsFunc(items, func(other T) bool { return key(other) == key(item) }) {
		return items
	}
	return append(items, item)
}

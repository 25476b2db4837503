package volume

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/host/teardown"
	"berth.io/berth/kubelet/internal/environment"
	"berth.io/berth/kubelet/internal/mounts"
)

// Mounts returns what the runtime is to mount in the container, and binds its
// sub-paths. Call it before each start. It fails if a volume is not as SetUp left it.
func (m *Manager) Mounts(pod *corev1.Pod, container *corev1.Container, env map[string]string) ([]*runtimeapi.Mount, []*runtimeapi.Device, error) {
	unlock, err := m.lockPod(context.Background(), pod.UID)
	if err != nil {
		return nil, nil, err
	}
	defer unlock()
	var all []*runtimeapi.Mount
	for i := range container.VolumeMounts {
		mount, err := m.mount(pod, container, i, env)
		if err != nil {
			return nil, nil, fmt.Errorf("volume %q: %w", container.VolumeMounts[i].Name, err)
		}
		all = append(all, mount)
	}
	var devices []*runtimeapi.Device
	for _, wanted := range container.VolumeDevices {
		device, err := m.device(pod, wanted)
		if err != nil {
			return nil, nil, fmt.Errorf("volume %q: %w", wanted.Name, err)
		}
		devices = append(devices, device)
	}
	return all, devices, nil
}

func (m *Manager) mount(pod *corev1.Pod, container *corev1.Container, index int, env map[string]string) (*runtimeapi.Mount, error) {
	wanted := container.VolumeMounts[index]
	from, err := m.locate(pod, wanted.Name)
	if err != nil {
		return nil, err
	}
	if from.block {
		return nil, errors.New("its volumeMode is Block, so it belongs in volumeDevices")
	}
	mount := &runtimeapi.Mount{
		ContainerPath:     filepath.Join("/", wanted.MountPath),
		HostPath:          from.path,
		Readonly:          wanted.ReadOnly || from.readOnly,
		SelinuxRelabel:    from.relabel,
		RecursiveReadOnly: ptr.Deref(wanted.RecursiveReadOnly, "") == corev1.RecursiveReadOnlyEnabled,
	}
	switch mode := ptr.Deref(wanted.MountPropagation, corev1.MountPropagationNone); mode {
	case corev1.MountPropagationNone:
		mount.Propagation = runtimeapi.MountPropagation_PROPAGATION_PRIVATE
	case corev1.MountPropagationHostToContainer:
		mount.Propagation = runtimeapi.MountPropagation_PROPAGATION_HOST_TO_CONTAINER
	case corev1.MountPropagationBidirectional:
		mount.Propagation = runtimeapi.MountPropagation_PROPAGATION_BIDIRECTIONAL
	default:
		return nil, fmt.Errorf("mountPropagation %q is not supported", mode)
	}
	if mount.Propagation == runtimeapi.MountPropagation_PROPAGATION_BIDIRECTIONAL && from.ownRoot {
		if err := m.detachDeadFUSE(pod.UID, mount.HostPath, from.mounted); err != nil {
			return nil, err
		}
	}
	// containerd checks that the path is on a shared mount, and follows no link but the last to find that.
	if mount.Propagation != runtimeapi.MountPropagation_PROPAGATION_PRIVATE {
		if resolved, err := filepath.EvalSymlinks(from.path); err == nil {
			mount.HostPath = resolved
		}
	}

	sub, err := subPath(wanted, env)
	if err != nil {
		return nil, err
	}
	if sub == "" {
		return mount, nil
	}
	if err := errors.Join(checkName("name", wanted.Name), checkName("container", container.Name)); err != nil {
		return nil, err
	}
	mount.HostPath = filepath.Join(m.PodDir(pod.UID), subPathsDir, wanted.Name, container.Name, strconv.Itoa(index))
	if err := m.attempt(question{pod.UID, mount.HostPath}, func() error { return bindSubPath(from.path, sub, mount.HostPath) }); err != nil {
		// The expression is named rather than its value, which may come from a Secret.
		return nil, fmt.Errorf("subPath %q: %w", wanted.SubPath+wanted.SubPathExpr, err)
	}
	return mount, nil
}

// bindSubPath has another process try a path that may lead into a FUSE mount. A thread
// that waited for a hung daemon would keep this one from ever exiting.
func bindSubPath(root, sub, target string) error {
	if resolved, err := filepath.EvalSymlinks(filepath.Dir(root)); err == nil && filepath.IsLocal(sub) && teardown.HasFUSE(filepath.Join(resolved, filepath.Base(root))) {
		// Only whether they return matters. Both are asked again, here and by the runtime.
		_, _ = command.Run(context.Background(), "stat", "--dereference", "--", filepath.Join(root, sub))
		_, _ = command.Run(context.Background(), "stat", "--file-system", "--", filepath.Join(root, sub))
	}
	return mounts.BindSubPath(root, sub, target)
}

// detachDeadFUSE removes what an earlier run of a container has left on a volume's root, which no runtime could mount again.
func (m *Manager) detachDeadFUSE(pod types.UID, path string, keepBase bool) error {
	return m.attempt(question{pod, path}, func() error { return teardown.DetachDeadFUSE(path, keepBase) })
}

// subPath refuses an empty variable, which would widen the mount.
func subPath(mount corev1.VolumeMount, env map[string]string) (path string, err error) {
	if mount.SubPathExpr == "" {
		return mount.SubPath, nil
	}
	path = environment.Expand(mount.SubPathExpr, func(name string) (string, bool) {
		if env[name] == "" {
			err = fmt.Errorf("subPathExpr %q: variable %s is empty or not set", mount.SubPathExpr, name)
		}
		return env[name], true
	})
	return path, err
}

func (m *Manager) device(pod *corev1.Pod, wanted corev1.VolumeDevice) (*runtimeapi.Device, error) {
	from, err := m.locate(pod, wanted.Name)
	if err != nil {
		return nil, err
	}
	if !from.block {
		return nil, errors.New("it is not a claim with volumeMode Block, so it belongs in volumeMounts")
	}
	device := &runtimeapi.Device{ContainerPath: filepath.Join("/", wanted.DevicePath), HostPath: from.path, Permissions: "mrw"}
	if from.readOnly {
		device.Permissions = "r"
	}
	return device, nil
}

// location is where a ready volume is on the node.
type location struct {
	path            string
	block, readOnly bool
	// relabel says that a runtime under SELinux is to give its files the container's label.
	relabel bool
	// ownRoot says that only a container can have mounted FUSE on path. mounted says that the volume is a mount itself.
	ownRoot, mounted bool
}

var errNotReady = errors.New("it is not set up")

func (m *Manager) locate(pod *corev1.Pod, name string) (location, error) {
	for i := range pod.Spec.Volumes {
		switch v := &pod.Spec.Volumes[i]; {
		case v.Name != name:
		case v.HostPath != nil:
			return m.locateHostPath(pod.UID, v.HostPath, false)
		case claimName(pod, v) != "":
			return m.locateClaim(pod, v)
		default:
			return m.locateLocal(pod, v)
		}
	}
	return location{}, errors.New("the pod has no such volume")
}

func (m *Manager) locateLocal(pod *corev1.Pod, v *corev1.Volume) (location, error) {
	dir, err := m.localDir(pod, v)
	if err != nil {
		return location{}, err
	}
	if ready, err := dir.ready(); !ready {
		return location{}, errors.Join(errNotReady, err)
	}
	return location{path: dir.path, readOnly: dir.projected, relabel: true, ownRoot: true, mounted: dir.inMemory}, nil
}

func (m *Manager) locateClaim(pod *corev1.Pod, v *corev1.Volume) (location, error) {
	p, err := m.publicationOf(pod.UID, claimName(pod, v))
	if p == nil {
		return location{}, errors.Join(errNotReady, err)
	}
	if published, err := m.published(*p); !published || p.needsGroup() {
		return location{}, errors.Join(errNotReady, err)
	}
	found := location{path: p.path(), block: p.Block, readOnly: p.ReadOnly || asksReadOnly(v)}
	if p.HostPath != nil {
		return m.locateHostPath(pod.UID, p.HostPath, found.readOnly)
	}
	if err := m.checkAnswers(pod.UID, found.path); err != nil {
		return location{}, err
	}
	found.ownRoot, found.mounted = p.Driver == v1alpha1.CSIDriverName || p.Driver == localDriver, true
	found.relabel = !p.Block && !found.readOnly && p.Driver != nfsDriver && mounts.HoldsLabels(found.path)
	return found, nil
}

func (m *Manager) locateHostPath(pod types.UID, source *corev1.HostPathVolumeSource, readOnly bool) (location, error) {
	if err := m.setUpHostPath(pod, source); err != nil {
		return location{}, err
	}
	return location{path: source.Path, readOnly: readOnly}, m.checkAnswers(pod, source.Path)
}

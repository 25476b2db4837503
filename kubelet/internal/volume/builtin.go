package volume

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/teardown"
	"berth.io/berth/kubelet/internal/mounts"
)

// The drivers of the volumes that the kubelet mounts itself, by upstream's names. No CSI driver's has a slash.
const (
	localDriver    = "kubernetes.io/local-volume"
	hostPathDriver = "kubernetes.io/host-path"
	nfsDriver      = "kubernetes.io/nfs"
)

func (id volumeID) builtin() bool { return strings.Contains(id.Driver, "/") }

// planBuiltin completes the plan of a local, hostPath or nfs volume.
func (m *Manager) planBuiltin(p *plan, pod *corev1.Pod) error {
	spec := p.pv.Spec
	p.Handle = p.name
	p.ReadOnly = p.ReadOnly || slices.Contains(strings.Split(strings.Join(spec.MountOptions, ","), ","), "ro")
	switch {
	case spec.Local != nil:
		p.Driver, p.SetGroup = localDriver, fsGroup(pod) != nil && !p.Block && !p.ReadOnly
		return m.planLocal(p)
	case spec.HostPath == nil && spec.NFS == nil:
		return fmt.Errorf("PersistentVolume %s is of a kind that is not supported: use csi, local, hostPath or nfs", p.name)
	case p.Block:
		return fmt.Errorf("PersistentVolume %s has volumeMode Block, which only a csi or local volume can have", p.name)
	case spec.HostPath != nil:
		p.Driver, p.HostPath = hostPathDriver, spec.HostPath
		return nil
	}
	p.Driver, p.ReadOnly = nfsDriver, p.ReadOnly || spec.NFS.ReadOnly
	if !p.exclusive {
		// Each pod mounts the export for itself, so none need wait for another's lock while the server is away.
		p.Handle += "/" + string(pod.UID)
	}
	return nil
}

func (m *Manager) planLocal(p *plan) error {
	path := p.pv.Spec.Local.Path
	if err := checkHostPath("local.path", path); err != nil {
		return err
	}
	info, err := ask(m, question{p.pod, path}, setUpPatience, func() (fs.FileInfo, error) { return os.Stat(path) })
	switch {
	case err != nil:
		return fmt.Errorf("PersistentVolume %s: local.path: %w", p.name, err)
	case info.Mode().Type() == fs.ModeDevice:
		p.Staged = !p.Block
	case p.Block:
		return fmt.Errorf("PersistentVolume %s has volumeMode Block, and its local.path %s is not a block device", p.name, path)
	case !info.IsDir():
		return fmt.Errorf("PersistentVolume %s: local.path %s is neither a directory nor a block device", p.name, path)
	}
	return nil
}

// publishBuiltin needs the volume's lock, and its record.
func (m *Manager) publishBuiltin(ctx context.Context, p *plan) error {
	switch {
	case p.HostPath != nil:
		return m.setUpHostPath(p.pod, p.HostPath)
	case p.Block:
		device, err := m.reserveDevice(ctx, p)
		if err != nil {
			return err
		}
		return p.linkDevice(device.Path)
	}
	if mounted, err := mounts.IsMounted(p.target()); mounted || err != nil {
		return err
	}
	if err := os.MkdirAll(p.target(), 0o750); err != nil {
		return err
	}
	if p.Driver == nfsDriver {
		return mountNFS(ctx, p)
	}
	source, options := p.pv.Spec.Local.Path, slices.Clone(p.pv.Spec.MountOptions)
	if p.Staged {
		if err := m.stageDevice(ctx, p); err != nil {
			return err
		}
		source = p.stagingPath()
	}
	if p.ReadOnly {
		options = append(options, "ro")
	}
	if err := errors.Join(unbind(p.file(scratchDir)), os.Mkdir(p.file(scratchDir), 0o700)); err != nil {
		return err
	}
	return filesystem.BindWith(source, p.target(), p.file(scratchDir), options)
}

// unpublishBuiltin needs the volume's lock.
func (m *Manager) unpublishBuiltin(p publication) error {
	if err := p.forgetProgress(); err != nil {
		return err
	}
	p.Block = false // A record that was lost does not say, so both forms are removed.
	if p.Driver == nfsDriver {
		// The kernel goes on trying to write to a server that is away, and nothing need wait for that.
		if err := errors.Join(teardown.Clear(p.target()), teardown.Detach(p.target())); err != nil {
			return err
		}
	}
	if err := errors.Join(unbind(p.target()), unbind(p.file(scratchDir))); err != nil {
		return err
	}
	users, err := m.otherUsers(p)
	if err != nil || !p.Staged || slices.ContainsFunc(users, func(user publication) bool { return user.Staged }) {
		return err
	}
	if err := filesystem.Release(p.stagingPath()); err != nil {
		return err
	}
	return files.Remove(p.stagingPath())
}

// unbind removes a mount and its directory, and no mount of its source's. It fails rather than delete a file.
func unbind(path string) error {
	if err := teardown.Clear(path); err != nil {
		return err
	}
	if err := teardown.Unmount(path); err != nil {
		return err
	}
	return files.Remove(path)
}

// builtinPublications returns what the pod's directory says of the volumes that the kubelet has mounted itself.
func (m *Manager) builtinPublications(p publication) (found []publication, failure error) {
	dir := filepath.Join(m.PodDir(p.pod), recordsDir)
	if !files.Exists(dir) {
		return nil, nil
	}
	for _, driver := range []string{localDriver, hostPathDriver, nfsDriver} {
		names, err := subdirectories(filepath.Join(dir, pluginName(driver)))
		failure = errors.Join(failure, err)
		for _, p.name = range names {
			if p.record, err = readRecord(filepath.Join(dir, pluginName(driver), p.name, recordFile)); err != nil {
				// The path says all that is needed to take it down.
				p.record = record{volumeID: volumeID{driver, p.name}, Staged: driver == localDriver}
			}
			found = append(found, p)
		}
	}
	return found, failure
}

// pluginName is a builtin driver's name as a directory's.
func pluginName(driver string) string { return strings.ReplaceAll(driver, "/", "~") }

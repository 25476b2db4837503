package mounter

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/driver/fuse/caller"
	"berth.io/berth/internal/driver/fuse/options"
	"berth.io/berth/internal/driver/fuse/record"
	"berth.io/berth/internal/driver/fuse/share"
	"berth.io/berth/internal/driver/fuse/wire"
	"berth.io/berth/internal/host/fusectl"
)

// target is a mount point that has passed its checks.
type target struct {
	fd int
	// path is the container's. hostPath is set if fd is on the node's side of a volume.
	path, hostPath string
}

// mount replies itself if it succeeds, since a mount whose descriptor does not arrive must be undone.
func (m *mounter) mount(request wire.Mount) error {
	asked, err := options.Parse(request.Options)
	if err != nil {
		return err
	}
	allowed, err := asked.Restrict()
	if err != nil {
		return err
	}
	control, err := fusectl.Open()
	if err != nil {
		return err
	}
	if err := m.checkLimit(control); err != nil {
		return err
	}
	at, err := m.target(request.Point)
	if err != nil {
		return err
	}
	device, err := unix.Open("/dev/fuse", unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open the node's /dev/fuse: %w", err)
	}
	root, connection, err := m.create(device, at, allowed)
	if err != nil {
		return fmt.Errorf("make the filesystem: %w", err)
	}
	made := record.Mount{
		Container: m.Container, Connection: connection, Serial: control.Serial(connection),
		Type: allowed.Type(), UID: m.User.UID, GID: m.User.GID, Path: at.path, HostPath: at.hostPath,
	}
	if made.PIDNamespace, err = caller.OwnPIDNamespace(); err != nil {
		return err
	}
	if err := m.Records.Save(made); err != nil {
		return fmt.Errorf("record the mount: %w", err)
	}
	err = m.onSideOf(made, func() error {
		if err := unix.MoveMount(root, "", at.fd, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH); err != nil {
			return os.NewSyscallError("move_mount", err)
		}
		err := wire.Reply(connectionDescriptor, nil, device)
		if err != nil {
			err = errors.Join(err, unix.Unmount(fmt.Sprint("self/fd/", root), unix.MNT_DETACH))
		}
		return err
	})
	if err != nil {
		err = errors.Join(err, m.Records.Remove(made))
	}
	return err
}

// checkLimit counts a filesystem for as long as it exists, which a lazy unmount does not end.
func (m *mounter) checkLimit(control fusectl.Control) error {
	mounts, err := m.Records.OfPod(m.Container.Pod)
	if err != nil || len(mounts) < MaxMounts {
		return err
	}
	count := 0
	for _, mount := range mounts {
		if control.Serial(mount.Connection) != 0 {
			count++
		} else if err := m.Records.Remove(mount); err != nil {
			return err
		}
	}
	if count >= MaxMounts {
		return fmt.Errorf("the pod has %d FUSE mounts, which is the limit", MaxMounts)
	}
	return nil
}

func (m *mounter) target(descriptor uint16) (target, error) {
	point, err := m.borrow(descriptor)
	if err != nil {
		return target{}, err
	}
	at := target{fd: point.fd}
	err = m.inContainer(func() (err error) {
		at.path, err = os.Readlink(fmt.Sprint("self/fd/", point.fd))
		return err
	})
	if err != nil {
		return target{}, err
	}
	if share.IsVolume(point.mount) {
		return m.targetInVolume(point, at.path)
	}
	if err := checkPlace(m.table, point, at.path); err != nil {
		return target{}, err
	}
	return at, checkAccess(point.fd, m.User)
}

// create returns a mount that is attached nowhere. No option passes through a list, so none can pose as another.
func (m *mounter) create(device int, at target, o options.Options) (root int, _ fusectl.Connection, _ error) {
	var point unix.Stat_t
	if err := unix.Fstat(at.fd, &point); err != nil {
		return -1, 0, err
	}
	setup, err := unix.Fsopen("fuse", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, 0, err
	}
	defer unix.Close(setup)
	settings := append(o.ForKernel(device, point.Mode, m.User.UID, m.User.GID), "source="+o.Source)
	if o.Subtype != "" {
		settings = append(settings, "subtype="+o.Subtype)
	}
	for flag, name := range map[uintptr]string{unix.MS_RDONLY: "ro", unix.MS_SYNCHRONOUS: "sync", unix.MS_DIRSYNC: "dirsync"} {
		if o.Flags&flag != 0 {
			settings = append(settings, name)
		}
	}
	for _, setting := range settings {
		if name, value, hasValue := strings.Cut(setting, "="); hasValue {
			err = unix.FsconfigSetString(setup, name, value)
		} else {
			err = unix.FsconfigSetFlag(setup, name)
		}
		if err != nil {
			return -1, 0, fmt.Errorf("the mount option %q: %w", setting, err)
		}
	}
	if err := unix.FsconfigCreate(setup); err != nil {
		return -1, 0, err
	}
	if root, err = unix.Fsmount(setup, unix.FSMOUNT_CLOEXEC, attributes(o.Flags)); err != nil {
		return -1, 0, err
	}
	var stat unix.Statx_t
	err = unix.Statx(root, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, 0, &stat)
	return root, fusectl.ByDevice(stat.Dev_major, stat.Dev_minor), err
}

// attributes restates the flags of mount(2) for fsmount(2).
func attributes(flags uintptr) (set int) {
	for flag, attribute := range map[uintptr]int{
		unix.MS_RDONLY: unix.MOUNT_ATTR_RDONLY, unix.MS_NOSUID: unix.MOUNT_ATTR_NOSUID, unix.MS_NODEV: unix.MOUNT_ATTR_NODEV,
		unix.MS_NOEXEC: unix.MOUNT_ATTR_NOEXEC, unix.MS_NOATIME: unix.MOUNT_ATTR_NOATIME, unix.MS_STRICTATIME: unix.MOUNT_ATTR_STRICTATIME,
		unix.MS_NODIRATIME: unix.MOUNT_ATTR_NODIRATIME, unix.MS_NOSYMFOLLOW: unix.MOUNT_ATTR_NOSYMFOLLOW,
	} {
		if flags&flag != 0 {
			set |= attribute
		}
	}
	return set
}

// onSideOf runs do in the mount namespace in which the mount is made, with /proc as the working directory.
func (m *mounter) onSideOf(mount record.Mount, do func() error) error {
	if mount.HostPath == "" {
		return m.inContainer(do)
	}
	if err := unix.Fchdir(m.proc); err != nil {
		return err
	}
	return do()
}

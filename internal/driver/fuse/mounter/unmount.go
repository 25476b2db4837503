package mounter

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/driver/fuse/record"
	"berth.io/berth/internal/driver/fuse/wire"
	"berth.io/berth/internal/host/fusectl"
)

// busyPatience outlasts a probe, and the mounter that made the mount.
const busyPatience = 200 * time.Millisecond

var errNotOurs = errors.New("berth has mounted nothing there for this pod")

func (m *mounter) unmount(request wire.Unmount) error {
	parent, err := m.borrow(request.Parent)
	if err != nil {
		return err
	}
	if fusectl.IsFUSE(parent.mount) {
		return errNotOurs
	}
	for deadline := time.Now().Add(busyPatience); ; time.Sleep(busyPatience / 20) {
		if err := m.unmountOnce(parent, request); !errors.Is(err, unix.EBUSY) || time.Now().After(deadline) {
			return err
		}
	}
}

func (m *mounter) unmountOnce(parent file, request wire.Unmount) error {
	mount, err := m.recordAt(parent, string(request.Name))
	if err != nil {
		return err
	}
	if m.User.UID != 0 && m.User.UID != mount.UID {
		return fmt.Errorf("it belongs to user %d", mount.UID)
	}
	// Only a container that shares the parent could swap the name meanwhile, and that can remove any mount in it anyway.
	path := mount.HostPath
	if path == "" {
		path = fmt.Sprintf("self/fd/%d/%s", parent.fd, request.Name)
	}
	if request.Lazy {
		return m.onSideOf(mount, func() error { return unix.Unmount(path, unix.UMOUNT_NOFOLLOW|unix.MNT_DETACH) })
	}
	if err := m.onSideOf(mount, func() error { return unix.Unmount(path, unix.UMOUNT_NOFOLLOW) }); err != nil {
		return err
	}
	return m.Records.Remove(mount)
}

// recordAt returns the record of the mount that has that name in parent.
func (m *mounter) recordAt(parent file, name string) (record.Mount, error) {
	fd, err := unix.Openat(parent.fd, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return record.Mount{}, err
	}
	defer unix.Close(fd)
	root, err := m.describe(fd)
	if err != nil || !root.isMountRoot() || !fusectl.IsFUSE(root.mount) {
		return record.Mount{}, errNotOurs
	}
	mounts, err := m.Records.OfPod(m.Container.Pod)
	if err != nil {
		return record.Mount{}, err
	}
	i := slices.IndexFunc(mounts, func(mount record.Mount) bool {
		if mount.HostPath != "" {
			return mount.Is(root.mount) && mount.IsOnHost()
		}
		return mount.Is(root.mount) && mount.Container == m.Container
	})
	if i < 0 {
		return record.Mount{}, errNotOurs
	}
	return mounts[i], nil
}

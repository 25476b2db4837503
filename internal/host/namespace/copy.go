package namespace

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// errMissedMount means that a copy of the mount namespace may lack a mount that ours has.
var errMissedMount = errors.New("the machine's mounts keep changing")

// InCopy runs prepare and then use on a disposable thread, in a copy of our mount namespace.
// It starts again with a new copy if MountPrivately, in prepare, may have missed a mount.
func InCopy(prepare, use func() error) (err error) {
	for range 100 {
		err = Disposable(func() error {
			if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
				return fmt.Errorf("make a mount namespace: %w", err)
			}
			if err := prepare(); err != nil {
				return err
			}
			return use()
		})
		if !errors.Is(err, errMissedMount) {
			break
		}
	}
	return err
}

// MountPrivately is for InCopy's prepare. It mounts in the copy only, and other mounts beside
// target go on propagating both ways. Before Linux 5.15, they then propagate only into the copy.
func MountPrivately(source, target, fstype string, flags uintptr) error {
	beneath, err := Containing(target)
	if err != nil {
		return err
	}
	point := beneath.Mountpoint
	// A clone remembers the mount's peers while the mount itself is out of their group.
	peer, err := unix.OpenTree(unix.AT_FDCWD, point, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	cloned := err == nil
	if cloned {
		defer unix.Close(peer)
	}
	if err := unix.Mount("", point, "", unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("isolate %s: %w", point, err)
	}
	if err := unix.Mount(source, target, fstype, flags, ""); err != nil {
		return fmt.Errorf("mount %s: %w", target, err)
	}
	if !cloned || point == target || !isShared(beneath) || !canRejoin() {
		return nil
	}
	return rejoin(point, peer)
}

// canRejoin relies on the kernel checking flags before descriptors.
func canRejoin() bool {
	return errors.Is(unix.MoveMount(-1, "", -1, "", unix.MOVE_MOUNT_SET_GROUP|unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH), unix.EBADF)
}

// rejoin gives the mount at point the propagation of peer. The kernel does that only for
// a private mount, which hears of no other, so the original namespace is watched meanwhile.
func rejoin(point string, peer int) error {
	table, err := unix.Open("/proc/self/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0) // It is the main thread's.
	if err != nil {
		return os.NewSyscallError("open mountinfo", err)
	}
	defer unix.Close(table)
	if err = unix.Mount("", point, "", unix.MS_PRIVATE, ""); err == nil {
		err = unix.MoveMount(peer, "", unix.AT_FDCWD, point, unix.MOVE_MOUNT_SET_GROUP|unix.MOVE_MOUNT_F_EMPTY_PATH)
	}
	if err != nil {
		return fmt.Errorf("share %s again: %w", point, err)
	}
	if changed, err := unix.Poll([]unix.PollFd{{Fd: int32(table), Events: unix.POLLPRI}}, 0); changed != 0 || err != nil {
		return errMissedMount
	}
	return nil
}

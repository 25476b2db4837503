package filesystem

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/blockdev"
)

// Release unmounts a filesystem that no pod has any longer from the path at which
// it was mounted first, and frees it of what would keep it live all the same.
func Release(path string) error {
	mounted, _ := At(path) // One that the kernel has shut down does not answer.
	var root unix.Statx_t
	known := unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW|unix.AT_STATX_DONT_SYNC, unix.STATX_MODE, &root) == nil
	if err := Unmount(path); err != nil || mounted == nil || !known {
		return err
	}
	device := blockdev.Node{Number: mounted.Device}
	if !Live(device) {
		return nil
	}
	if table, err := ReadTable(); err != nil || len(table.Of(device)) > 0 {
		return err
	}
	// Removing a mount point frees its copies in the namespaces that the unmount did not reach.
	if unix.Rmdir(path) == nil {
		if err := os.Mkdir(path, 0o750); err != nil {
			return err
		}
	}
	if !Live(device) {
		return nil
	}
	return detachLoopsOn(unix.Mkdev(root.Dev_major, root.Dev_minor))
}

// detachLoopsOn detaches the loop devices that a tenant has put over its files. One that is open goes when it is closed.
func detachLoopsOn(filesystem uint64) error {
	attached, failures := filepath.Glob("/sys/block/loop*/loop")
	for _, dir := range attached {
		loop, err := os.Open("/dev/" + filepath.Base(filepath.Dir(dir)))
		if err != nil {
			continue
		}
		if status, err := unix.IoctlLoopGetStatus64(int(loop.Fd())); err == nil && status.Device == filesystem {
			if err := unix.IoctlSetInt(int(loop.Fd()), unix.LOOP_CLR_FD, 0); err != nil && !errors.Is(err, unix.ENXIO) {
				failures = errors.Join(failures, fmt.Errorf("detach %s: %w", loop.Name(), err))
			}
		}
		_ = loop.Close() // It was only read.
	}
	return failures
}

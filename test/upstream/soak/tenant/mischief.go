package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"unsafe"

	"golang.org/x/sys/unix"

	"berth.io/berth/test/upstream/soak/journal"
)

// mountPoint is where a tenant mounts inside its volume.
const mountPoint = "mounted"

// obey does the mischief that the soak has ordered, if it has.
func (t *tenant) obey() error {
	mischief, err := t.journal.Ordered(t.pod)
	if mischief == "" {
		return err
	}
	switch mischief {
	case journal.Detach:
		err = t.medium.use(func(file *os.File) error { return unix.IoctlSetInt(int(file.Fd()), unix.LOOP_CLR_FD, 0) })
	case journal.Discard:
		err = t.medium.use(t.discard)
	case journal.Mount:
		err = mountStuck(filepath.Join(filepath.Dir(t.medium.path), mountPoint))
	}
	// berth is free to refuse any of them.
	return t.journal.Obeyed(t.pod, err)
}

// discard gives back all that holds no data: a filesystem's free blocks, or the gap after a device's first block.
func (t *tenant) discard(file *os.File) error {
	const fitrim = 0xc0185879
	request, span := uintptr(fitrim), [3]uint64{0, 1 << 62, 0}
	if t.medium.size != fileBytes {
		request, span = unix.BLKDISCARD, [3]uint64{blockBytes, uint64(t.layout.blockOf(1)-1) * blockBytes}
	}
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, file.Fd(), request, uintptr(unsafe.Pointer(&span))); errno != 0 {
		return errno
	}
	return nil
}

// mountStuck leaves a FUSE mount whose daemon never answers, and dies with the tenant.
func mountStuck(path string) error {
	if err := os.Mkdir(path, 0o700); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	fd, err := unix.Open("/dev/fuse", unix.O_RDWR, 0)
	if err != nil {
		return err
	}
	return unix.Mount("stuck", path, "fuse.stuck", 0, fmt.Sprintf("fd=%d,rootmode=40000,user_id=0,group_id=0", fd))
}

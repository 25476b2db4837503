package soak_test

import (
	"errors"
	"os"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/testbed"
)

// disk is a loop device that a Pool selects by its link.
type disk struct {
	t          testing.TB
	file, link string
	// device is empty while the disk is pulled out.
	device string
}

func newDisk(t testing.TB, file, link string) *disk {
	d := &disk{t: t, file: file, link: link}
	check(t, os.WriteFile(file, nil, 0o600))
	check(t, os.Truncate(file, diskBytes))
	d.plug()
	t.Cleanup(func() {
		if d.device != "" {
			testbed.Command(t, "losetup", "--detach", d.device)
		}
	})
	return d
}

// plug attaches the disk under a new kernel name.
func (d *disk) plug() {
	d.device = testbed.AttachLoop(d.t, d.file, 0)
	check(d.t, os.Symlink(d.device, d.link))
}

// pull says whether the disk came out. A loop device does not while it is mounted, open or guarded.
func (d *disk) pull() bool {
	if d.device == "" {
		return false
	}
	d.ifAttached(func(fd int, _ *unix.LoopInfo64) error { return unix.IoctlSetInt(fd, unix.LOOP_CLR_FD, 0) })
	time.Sleep(20 * time.Millisecond)
	stays := func(fd int, status *unix.LoopInfo64) error {
		status.Flags &^= unix.LO_FLAGS_AUTOCLEAR
		return unix.IoctlLoopSetStatus64(fd, status)
	}
	if d.ifAttached(stays) {
		return false
	}
	check(d.t, os.Remove(d.link))
	d.device = ""
	return true
}

// mustPull waits for whoever has the disk open for a moment.
func (d *disk) mustPull() {
	testbed.Eventually(d.t, func() error {
		if !d.pull() {
			return errors.New(d.link + " is in use")
		}
		return nil
	})
}

// ifAttached acts on the device only if this disk's file is still behind it.
func (d *disk) ifAttached(do func(fd int, status *unix.LoopInfo64) error) bool {
	var file unix.Stat_t
	check(d.t, unix.Stat(d.file, &file))
	fd, err := unix.Open(d.device, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	status, err := unix.IoctlLoopGetStatus64(fd)
	if err != nil || status.Device != file.Dev || status.Inode != file.Ino {
		return false
	}
	check(d.t, do(fd, status))
	return true
}

func (d *disk) blank() error {
	data, err := os.ReadFile(d.file)
	if err == nil && slices.ContainsFunc(data, func(b byte) bool { return b != 0 }) {
		err = errors.New(d.file + " still has a tenant's bytes")
	}
	return err
}

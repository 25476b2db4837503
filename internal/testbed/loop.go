package testbed

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/blockdev"
)

// AttachLoop puts a file behind a free loop device, with those LO_FLAGS, and returns the
// device. losetup will not do: when it loses a race for a device it keeps the winner's
// open for a while, which puts off that one's detaching.
func AttachLoop(t testing.TB, file string, flags uint32) string {
	t.Helper()
	if !Isolated() {
		t.Fatal("loop devices need the test bed: give this file the build tag root, and its package testbed.Main")
	}
	for {
		device, err := attachFree(file, flags)
		if err == nil {
			return device
		}
		if !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.ENXIO) {
			t.Fatalf("attach %s to a loop device: %v", file, err)
		}
	}
}

func attachFree(file string, flags uint32) (string, error) {
	backing, err := os.OpenFile(file, os.O_RDWR, 0)
	if err != nil {
		return "", err
	}
	defer backing.Close()
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		return "", err
	}
	defer control.Close()
	index, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
	if err != nil {
		return "", err
	}
	device, err := os.OpenFile(fmt.Sprint("/dev/loop", index), os.O_RDWR, 0)
	if err != nil {
		return "", err
	}
	defer device.Close()
	return device.Name(), unix.IoctlLoopConfigure(int(device.Fd()), &unix.LoopConfig{Fd: uint32(backing.Fd()), Info: unix.LoopInfo64{Flags: flags}})
}

// LoopsUnder returns the loop devices whose backing files lie under dir.
func LoopsUnder(dir string) (devices []string) {
	attached, _ := filepath.Glob("/sys/block/loop*/loop")
	for _, path := range attached {
		if device := "/dev/" + filepath.Base(filepath.Dir(path)); backedUnder(device, dir) {
			devices = append(devices, device)
		}
	}
	return devices
}

func backedUnder(device, dir string) bool {
	backing, _ := os.ReadFile(filepath.Join("/sys/block", filepath.Base(device), "loop/backing_file")) // It goes with a detach.
	return strings.HasPrefix(string(backing), dir+"/")
}

func detachLoops(dir string) (err error) {
	for _, device := range LoopsUnder(dir) {
		if failure := detach(device, dir); !errors.Is(failure, unix.ENXIO) {
			err = errors.Join(err, failure)
		}
	}
	return err
}

// detach looks again once the device is open, since until then it may go, and be another test's.
func detach(device, dir string) error {
	f, err := os.Open(device)
	if err != nil {
		return err
	}
	defer f.Close()
	if !backedUnder(device, dir) {
		return nil
	}
	return errors.Join(os.NewSyscallError("detach "+device, unix.IoctlSetInt(int(f.Fd()), unix.LOOP_CLR_FD, 0)), RemoveGuards(device))
}

// Guards returns berth's guards on a device.
func Guards(device string) []blockdev.Guard {
	number, _ := blockdev.NumberAt(device)
	guards, _ := blockdev.Machine.Holders(func(g blockdev.Guard) bool { return g.Number == number })
	return guards
}

// RemoveGuards takes berth's guards off a device of the test's, as a reboot would.
// Unlike a real disk, a loop device cannot go while it has one.
func RemoveGuards(device string) (err error) {
	for _, guard := range Guards(device) {
		err = errors.Join(err, blockdev.Machine.RemoveGuard(guard))
	}
	return err
}

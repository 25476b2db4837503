package testbed

import (
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/testbed/guest/wire"
)

// DrivesVariable lists the drives that the guest was booted with for NewDrive, smallest first.
const DrivesVariable = "BERTH_TESTBED_DRIVES"

// drivesInUse has the paths of those that a test holds.
var drivesInUse sync.Map

func drives() []string {
	if !wire.InGuest() {
		return nil
	}
	return strings.Fields(os.Getenv(DrivesVariable))
}

// HasDrives reports whether NewDrive returns an emulated drive.
func HasDrives() bool { return len(drives()) > 0 }

// NewDrive returns a blank disk of at least that many bytes, until the test ends. In a guest
// that has drives for this it is one of those, which cannot be detached. Elsewhere it is NewDisk.
func NewDrive(t testing.TB, size int64) *Disk {
	t.Helper()
	if !HasDrives() {
		return NewDisk(t, size)
	}
	for _, path := range drives() {
		if sizeOf(t, path) < size {
			continue
		}
		if _, taken := drivesInUse.LoadOrStore(path, true); taken {
			continue
		}
		t.Cleanup(func() {
			Command(t, "blkdiscard", "--force", path)
			Command(t, "udevadm", "settle")
			drivesInUse.Delete(path)
		})
		d := &Disk{Path: path, File: filepath.Join(t.TempDir(), "drive")}
		Check(t, os.Symlink(path, d.Link()))
		return d
	}
	t.Fatalf("the guest has no free drive of %d bytes", size)
	return nil
}

func sizeOf(t testing.TB, path string) int64 {
	device, err := os.Open(path)
	Check(t, err)
	defer device.Close()
	size, err := device.Seek(0, io.SeekEnd)
	Check(t, err)
	return size
}

// DriveDir returns a path for a file pool. It is on a drive of its own if the guest has drives for tests.
func DriveDir(t testing.TB) string {
	t.Helper()
	dir := t.TempDir()
	if HasDrives() {
		drive := NewDrive(t, 2<<30)
		Command(t, "mkfs.ext4", "-q", drive.Path)
		Command(t, "mount", drive.Path, dir)
		t.Cleanup(func() { Eventually(t, func() error { return unix.Unmount(dir, 0) }) })
	}
	return filepath.Join(dir, "pool")
}

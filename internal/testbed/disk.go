package testbed

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/testbed/guest/wire"
)

// Disk is a loop device that a test made.
type Disk struct {
	// Path is the device node. It is empty while the disk is detached.
	Path string
	// File is the backing file, which is the disk's identity.
	File string
}

// NewDisk attaches a blank disk of that many bytes, until the test ends.
func NewDisk(t testing.TB, size int64) *Disk {
	t.Helper()
	d := &Disk{File: filepath.Join(t.TempDir(), "disk.img")}
	if err := os.WriteFile(d.File, nil, 0o600); err != nil {
		t.Fatal(err)
	}
	if err := os.Truncate(d.File, size); err != nil {
		t.Fatal(err)
	}
	d.Attach(t)
	t.Cleanup(func() { d.Detach(t) })
	return d
}

// Attach plugs the disk in, under the first free kernel name.
func (d *Disk) Attach(t testing.TB) {
	t.Helper()
	d.Path = AttachLoop(t, d.File, 0)
	_ = os.Remove(d.Link()) // Symlink reports a failure.
	if err := os.Symlink(d.Path, d.Link()); err != nil {
		t.Fatal(err)
	}
}

// Link leads to the disk while it is attached. A Pool that outlasts a Detach
// selects by it, since Path may by then be another test's device.
func (d *Disk) Link() string { return d.File + ".link" }

// Detach pulls the disk out, and removes berth's guards from it.
func (d *Disk) Detach(t testing.TB) {
	t.Helper()
	_ = os.Remove(d.Link()) // It is gone already if the disk is detached.
	if err := detachLoops(filepath.Dir(d.File)); err != nil {
		t.Error(err)
	}
	d.Path = ""
}

// Unplug is Detach for a disk that the test has closed. It waits until others have too, and the device has gone.
func (d *Disk) Unplug(t testing.TB) {
	t.Helper()
	d.Detach(t)
	Eventually(t, func() error {
		if left := LoopsUnder(filepath.Dir(d.File)); len(left) > 0 {
			d.Detach(t) // A running berth may have replaced a guard.
			return fmt.Errorf("%v is still attached", left)
		}
		return nil
	})
}

// Deactivate does to the logical volumes on the disks what a reboot would.
// Outside the guest none is ever active.
func Deactivate(t testing.TB, disks ...*Disk) {
	t.Helper()
	var paths []string
	for _, d := range disks {
		if d.Path != "" {
			paths = append(paths, d.Path)
		}
	}
	if wire.InGuest() && len(paths) > 0 {
		Command(t, "lvm", "vgchange", "--activate", "n", "--noudevsync", "--config", "activation/monitoring=0", "--devices", strings.Join(paths, ","))
	}
}

// AddPartition tells the kernel of a partition that no table on the device lists, until the test ends. Its place is in bytes.
func AddPartition(t testing.TB, device string, number int32, start, length int64) {
	t.Helper()
	// The file is not kept open, since the test may want the device to itself.
	change := func(operation int32) error {
		file, err := os.Open(device)
		if err != nil {
			return err
		}
		defer file.Close()
		partition := &unix.BlkpgPartition{Start: start, Length: length, Pno: number}
		request := &unix.BlkpgIoctlArg{Op: operation, Datalen: int32(unsafe.Sizeof(*partition)), Data: (*byte)(unsafe.Pointer(partition))}
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, file.Fd(), unix.BLKPG, uintptr(unsafe.Pointer(request))); errno != 0 {
			return fmt.Errorf("partition %d of %s: %w", number, device, errno)
		}
		return nil
	}
	Check(t, change(unix.BLKPG_ADD_PARTITION))
	// Without partscan it would outlive the disk. The test may have removed it.
	t.Cleanup(func() { _ = change(unix.BLKPG_DEL_PARTITION) })
}

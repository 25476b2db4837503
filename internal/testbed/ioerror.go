package testbed

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"
)

// FailWrite has the disk fail one real write, which the kernel logs as an I/O
// error unless it has just logged many. The write is to path, which is the disk's
// own or, if it is mounted, that of a file on it whose first block is written.
func (d *Disk) FailWrite(t testing.TB, path string) {
	t.Helper()
	block, err := unix.Mmap(-1, 0, 4096, unix.PROT_READ, unix.MAP_ANON|unix.MAP_PRIVATE) // O_DIRECT needs it aligned.
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(block) }()
	device, err := os.OpenFile(path, os.O_WRONLY|unix.O_DIRECT, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer device.Close()
	Command(t, "chattr", "+i", d.File)
	defer Command(t, "chattr", "-i", d.File)
	if _, err := device.Write(block); !errors.Is(err, unix.EIO) {
		t.Fatalf("a write to %s gave %v, though its disk's backing file is immutable: put TMPDIR on ext4", path, err)
	}
}

//go:build root

package filesystem

import (
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/testbed"
)

func TestMain(m *testing.M) { testbed.Main(m) }

func TestAnExt4ThatIsShutDownIsAFault(t *testing.T) {
	disk, dir := testbed.NewDisk(t, 16<<20), t.TempDir()
	testbed.Command(t, "mkfs.ext4", "-q", disk.Path)
	testbed.Command(t, "mount", disk.Path, dir)
	defer testbed.Command(t, "umount", dir)
	number, _ := blockdev.NumberAt(disk.Path)
	device := blockdev.Node{Path: disk.Path, Number: number}
	if err := Fault(device); err != nil {
		t.Errorf("a sound filesystem gives %v", err)
	}

	root, err := os.Open(dir)
	if err != nil {
		t.Fatal(err)
	}
	defer root.Close()
	const shutdown, flushLog = 0x8004587d, 1 // EXT4_IOC_SHUTDOWN
	if err := unix.IoctlSetPointerInt(int(root.Fd()), shutdown, flushLog); err != nil {
		t.Fatal(err)
	}
	if Fault(device) == nil {
		t.Error("a filesystem that is shut down is no fault")
	}
}

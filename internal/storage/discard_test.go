//go:build root

package storage_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/testbed"
)

// discardAll tries each way that a raw volume's pod has of freeing its blocks. Any may be refused.
func discardAll(t *testing.T, device string) {
	f := must(os.OpenFile(device, os.O_RDWR, 0))
	defer f.Close()
	all := [2]uint64{0, uint64(diskBytes)}
	for _, request := range []uintptr{unix.BLKZEROOUT, unix.BLKDISCARD} {
		_, _, errno := unix.Syscall(unix.SYS_IOCTL, f.Fd(), request, uintptr(unsafe.Pointer(&all)))
		t.Logf("ioctl %#x: %v", request, errno)
	}
	for _, mode := range []uint32{unix.FALLOC_FL_ZERO_RANGE, unix.FALLOC_FL_PUNCH_HOLE} {
		t.Logf("fallocate %#x: %v", mode, unix.Fallocate(int(f.Fd()), mode|unix.FALLOC_FL_KEEP_SIZE, 0, diskBytes/2))
	}
}

func queueOf(device, attribute string) string {
	text, _ := os.ReadFile(filepath.Join("/sys/block", filepath.Base(device), attribute)) // The device may be gone.
	return strings.TrimSpace(string(text))
}

// attachOrdinary attaches an image to a loop device that berth has not made, and that no other test will be given.
func attachOrdinary(t *testing.T, image string) {
	control := must(os.OpenFile("/dev/loop-control", os.O_RDWR, 0))
	index := 1024
	for errors.Is(unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_ADD, index), unix.EEXIST) {
		index++
	}
	t.Cleanup(func() {
		defer control.Close()
		testbed.Eventually(t, func() error { return unix.IoctlSetInt(int(control.Fd()), unix.LOOP_CTL_REMOVE, index) })
	})
	testbed.Command(t, "losetup", fmt.Sprint("/dev/loop", index), image)
}

func TestADiscardFreesNoneOfAVolumesSpace(t *testing.T) {
	for _, earlier := range []bool{false, true} {
		t.Run(fmt.Sprintf("attached by an earlier release=%t", earlier), func(t *testing.T) {
			directory := t.TempDir()
			n, image := holding(t, directory), directory+"/v.img"
			if n.open(); earlier {
				attachOrdinary(t, image)
				n.wantFinding("accepts discards")
				n.run()
				n.awaitSound()
				n.halt()
				n.halt = func() {}
			} else {
				check(t, n.stageRaw())
			}
			device := testbed.LoopsUnder(directory)[0]
			discardAll(t, device)
			var stat unix.Stat_t
			if check(t, unix.Stat(image, &stat)); stat.Blocks*512 < diskBytes {
				t.Errorf("the image is left with %d bytes", stat.Blocks*512)
			}

			n.unstageRaw()
			n.run()
			defer n.close()
			testbed.Eventually(t, func() error {
				idle := queueOf(device, "loop/offset") == ""
				if idle && queueOf(device, "queue/discard_max_bytes") == "0" && queueOf(device, "queue/discard_max_hw_bytes") != "0" {
					return errors.New(device + " would refuse its next user's discards")
				}
				return nil
			})
		})
	}
}

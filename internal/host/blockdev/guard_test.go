//go:build root

package blockdev_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/testbed"
)

// An ordinary loop device is never removed, so a node would keep one for each raw volume that it ever had at once.
func TestTheGuardOfAPrivateLoopDeviceIsPrivate(t *testing.T) {
	host := blockdev.Machine
	defer host.RemoveIdleLoops()
	image, err := os.Create(filepath.Join(t.TempDir(), "image"))
	if err != nil {
		t.Fatal(err)
	}
	defer image.Close()
	device, err := host.AttachPrivateLoop(&unix.LoopConfig{Fd: uint32(image.Fd()), Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_AUTOCLEAR}})
	if err != nil {
		t.Fatal(err)
	}
	defer device.Close()
	number, _ := blockdev.NumberAt(device.Name())
	err = host.AddGuard(blockdev.Guard{Number: number, Owner: 1, Holder: "test"}, nil)
	guards := testbed.Guards(device.Name())
	if err = errors.Join(err, testbed.RemoveGuards(device.Name())); err != nil || len(guards) != 1 {
		t.Fatalf("its guards are %v (%v)", guards, err)
	}
	if _, private := blockdev.LoopIndex(guards[0].Loop); !private {
		t.Errorf("%s is guarded by %s", device.Name(), guards[0].Loop)
	}
}

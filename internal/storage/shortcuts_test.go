//go:build root

package storage_test

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/volumes"
	"berth.io/berth/internal/testbed"
)

// A file pool remembers its images' holes and loop devices. These tests change both behind its back.

func TestAHoleThatHasNotBeenCountedYetIsGivenToNoOtherVolume(t *testing.T) {
	m := newMountable(t, "ext4")
	n := newNode(t, filePool("p", m.point+"/berth", ""))
	n.run()
	size := n.capacity().FreeBytes() * 2 / 3 / units.Mi
	n.allocate("v", size)

	v := must(n.Volumes.Lock(t.Context(), "v")) // So the hole stays.
	image := must(os.OpenFile(m.point+"/berth/v.img", os.O_RDWR, 0))
	defer image.Close()
	check(t, unix.Fallocate(int(image.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, v.SizeBytes))
	_, err := n.Volumes.Reserve(t.Context(), []placement.Demand{rawDemand("w", size)})
	wantMisfit(t, err)
	check(t, v.Detach(t.Context()))
	v.Unlock()
}

func TestALoopDeviceThatAnotherProgramAttachedIsFoundAndNeverDoubled(t *testing.T) {
	m := newMountable(t, "ext4")
	n := newNode(t, filePool("p", m.point+"/berth", ""))
	n.allocate("v", 8)
	v := must(n.Volumes.Lock(t.Context(), "v"))
	check(t, errors.Join(v.Stage(t.Context(), volumes.Staging{}), v.Detach(t.Context())))
	testbed.Eventually(t, func() error {
		if device, err := v.Device(); !errors.Is(err, model.ErrDetached) {
			return errors.Join(errors.New("it still has "+device.Path), err)
		}
		return nil
	})
	v.Unlock()

	theirs := testbed.AttachLoop(t, filepath.Join(m.point, "berth/v.img"), 0)
	wantError(t, n.Volumes.Delete(t.Context(), "v"), model.ErrInUse)
	v = must(n.Volumes.Lock(t.Context(), "v"))
	defer v.Unlock()
	if check(t, v.Stage(t.Context(), volumes.Staging{})); must(v.Device()).Path != theirs {
		t.Errorf("it is staged as %s, beside %s", must(v.Device()).Path, theirs)
	}
	check(t, v.Detach(t.Context()))
}

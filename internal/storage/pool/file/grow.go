package file

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// Grow implements pool.ResizableBackend. The blocks come first, past the end of the file,
// where they can still be given back.
func (b Backend) Grow(_ context.Context, v ledger.Volume) error {
	image, err := b.Locate(v)
	if err != nil {
		return err
	}
	f, err := os.OpenFile(image, os.O_RDWR|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if err := allocate(f, v.GrowBytes); err != nil {
		if info.Size() == v.SizeBytes && f.Truncate(v.SizeBytes) == nil {
			return fmt.Errorf("%w; %w", err, pool.ErrUnchanged)
		}
		return err
	}
	failpoint.GrowAllocated.Reach()
	if err := errors.Join(f.Truncate(max(info.Size(), v.GrowBytes)), f.Sync()); err != nil {
		return err
	}
	failpoint.GrowExtended.Reach()
	v.SizeBytes = v.GrowBytes
	if err := writeLabel(v); err != nil {
		return err
	}
	return b.resizeLoop(image)
}

func (b Backend) resizeLoop(image string) error {
	device, _, err := b.findLoop(image)
	if errors.Is(err, model.ErrDetached) {
		return nil
	}
	if err != nil {
		return err
	}
	defer device.Close()
	if err := unix.IoctlSetInt(int(device.Fd()), unix.LOOP_SET_CAPACITY, 0); err != nil {
		return fmt.Errorf("resize %s: %w", device.Name(), err)
	}
	return nil
}

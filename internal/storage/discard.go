package storage

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
)

// loopsDir has an empty file named after each ordinary loop device that needs resetting after its use.
func (c Config) loopsDir() string { return filepath.Join(c.stateDir(), "loops") }

// disableDiscards keeps a staged file volume's tenant from freeing the blocks of
// its image. It needs the volume's lock. If it fails, Check reports that, and holes are refilled.
func (c *Core) disableDiscards(v ledger.Volume) error {
	if v.Kind != placement.File {
		return nil
	}
	device, err := c.backends.file.Device(v)
	if err != nil || !blockdev.Machine.Discards(device.Name) {
		return nil //nolint:nilerr // It is not staged.
	}
	// While it is open, the device stays the volume's.
	attached, err := os.Open(device.Path)
	if err != nil {
		return err
	}
	defer attached.Close()
	if now, err := c.backends.file.Device(v); err != nil || now != device {
		return err
	}
	if _, private := blockdev.LoopIndex(device.Name); !private {
		if err := errors.Join(os.MkdirAll(c.config.loopsDir(), 0o700), os.WriteFile(filepath.Join(c.config.loopsDir(), device.Name), nil, 0o600)); err != nil {
			return err
		}
	}
	return blockdev.Machine.DisableDiscards(device.Name)
}

// resetLoops leaves nothing of disableDiscards for the next user of a device that is no longer attached.
func (c *Core) resetLoops() {
	blockdev.Machine.RemoveIdleLoops()
	entries, _ := os.ReadDir(c.config.loopsDir()) // There is seldom one.
	for _, entry := range entries {
		if blockdev.Machine.ResetLoop(entry.Name()) == nil {
			_ = os.Remove(filepath.Join(c.config.loopsDir(), entry.Name())) // A second reset does no harm.
		}
	}
}

func (v *View) checkDiscards(record ledger.Volume) error {
	if device, err := v.backend(record).Device(record); err == nil && blockdev.Machine.Discards(device.Name) {
		return fmt.Errorf("%s accepts discards, which free its space for a moment; berth turns them off if it runs and can write to /sys", device.Path)
	}
	return nil
}

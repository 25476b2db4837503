package pool

import (
	"errors"
	"fmt"
	"os"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/cgroup/iolimit"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/luks"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
)

// DeviceOf returns the pool's device, or the plain view of it if it is encrypted.
func DeviceOf(b Locator, v ledger.Volume) (blockdev.Node, error) {
	device, err := b.Device(v)
	if err != nil || !v.Encrypted {
		return device, err
	}
	if device, err = luks.Plain(device); errors.Is(err, luks.ErrClosed) {
		err = model.ErrDetached
	}
	return device, err
}

// InUse tells a staged volume from an idle whole disk, which has a device all the same.
func InUse(device blockdev.Node) bool {
	mounts, _ := filesystem.ReadTable()
	return len(mounts.Of(device)) > 0
}

// CheckLimits fails if a staged volume's I/O limits are not in force.
func CheckLimits(v ledger.Volume, device blockdev.Node) error {
	if v.Limits == (placement.IOLimits{}) || !InUse(device) {
		return nil
	}
	if err := iolimit.Host.Check(device.Number, v.Limits); err != nil {
		return fmt.Errorf("its I/O limits are not enforced: %w", err)
	}
	return nil
}

// Attached is the result of an Attach that has opened the device.
func Attached(device *os.File, err error) (path string, release func(), _ error) {
	if err != nil {
		return "", nil, err
	}
	return device.Name(), func() { _ = device.Close() }, nil // It was never written.
}

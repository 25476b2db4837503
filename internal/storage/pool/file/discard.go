package file

import (
	"errors"
	"os"
	"path/filepath"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/storage/ledger"
)

// loopsDir has an empty file named after each ordinary loop device that needs resetting after its use.
const loopsDir = "loops"

// disableDiscards keeps a staged file volume's tenant from freeing the blocks of
// its image. It needs the volume's lock. If it fails, Check reports that, and holes are refilled.
func (p *Pool) disableDiscards(v ledger.Volume) error {
	device, err := p.Device(v)
	if err != nil || !blockdev.Machine.Discards(device.Name) {
		return nil //nolint:nilerr // It is not staged.
	}
	// While it is open, the device stays the volume's.
	attached, err := os.Open(device.Path)
	if err != nil {
		return err
	}
	defer attached.Close()
	if now, err := p.Device(v); err != nil || now != device {
		return err
	}
	if _, private := blockdev.LoopIndex(device.Name); !private {
		if err := errors.Join(os.MkdirAll(p.Root.File(loopsDir), 0o700), os.WriteFile(filepath.Join(p.Root.File(loopsDir), device.Name), nil, 0o600)); err != nil {
			return err
		}
	}
	return blockdev.Machine.DisableDiscards(device.Name)
}

// ResetLoops leaves nothing of disableDiscards for the next user of a device that is no longer attached.
func (p *Pool) ResetLoops() {
	blockdev.Machine.RemoveIdleLoops()
	entries, _ := os.ReadDir(p.Root.File(loopsDir)) // There is seldom one.
	for _, entry := range entries {
		if blockdev.Machine.ResetLoop(entry.Name()) == nil {
			_ = os.Remove(filepath.Join(p.Root.File(loopsDir), entry.Name())) // A second reset does no harm.
		}
	}
}

// discardingImages returns the names of the volumes, of any root, whose loop devices accept discards.
func discardingImages() map[string]bool {
	names := map[string]bool{}
	entries, _ := os.ReadDir(sysBlock) // Check reports a device that is missed.
	for _, entry := range entries {
		if name := Backs(backingFile(entry.Name())); name != "" && blockdev.Machine.Discards(entry.Name()) {
			names[name] = true
		}
	}
	return names
}

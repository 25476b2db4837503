package file

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

const sysBlock = "/sys/block"

// attach opens the volume's loop device. The device of a filesystem goes away with its
// last mount, even if berth has died by then. That of a raw volume waits for Detach.
func (b images) attach(v ledger.Volume) (*os.File, error) {
	image, err := b.Locate(v)
	if err != nil {
		return nil, err
	}
	// A second device on one image would have its own cache, and corrupt it.
	device, status, err := b.findLoop(image)
	if errors.Is(err, model.ErrDetached) {
		device, err := attachLoop(image, sectorOf(v), v.FSType != "")
		b.remember(image, device)
		return device, err
	}
	if err == nil && v.FSType == "" && status.Flags&unix.LO_FLAGS_AUTOCLEAR != 0 {
		// It was detached while a process had it open, and must not vanish when that ends.
		status.Flags &^= unix.LO_FLAGS_AUTOCLEAR
		if err := unix.IoctlLoopSetStatus64(int(device.Fd()), status); err != nil {
			return nil, errors.Join(fmt.Errorf("keep %s attached: %w", device.Name(), err), device.Close())
		}
	}
	return device, err
}

// Device implements pool.Backend.
func (b images) Device(v ledger.Volume) (blockdev.Node, error) {
	device, err := b.ownLoop(v)
	if err != nil {
		return blockdev.Node{}, err
	}
	defer device.Close()
	number, _ := blockdev.NumberAt(device.Name())
	return blockdev.Node{Name: filepath.Base(device.Name()), Path: device.Name(), Number: number}, nil
}

// Detach implements pool.Backend. A device that is still open goes when it is closed.
func (b images) Detach(v ledger.Volume) error {
	device, err := b.ownLoop(v)
	if errors.Is(err, model.ErrDetached) {
		return nil
	}
	if err != nil {
		return err
	}
	defer device.Close()
	if err := unix.IoctlSetInt(int(device.Fd()), unix.LOOP_CLR_FD, 0); err != nil && !errors.Is(err, unix.ENXIO) {
		return fmt.Errorf("detach %s: %w", device.Name(), err)
	}
	return nil
}

// ownLoop is findLoop, but another root's loop device is not the volume's.
func (b images) ownLoop(v ledger.Volume) (*os.File, error) {
	if b.foreign(v) {
		return nil, model.ErrDetached
	}
	device, _, err := b.findLoop(imagePath(v))
	return device, err
}

// backingFile returns "" for a device that is not an attached loop device.
func backingFile(device string) string { return files.Text(sysBlock, device, "loop/backing_file") }

// findLoop opens the image's loop device. It looks at every device only if it must.
func (b images) findLoop(image string) (*os.File, *unix.LoopInfo64, error) {
	if name, known := b.loops.Load(image); known {
		if device, status, err := openLoop(name.(string), image); err == nil {
			return device, status, nil
		}
		b.loops.Delete(image)
	}
	if unopened(image) {
		return nil, nil, model.ErrDetached
	}
	entries, err := os.ReadDir(sysBlock)
	if err != nil {
		return nil, nil, err
	}
	for _, entry := range entries {
		if device, status, err := openLoop(entry.Name(), image); !errors.Is(err, model.ErrDetached) {
			b.remember(image, device)
			return device, status, err
		}
	}
	return nil, nil, model.ErrDetached
}

func (b images) remember(image string, device *os.File) {
	if device != nil {
		b.loops.Store(image, filepath.Base(device.Name()))
	}
}

// unopened says whether it is certain that nothing has the image open, as its loop device would. The kernel
// grants a write lease only then. Filesystems that stack on others, or span machines, may not see every user.
func unopened(image string) bool {
	fd, err := unix.Open(image, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	var stat unix.Statfs_t
	if unix.Fstatfs(fd, &stat) != nil || stat.Type != unix.EXT4_SUPER_MAGIC && stat.Type != unix.XFS_SUPER_MAGIC {
		return false
	}
	_, err = unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_WRLCK)
	_, _ = unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_UNLCK) // A child that is being forked would keep it past the close.
	return err == nil
}

// openLoop fails with model.ErrDetached unless the device is the image's. The path that
// sysfs shows depends on the mount namespace that attached it, so the inode decides.
func openLoop(name, image string) (*os.File, *unix.LoopInfo64, error) {
	backing := backingFile(name)
	if backing != image+" (deleted)" && filepath.Base(backing) != filepath.Base(image) {
		return nil, nil, model.ErrDetached
	}
	var want unix.Stat_t
	deleted := unix.Stat(image, &want) != nil && backing == image+" (deleted)"
	device, err := blockdev.Machine.OpenNode(name, os.O_RDONLY)
	if err == nil {
		var status *unix.LoopInfo64
		if status, err = unix.IoctlLoopGetStatus64(int(device.Fd())); err == nil && (deleted || status.Device == want.Dev && status.Inode == want.Ino) {
			return device, status, nil
		}
		err = errors.Join(err, device.Close())
	}
	if err != nil && !errors.Is(err, unix.ENXIO) {
		return nil, nil, fmt.Errorf("examine loop device %s: %w", name, err)
	}
	return nil, nil, model.ErrDetached
}

func attachLoop(image string, sectorBytes uint32, autoclear bool) (*os.File, error) {
	backing, err := os.OpenFile(image, os.O_RDWR|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	defer backing.Close()
	// The kernel drops direct I/O where the filesystem cannot do it.
	config := unix.LoopConfig{Fd: uint32(backing.Fd()), Size: sectorBytes, Info: unix.LoopInfo64{Flags: unix.LO_FLAGS_DIRECT_IO}}
	copy(config.Info.File_name[:unix.LO_NAME_SIZE-1], image)
	if autoclear {
		config.Info.Flags |= unix.LO_FLAGS_AUTOCLEAR
	}
	device, err := blockdev.Machine.AttachPrivateLoop(&config)
	if err != nil {
		return nil, fmt.Errorf("attach %s to a loop device: %w", image, err)
	}
	return device, nil
}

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
		if name := backs(backingFile(entry.Name())); name != "" && blockdev.Machine.Discards(entry.Name()) {
			names[name] = true
		}
	}
	return names
}

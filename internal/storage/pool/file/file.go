// Package file keeps each volume in a preallocated file behind a loop device,
// and each snapshot in a sparse one, with a label beside it. It never replaces a
// backing file, and never removes a file that the ledger does not name.
package file

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// The files of a volume are its name and one of these. A draft becomes the
// image only once it is formatted, allocated and labelled.
const (
	imageSuffix = ledger.ImageSuffix
	draftSuffix = ".draft"
	labelSuffix = ".json"
)

// detachPatience is how long the kernel gets to free a loop device after its last user.
const detachPatience = 2 * time.Second

// images touches a volume's files only once their directory and their label have proved them to be the ones that the record means.
type images struct {
	// checkDirectory fails unless the directory is the pool's, and is this
	// root's. If it is another root's, it fails with ErrForeign.
	checkDirectory func(directory string) error
	// loops remembers the name of the loop device that each image last had. It is only a hint.
	loops *sync.Map
}

func path(v ledger.Volume, suffix string) string {
	return filepath.Join(v.Directory, v.Handle()+suffix)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// vacant fails if a file already has the name that a new volume would take.
func vacant(v ledger.Volume) error {
	if image := imagePath(v); exists(image) {
		return fmt.Errorf("%s is in the way, and the ledger does not know it: %w", image, fs.ErrExist)
	}
	return nil
}

// backs returns the name of the volume that a loop device with that backing
// file would belong to.
func backs(backingFile string) string {
	name, suffix := split(filepath.Base(backingFile))
	if suffix != imageSuffix {
		return ""
	}
	return name
}

// create labels the image with v as fill has left it.
func create(v *ledger.Volume, fill func(draft *os.File) error) error {
	if err := vacant(*v); err != nil {
		if checkLabel(*v) != nil {
			return err
		}
		return durable.SyncDir(v.Directory)
	}
	if err := draft(*v, fill); err != nil {
		return err
	}
	failpoint.CreateAllocated.Reach()
	if err := writeLabel(*v); err != nil {
		return err
	}
	failpoint.CreateLabelled.Reach()
	if err := unix.Renameat2(unix.AT_FDCWD, path(*v, draftSuffix), unix.AT_FDCWD, imagePath(*v), unix.RENAME_NOREPLACE); err != nil {
		return &fs.PathError{Op: "create", Path: imagePath(*v), Err: err}
	}
	return durable.SyncDir(v.Directory)
}

func draft(v ledger.Volume, fill func(*os.File) error) error {
	f, err := os.OpenFile(path(v, draftSuffix), os.O_RDWR|os.O_CREATE|os.O_TRUNC|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return err
	}
	defer f.Close()
	if err := errors.Join(f.Truncate(v.SizeBytes), durable.SyncDir(v.Directory)); err != nil {
		return err
	}
	failpoint.CreateOpened.Reach()
	// Allocation comes second, because mkfs discards, which punches holes.
	if err := fill(f); err != nil {
		return err
	}
	failpoint.CreateFormatted.Reach()
	if !sparse(v) {
		if err := allocate(f, v.SizeBytes); err != nil {
			return err
		}
	}
	return f.Sync()
}

// Locate implements pool.Backend.
func (b images) Locate(v ledger.Volume) (string, error) {
	if err := b.prove(v); err != nil {
		return "", err
	}
	return locate(v)
}

func locate(v ledger.Volume) (string, error) {
	image := imagePath(v)
	switch info, err := os.Lstat(image); {
	case err != nil:
		return "", fmt.Errorf("its backing file is %w: %w", model.ErrMissing, err)
	case !info.Mode().IsRegular() || info.Size() < v.SizeBytes:
		return "", fmt.Errorf("part of its backing file is %w: %s is not a file of %d bytes", model.ErrMissing, image, v.SizeBytes)
	}
	return image, nil
}

// RepairTarget implements pool.Locator.
func (images) RepairTarget(v ledger.Volume) (image, prefix string) {
	return imagePath(v), "flock " + imagePath(v) + " "
}

// Idle implements pool.Backend.
func (b images) Idle(ctx context.Context, v ledger.Volume) error {
	if b.foreign(v) {
		return nil
	}
	if err := b.prove(v); err != nil && !errors.Is(err, ErrForeign) {
		return err
	}
	if device, err := b.Device(v); err == nil {
		_, _ = blockdev.Machine.Users(ctx, device) // It waits for udev, whose open puts off a detach.
	}
	// Forgetting a volume whose files were merely moved away would leak its data.
	if label := path(v, labelSuffix); !exists(label) && !exists(imagePath(v)) {
		return fmt.Errorf("its files are %w from %s: put them back, or if they are lost for good, make an empty %s", model.ErrMissing, v.Directory, label)
	}
	if device, err := b.Device(v); err == nil && v.FSType == "" && !v.Encrypted && files.Text(sysBlock, device.Name, "loop/autoclear") == "1" {
		// It has been detached, and may be kept only by a tenant's LVM or RAID.
		if err := blockdev.Machine.RemoveHolders(ctx, device); err != nil && !errors.Is(err, blockdev.ErrChanged) {
			return fmt.Errorf("it is %w: %w", model.ErrInUse, err)
		}
	}
	for deadline := time.Now().Add(detachPatience); ; time.Sleep(10 * time.Millisecond) {
		device, err := b.Device(v)
		switch {
		case errors.Is(err, model.ErrDetached):
			return nil
		case err != nil:
			return err
		case ctx.Err() != nil || time.Now().After(deadline):
			return fmt.Errorf("it is %w as %s", model.ErrInUse, device.Path)
		}
	}
}

// Erase implements pool.Backend. The draft goes last, since a label with
// neither draft nor image would be adopted as a volume whose data is missing.
// A record whose files are another's has nothing to give back.
func (b images) Erase(v ledger.Volume) error {
	switch err := b.prove(v); {
	case errors.Is(err, ErrForeign):
		return nil
	case err != nil:
		return err
	}
	for _, suffix := range []string{imageSuffix, labelSuffix, draftSuffix} {
		if err := files.Remove(path(v, suffix)); err != nil {
			return err
		}
		failpoint.DeleteUnlinked.Reach()
	}
	return durable.SyncDir(v.Directory)
}

// Grow implements pool.ResizableBackend. The blocks come first, past the end of the file,
// where they can still be given back.
func (b images) Grow(_ context.Context, v ledger.Volume) error {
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

func (b images) resizeLoop(image string) error {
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

package volume

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/kubelet/internal/mounts"
)

// reserveDevice returns the block device that a local volume's path leads to now, if the pod may have it.
func (m *Manager) reserveDevice(ctx context.Context, p *plan) (blockdev.Node, error) {
	path, err := filepath.EvalSymlinks(p.pv.Spec.Local.Path)
	if err != nil {
		return blockdev.Node{}, err
	}
	number, isDevice := blockdev.NumberAt(path)
	if !isDevice {
		return blockdev.Node{}, fmt.Errorf("%s is no longer a block device", path)
	}
	if reserve := m.config.ReserveDevice; reserve != nil {
		if err := reserve(ctx, p.pod, unix.Mkdev(number.Major, number.Minor)); err != nil {
			return blockdev.Node{}, fmt.Errorf("PersistentVolume %s cannot have %s: %w", p.name, path, err)
		}
	}
	return blockdev.Node{Name: blockdev.Machine.Name(number), Path: path, Number: number}, nil
}

// stageDevice mounts a local volume's device once for all its pods.
func (m *Manager) stageDevice(ctx context.Context, p *plan) error {
	device, err := m.reserveDevice(ctx, p)
	if err != nil {
		return err
	}
	if mounted, err := mounts.IsMounted(p.stagingPath()); mounted || err != nil {
		return err
	}
	// Two PersistentVolumes may name one device.
	unlock, err := m.volumes.Lock(ctx, volumeID{Handle: device.Number.String()})
	if err != nil {
		return err
	}
	defer unlock()
	fsType, err := readyFilesystem(ctx, device, ptr.Deref(p.pv.Spec.Local.FSType, ""), p.ReadOnly)
	if err != nil {
		return fmt.Errorf("PersistentVolume %s: %s: %w", p.name, device.Path, err)
	}
	options := p.pv.Spec.MountOptions
	if files.Text("/sys/dev/block", device.Number.String(), "ro") == "1" {
		options = slices.Concat(options, []string{"ro"})
	}
	if err := os.MkdirAll(p.stagingPath(), 0o750); err != nil {
		return err
	}
	return filesystem.Mount(device.Path, p.stagingPath(), fsType, options)
}

// readyFilesystem returns the type of the device's filesystem. It makes one only if the device is proved blank.
func readyFilesystem(ctx context.Context, device blockdev.Node, wanted string, readOnly bool) (string, error) {
	found, err := inventory.FilesystemOn(ctx, device)
	// A program that is cut short would leave the device neither blank nor sound.
	ctx = context.WithoutCancel(ctx)
	switch {
	case err != nil:
		return "", err
	case found == "" && readOnly:
		return "", errors.New("it is blank, and is not formatted for a pod that only reads it")
	case found == "":
		wanted = cmp.Or(wanted, placement.Ext4)
		return wanted, filesystem.Format(ctx, wanted, device.Path)
	// One driver mounts ext2, ext3 and ext4.
	case wanted != "" && wanted != found && (wanted != placement.Ext4 || !strings.HasPrefix(found, "ext")):
		return "", fmt.Errorf("it holds a filesystem of type %s, and local.fsType is %s", found, wanted)
	case !readOnly && !filesystem.Live(device):
		// Any other failure leaves a filesystem that shows no sign of damage.
		if _, err := filesystem.Repair(ctx, found, device.Path); errors.Is(err, filesystem.ErrDamaged) {
			return "", fmt.Errorf("%w; repair it with %s", err, filesystem.RepairCommand(found))
		}
	}
	return cmp.Or(wanted, found), nil
}

// growFilesystem makes the filesystem of a staged local volume fill its device, which must have that many bytes.
func growFilesystem(ctx context.Context, p publication, bytes int64) error {
	mounted, err := filesystem.At(p.stagingPath())
	if mounted == nil {
		return errors.Join(errNotReady, err)
	}
	name := blockdev.Machine.Name(mounted.Device)
	device := blockdev.Node{Name: name, Path: filepath.Join(blockdev.Machine.Dev, name), Number: mounted.Device}
	reader, err := blockdev.OpenReader(device)
	if err != nil {
		return err
	}
	_, tail := reader.Ends()
	_ = reader.Close() // It was only measured.
	if size := tail.Offset + tail.Length; size < bytes {
		return fmt.Errorf("%s has %d bytes, and the PersistentVolume's capacity is %d: grow the device", device.Path, size, bytes)
	}
	fsType, err := inventory.FilesystemOn(ctx, device)
	if err != nil {
		return err
	}
	if strings.HasPrefix(fsType, "ext") {
		fsType = placement.Ext4
	}
	if !filesystem.GrowsOnline(fsType) {
		return errors.New("growing ext4 needs CAP_SYS_RESOURCE, which berth lacks here")
	}
	root, err := filesystem.OpenRoot(device)
	if err != nil {
		return err
	}
	return errors.Join(root.Grow(ctx, fsType), root.Close())
}

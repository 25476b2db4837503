package filesystem

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/model/placement"
)

// ErrOfflineOnly means that a filesystem cannot grow while it is mounted.
var ErrOfflineOnly = errors.New("ext4 grows online only with CAP_SYS_RESOURCE, which berth lacks here; it grows when it is next mounted")

// GrowsOnline says whether this process can grow such a filesystem while it is mounted.
func GrowsOnline(fsType string) bool {
	var held [2]unix.CapUserData
	err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &held[0])
	return fsType != placement.Ext4 || err == nil && held[0].Effective&(1<<unix.CAP_SYS_RESOURCE) != 0
}

// Grow makes the filesystem fill its device. It fails with ErrOfflineOnly.
func (r *Root) Grow(ctx context.Context, fsType string) (err error) {
	switch {
	case !GrowsOnline(fsType):
		return ErrOfflineOnly
	case fsType == placement.Ext4:
		_, err = command.Run(ctx, "resize2fs", r.device.Path)
	case fsType == placement.XFS:
		_, err = command.Run(ctx, "xfs_growfs", "-d", r.directory.Name())
	default:
		_, err = command.Run(ctx, "btrfs", "filesystem", "resize", "max", r.directory.Name())
	}
	return err
}

// GrowOffline makes an unmounted ext4 filesystem fill its device. It has no
// journal to fall back on, so use it only where GrowsOnline is false.
func GrowOffline(ctx context.Context, device string) error {
	const corrected = 1
	if report, err := command.Run(ctx, "e2fsck", "-f", "-p", device); err != nil && command.ExitStatus(err) != corrected {
		return fmt.Errorf("%w: %s", err, report)
	}
	_, err := command.Run(ctx, "resize2fs", device)
	return err
}

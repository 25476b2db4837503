// Package filesystem makes, mounts, grows, freezes and measures ext4, XFS and
// btrfs filesystems. It never decides whether a device may be formatted.
package filesystem

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/model/placement"
)

// ext4Features starts from none, so that neither a newer mkfs nor the host's
// mke2fs.conf adds one that Linux 5.10 cannot mount.
const ext4Features = "none,sparse_super,large_file,filetype,resize_inode,dir_index,ext_attr," +
	"has_journal,extent,huge_file,flex_bg,metadata_csum,64bit,dir_nlink,extra_isize"

// laterXFSFeatures turn off what Linux 5.10 lacks. A mkfs that does not know one
// refuses it, and has no need of it.
var laterXFSFeatures = []struct{ section, name string }{
	{"-m", "inobtcount"}, {"-m", "metadir"}, {"-i", "nrext64"}, {"-i", "exchange"}, {"-n", "parent"},
}

// Format makes a filesystem that Linux 5.10 can mount, on the device or sparse
// file at an absolute path, whatever that holds.
func Format(ctx context.Context, fsType, path string) error {
	switch fsType {
	case placement.Ext4:
		// No blocks are kept for root: the claim's size is all the tenant's.
		_, err := command.Run(ctx, "mkfs.ext4", "-q", "-F", "-m", "0", "-e", "remount-ro", "-b", "4096", "-I", "256", "-O", ext4Features, path)
		return err
	case placement.XFS:
		// With no device it prints its usage, and fails.
		_, usage := command.Run(ctx, "mkfs.xfs")
		args := []string{"-q", "-f", "-s", "size=4096", "-m", "crc=1,finobt=1,reflink=1,rmapbt=0"}
		// Without it times stop at 2038. Linux has it from 5.10, as has mkfs.
		if strings.Contains(fmt.Sprint(usage), "bigtime=") {
			args = append(args, "-m", "bigtime=1")
		}
		for _, feature := range laterXFSFeatures {
			if strings.Contains(fmt.Sprint(usage), feature.name+"=") {
				args = append(args, feature.section, feature.name+"=0")
			}
		}
		_, err := command.Run(ctx, "mkfs.xfs", append(args, path)...)
		return err
	case placement.Btrfs:
		args := []string{"-q", "-f", "-s", "4096"}
		if known, _ := command.Run(ctx, "mkfs.btrfs", "-O", "list-all"); strings.Contains(string(known), "block-group-tree") {
			args = append(args, "-O", "^block-group-tree")
		}
		_, err := command.Run(ctx, "mkfs.btrfs", append(args, path)...)
		return err
	}
	return fmt.Errorf("unsupported filesystem %q", fsType)
}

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

package filesystem

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/teardown"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
)

// ownOptions come before the user's. ext4 would write on after an error, a clone has
// its source's UUID, and btrfs would discard unasked, which punches holes in a backing file.
var ownOptions = map[string][]string{placement.Ext4: {"errors=remount-ro"}, placement.XFS: {"nouuid"}, placement.Btrfs: {"nodiscard"}}

// Mount mounts a device. The options are those of mount(8), and never go to a program. It fails with ErrDamaged, among other errors.
func Mount(device, target, fsType string, options []string) error {
	m, err := parseOptions(options)
	if err != nil {
		return err
	}
	asked := withoutIdleLabels(m.data, "/proc")
	data := slices.Concat(ownOptions[fsType], asked)
	if err := unix.Mount(device, target, fsType, m.flags, strings.Join(data, ",")); err != nil {
		if refusedAsDamaged(device, fsType, err) {
			return fmt.Errorf("%w: the kernel refuses to mount it (%w), and dmesg says why", ErrDamaged, err)
		}
		if errors.Is(err, unix.EINVAL) && len(asked) > 0 {
			return fmt.Errorf("%w mount options: the kernel refused %q for %s; check the mountOptions of the StorageClass or PersistentVolume; dmesg names the option",
				model.ErrInvalid, asked, fsType)
		}
		return fmt.Errorf("mount %s (%s, options %q) at %s: %w", device, fsType, options, target, err)
	}
	return nil
}

// Bind shows a directory or a device node at target.
func Bind(source, target string) error {
	if err := unix.Mount(source, target, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("bind %s at %s: %w", source, target, err)
	}
	return nil
}

// BindReadOnly shows a directory at target. The mount is read-only before it is
// attached there, since a later change would not reach other mount namespaces.
// It is prepared on scratch, an empty directory.
func BindReadOnly(source, target, scratch string) error {
	kept, err := protectionAt(source)
	if err != nil {
		return err
	}
	if err := Bind(source, scratch); err != nil {
		return err
	}
	err = unix.Mount("", scratch, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|kept, "")
	if err != nil {
		err = fmt.Errorf("make %s read-only: %w", target, err)
	} else {
		err = Bind(scratch, target)
	}
	return errors.Join(err, Unmount(scratch))
}

// Unmount removes every mount at path and inside it, as teardown.Unmount does.
func Unmount(path string) error { return teardown.Unmount(path) }

// Mounted is what is mounted at a path.
type Mounted struct {
	// Device holds the filesystem, or is the bound node if Block is set.
	Device   blockdev.Number
	Block    bool
	ReadOnly bool
}

// At returns what is mounted at path, or nil if it is no mount point or is missing.
func At(path string) (*Mounted, error) {
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &stat)
	switch {
	case errors.Is(err, unix.ENOENT), err == nil && stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT == 0:
		return nil, nil
	case err != nil:
		return nil, &fs.PathError{Op: "stat", Path: path, Err: err}
	case stat.Mode&unix.S_IFMT == unix.S_IFBLK:
		return &Mounted{Device: blockdev.Number{Major: stat.Rdev_major, Minor: stat.Rdev_minor}, Block: true}, nil
	}
	mounted := &Mounted{Device: blockdev.Number{Major: stat.Dev_major, Minor: stat.Dev_minor}}
	if servedByFUSE(mounted.Device) {
		return mounted, nil
	}
	var info unix.Statfs_t
	if err := unix.Statfs(path, &info); err != nil {
		return nil, &fs.PathError{Op: "statfs", Path: path, Err: err}
	}
	mounted.ReadOnly = info.Flags&unix.ST_RDONLY != 0
	if uint32(info.Type) == unix.BTRFS_SUPER_MAGIC {
		root, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		defer root.Close()
		mounted.Device, err = deviceOf(root)
		return mounted, err
	}
	return mounted, nil
}

// servedByFUSE says whether statfs would ask a daemon, which may never answer.
func servedByFUSE(number blockdev.Number) bool {
	if number.Major != 0 {
		return false
	}
	table, _ := ReadTable() // The caller's statfs decides, then.
	return slices.ContainsFunc(table, func(m *mountinfo.Info) bool {
		return m.Major == 0 && uint32(m.Minor) == number.Minor && strings.HasPrefix(m.FSType, "fuse")
	})
}

// Table is this namespace's mounts at one moment.
type Table []*mountinfo.Info

// ReadTable reads the mount table.
func ReadTable() (Table, error) { return mountinfo.GetMounts(nil) }

// Of returns where the device's filesystem is mounted, or its node is bound.
func (t Table) Of(device blockdev.Node) (paths []string) {
	for _, m := range t {
		number := blockdev.Number{Major: uint32(m.Major), Minor: uint32(m.Minor)}
		if m.FSType == placement.Btrfs { // Its own number is no device's.
			number, _ = blockdev.NumberAt(m.Source)
		}
		if number != device.Number && filepath.Base(m.Root) == filepath.Base(device.Path) && m.Mountpoint != device.Path {
			number, _ = blockdev.NumberAt(m.Mountpoint)
		}
		if number == device.Number {
			paths = append(paths, m.Mountpoint)
		}
	}
	return paths
}

// Reachable is Of, without the paths at which a tenant has mounted something else on top.
func (t Table) Reachable(device blockdev.Node) []string {
	return slices.DeleteFunc(t.Of(device), func(path string) bool {
		return slices.ContainsFunc(t, func(top *mountinfo.Info) bool {
			return top.Mountpoint == path && slices.ContainsFunc(t, func(beneath *mountinfo.Info) bool {
				return beneath.ID == top.Parent && beneath.Mountpoint == path && (beneath.Major != top.Major || beneath.Minor != top.Minor)
			}) && len(Table{top}.Of(device)) == 0
		})
	})
}

// Release unmounts a filesystem that no pod has any longer from the path at which
// it was mounted first, and frees it of what would keep it live all the same.
func Release(path string) error {
	mounted, _ := At(path) // One that the kernel has shut down does not answer.
	var root unix.Statx_t
	known := unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW|unix.AT_STATX_DONT_SYNC, unix.STATX_MODE, &root) == nil
	if err := Unmount(path); err != nil || mounted == nil || !known {
		return err
	}
	device := blockdev.Node{Number: mounted.Device}
	if !Live(device) {
		return nil
	}
	if table, err := ReadTable(); err != nil || len(table.Of(device)) > 0 {
		return err
	}
	// Removing a mount point frees its copies in the namespaces that the unmount did not reach.
	if unix.Rmdir(path) == nil {
		if err := os.Mkdir(path, 0o750); err != nil {
			return err
		}
	}
	if !Live(device) {
		return nil
	}
	return detachLoopsOn(unix.Mkdev(root.Dev_major, root.Dev_minor))
}

// detachLoopsOn detaches the loop devices that a tenant has put over its files. One that is open goes when it is closed.
func detachLoopsOn(filesystem uint64) error {
	attached, failures := filepath.Glob("/sys/block/loop*/loop")
	for _, dir := range attached {
		loop, err := os.Open("/dev/" + filepath.Base(filepath.Dir(dir)))
		if err != nil {
			continue
		}
		if status, err := unix.IoctlLoopGetStatus64(int(loop.Fd())); err == nil && status.Device == filesystem {
			if err := unix.IoctlSetInt(int(loop.Fd()), unix.LOOP_CLR_FD, 0); err != nil && !errors.Is(err, unix.ENXIO) {
				failures = errors.Join(failures, fmt.Errorf("detach %s: %w", loop.Name(), err))
			}
		}
		_ = loop.Close() // It was only read.
	}
	return failures
}

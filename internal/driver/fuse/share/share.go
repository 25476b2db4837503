// Package share makes the volumes through which a pod's containers share FUSE mounts.
//
// A volume is a small tmpfs, whose directories are the mount points. A directory is sealed before its
// first mount: nothing can be made in it, so a write that comes while no daemon runs fails rather than
// vanishes, and it cannot be renamed, so no pod chooses the text of a path in the node's mount table.
package share

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/selinux"
)

const (
	// Premade is the directory that every volume has from its start.
	Premade = "mnt"

	// source marks a volume in the mount table.
	source = "fuse.berth.io"
	// immutable is FS_IMMUTABLE_FL.
	immutable = 0x10
)

// IsVolume says whether m is such a volume, or a part of one.
func IsVolume(m *mountinfo.Info) bool { return m.FSType == "tmpfs" && m.Source == source }

// Make mounts a volume at path, which it makes. The volume appears whole or not at all, and one that is there stays.
func Make(path string) error { return makeWith(path, Seal) }

func makeWith(path string, seal func(dir int) error) error {
	if err := os.MkdirAll(path, 0o750); err != nil {
		return err
	}
	if mounted, err := mountinfo.Mounted(path); mounted || err != nil {
		return err
	}
	setup, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("fsopen", err)
	}
	defer unix.Close(setup)
	options := map[string]string{"source": source, "size": "64k", "nr_inodes": "256", "mode": "0777"}
	if selinux.Enabled("/proc") {
		// A runtime would otherwise relabel it, which a sealed directory refuses.
		options["context"] = "system_u:object_r:container_file_t:s0"
	}
	for name, value := range options {
		err = errors.Join(err, unix.FsconfigSetString(setup, name, value))
	}
	if err := errors.Join(err, unix.FsconfigCreate(setup)); err != nil {
		return files.PathError("make a tmpfs for", path, err)
	}
	root, err := unix.Fsmount(setup, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV)
	if err != nil {
		return os.NewSyscallError("fsmount", err)
	}
	defer unix.Close(root)
	if err := premake(root, seal); err != nil {
		return files.PathError("make", filepath.Join(path, Premade), err)
	}
	return files.PathError("mount", path, unix.MoveMount(root, "", unix.AT_FDCWD, path, unix.MOVE_MOUNT_F_EMPTY_PATH))
}

func premake(root int, seal func(dir int) error) error {
	if err := unix.Mkdirat(root, Premade, 0o700); err != nil {
		return err
	}
	dir, err := OpenDir(root, Premade)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	// Some programs want a mount point's mode to let them write.
	if err := unix.Fchmod(dir, 0o777); err != nil {
		return err
	}
	if seal(dir) == nil {
		return nil
	}
	// tmpfs has the flag from Linux 6.0. Without it the whole filesystem is made read-only, though not its mounts.
	setup, err := unix.Fspick(root, "", unix.FSPICK_CLOEXEC|unix.FSPICK_EMPTY_PATH)
	if err != nil {
		return err
	}
	defer unix.Close(setup)
	return errors.Join(unix.FsconfigSetFlag(setup, "ro"), unix.FsconfigReconfigure(setup))
}

// OpenDir opens a directory in a volume's root. It fails with EXDEV if something is mounted there.
func OpenDir(root int, name string) (int, error) {
	return unix.Openat2(root, name, &unix.OpenHow{
		Flags: unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS | unix.RESOLVE_NO_XDEV,
	})
}

// Sealed says whether Seal has nothing to do.
func Sealed(dir int) bool {
	var stat unix.Statfs_t
	if unix.Fstatfs(dir, &stat) == nil && stat.Flags&unix.ST_RDONLY != 0 {
		return true
	}
	flags, err := unix.IoctlGetUint32(dir, unix.FS_IOC_GETFLAGS)
	return err == nil && flags&immutable != 0
}

// Seal fixes a directory's name and contents for good.
func Seal(dir int) error { return unix.IoctlSetPointerInt(dir, unix.FS_IOC_SETFLAGS, immutable) }

// CheckName refuses a name that may not be a mount point's.
func CheckName(name string) error {
	if strings.Trim(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-") != "" {
		return fmt.Errorf("the name %q may have only letters, digits, '.', '_' and '-'", name)
	}
	return nil
}

package filesystem

import (
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

// MakeReadOnly makes the filesystem that is mounted at path read-only in every mount of it.
// That holds where a read-only bind would not: a container runtime may mount one again as writable.
func MakeReadOnly(path string) error {
	fd, err := unix.Fspick(unix.AT_FDCWD, path, unix.FSPICK_CLOEXEC|unix.FSPICK_SYMLINK_NOFOLLOW)
	if err == nil {
		defer unix.Close(fd)
		err = unix.FsconfigSetFlag(fd, "ro")
	}
	if err == nil {
		err = unix.FsconfigReconfigure(fd)
	}
	return files.PathError("make read-only", path, err)
}

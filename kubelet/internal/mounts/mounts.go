// Package mounts works on directory trees that hold mounts, or that a container
// can change meanwhile. It never follows a link out of a tree, and never
// changes or deletes a file through a mount inside one. It needs Linux 5.6.
package mounts

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

// openEntry opens name in dir, following no link. It fails with EXDEV on a
// mount point, even one of the same filesystem.
func openEntry(dir int, name string, flags uint64) (int, error) {
	return openat2(dir, name, flags|unix.O_NOFOLLOW, unix.RESOLVE_NO_XDEV|unix.RESOLVE_NO_SYMLINKS)
}

func openat2(dir int, name string, flags, resolve uint64) (int, error) {
	for {
		fd, err := unix.Openat2(dir, name, &unix.OpenHow{Flags: flags | unix.O_CLOEXEC, Resolve: resolve})
		if !errors.Is(err, unix.EINTR) {
			return fd, err
		}
	}
}

// openDir holds on to a directory without reading it.
func openDir(path string) (int, error) {
	fd, err := openat2(unix.AT_FDCWD, path, unix.O_PATH|unix.O_DIRECTORY, 0)
	return fd, files.PathError("open", path, err)
}

// IsMounted reports whether something is mounted at path, which need not exist.
// It asks nothing of the mounted filesystem, so a dead one cannot hang it.
func IsMounted(path string) (bool, error) {
	parent, err := openDir(filepath.Dir(path))
	if err != nil {
		return false, files.IgnoreMissing(err)
	}
	defer unix.Close(parent)
	fd, err := openEntry(parent, filepath.Base(path), unix.O_PATH)
	if errors.Is(err, unix.EXDEV) {
		return true, nil
	}
	if err != nil {
		return false, files.IgnoreMissing(files.PathError("open", path, err))
	}
	return false, unix.Close(fd)
}

// Tmpfs mounts memory at path, with a root of that mode and, unless it is nil,
// group. A size of 0 leaves the limit to the kernel.
func Tmpfs(path string, size int64, mode uint32, group *int64) error {
	options := rootOptions(mode, group)
	if size > 0 {
		options += fmt.Sprintf(",size=%d", size)
	}
	err := unix.Mount("tmpfs", path, "tmpfs", 0, options+",noswap")
	if errors.Is(err, unix.EINVAL) { // noswap came with Linux 6.4.
		err = unix.Mount("tmpfs", path, "tmpfs", 0, options)
	}
	return files.PathError("mount tmpfs at", path, err)
}

// names lists the directory open at fd.
func names(fd int, path string) ([]string, error) {
	own, err := openEntry(fd, ".", unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, files.PathError("open", path, err)
	}
	dir := os.NewFile(uintptr(own), path)
	defer dir.Close()
	return dir.Readdirnames(-1)
}

// Hugetlbfs is Tmpfs for huge pages of pageSize bytes.
func Hugetlbfs(path string, pageSize, size int64, mode uint32, group *int64) error {
	options := rootOptions(mode, group) + fmt.Sprintf(",pagesize=%d,size=%d", pageSize, size)
	if err := unix.Mount("hugetlbfs", path, "hugetlbfs", 0, options); err != nil {
		return files.PathError("mount hugetlbfs at", path, err)
	}
	return files.PathError("chmod", path, unix.Chmod(path, mode)) // The option drops the setgid bit.
}

func rootOptions(mode uint32, group *int64) string {
	if group == nil {
		return fmt.Sprintf("mode=%o", mode)
	}
	return fmt.Sprintf("mode=%o,gid=%d", mode, *group)
}

var errMounted = errors.New("something is still mounted there")

// RemoveAll is os.RemoveAll, except that it fails at a mount point instead of
// entering it.
func RemoveAll(path string) error {
	parent, err := openDir(filepath.Dir(path))
	if err != nil {
		return files.IgnoreMissing(err)
	}
	defer unix.Close(parent)
	return files.IgnoreMissing(remove(parent, path))
}

// remove deletes the entry of parent that path ends in.
func remove(parent int, path string) error {
	name := filepath.Base(path)
	err := unix.Unlinkat(parent, name, 0)
	if errors.Is(err, unix.EISDIR) {
		if err := empty(parent, path); err != nil {
			return err
		}
		err = unix.Unlinkat(parent, name, unix.AT_REMOVEDIR)
	}
	if errors.Is(err, unix.EBUSY) {
		err = errMounted
	}
	return files.PathError("remove", path, err)
}

func empty(parent int, path string) error {
	dir, err := openEntry(parent, filepath.Base(path), unix.O_PATH|unix.O_DIRECTORY)
	if errors.Is(err, unix.EXDEV) {
		err = errMounted
	}
	if err != nil {
		return files.PathError("remove", path, err)
	}
	defer unix.Close(dir)
	entries, err := names(dir, path)
	if err != nil {
		return err
	}
	for _, name := range entries {
		if err := files.IgnoreMissing(remove(dir, filepath.Join(path, name))); err != nil {
			return err
		}
	}
	return nil
}

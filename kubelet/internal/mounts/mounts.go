// Package mounts works on directory trees that hold mounts, or that a container
// can change meanwhile. It never follows a link out of a tree, and never
// changes or deletes a file through a mount inside one. It needs Linux 5.6.
package mounts

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"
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

// pin holds on to a directory without reading it.
func pin(path string) (int, error) {
	fd, err := openat2(unix.AT_FDCWD, path, unix.O_PATH|unix.O_DIRECTORY, 0)
	return fd, pathError("open", path, err)
}

// byDescriptor names an open file for the calls that take only a path.
func byDescriptor(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

func pathError(op, path string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: path, Err: err}
}

func unlessMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// IsMounted reports whether something is mounted at path, which need not exist.
// It asks nothing of the mounted filesystem, so a dead one cannot hang it.
func IsMounted(path string) (bool, error) {
	parent, err := pin(filepath.Dir(path))
	if err != nil {
		return false, unlessMissing(err)
	}
	defer unix.Close(parent)
	fd, err := openEntry(parent, filepath.Base(path), unix.O_PATH)
	if errors.Is(err, unix.EXDEV) {
		return true, nil
	}
	if err != nil {
		return false, unlessMissing(pathError("open", path, err))
	}
	return false, unix.Close(fd)
}

// Tmpfs mounts memory at path, with a root of that mode and, unless it is nil,
// group. A size of 0 leaves the limit to the kernel.
func Tmpfs(path string, size int64, mode uint32, group *int64) error {
	options := fmt.Sprintf("mode=%o", mode)
	if size > 0 {
		options += fmt.Sprintf(",size=%d", size)
	}
	if group != nil {
		options += fmt.Sprintf(",gid=%d", *group)
	}
	err := unix.Mount("tmpfs", path, "tmpfs", 0, options+",noswap")
	if errors.Is(err, unix.EINVAL) { // noswap came with Linux 6.4.
		err = unix.Mount("tmpfs", path, "tmpfs", 0, options)
	}
	return pathError("mount tmpfs at", path, err)
}

// isolate stops unmounts below path from propagating. A bind mount is a peer
// of its source, so they would otherwise take the source's mounts too.
func isolate(path string) error {
	fd, err := openat2(unix.AT_FDCWD, path, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err == nil {
		defer unix.Close(fd)
		err = unix.Mount("", byDescriptor(fd), "", unix.MS_REC|unix.MS_PRIVATE, "")
	}
	return pathError("make private", path, err)
}

// names lists the directory open at fd.
func names(fd int, path string) ([]string, error) {
	own, err := openEntry(fd, ".", unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, pathError("open", path, err)
	}
	dir := os.NewFile(uintptr(own), path)
	defer dir.Close()
	return dir.Readdirnames(-1)
}

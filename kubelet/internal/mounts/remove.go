package mounts

import (
	"errors"
	"path/filepath"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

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

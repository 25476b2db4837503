package mounts

import (
	"context"
	"errors"
	"path/filepath"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

const (
	sharedFile = 0o660
	sharedDir  = 0o770 | unix.S_ISGID
)

// HasGroup reports whether the directory root is as SetGroup leaves it.
func HasGroup(root string, group int64) (bool, error) {
	var stat unix.Stat_t
	if err := unix.Stat(root, &stat); err != nil {
		return false, files.PathError("stat", root, err)
	}
	return int64(stat.Gid) == group && stat.Mode&sharedDir == sharedDir, nil
}

// SetGroup gives the tree at root to group, for reading and writing. The root
// is changed last, so that HasGroup is not true of a tree left half done.
func SetGroup(ctx context.Context, root string, group int64) error {
	fd, err := openDir(root)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return setGroup(ctx, fd, root, group)
}

func setGroup(ctx context.Context, fd int, path string, group int64) error {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return files.PathError("stat", path, err)
	}
	kind, mode := stat.Mode&unix.S_IFMT, stat.Mode&0o7777
	want := mode | sharedFile
	if kind == unix.S_IFDIR {
		want = mode | sharedDir
		if err := setGroupInside(ctx, fd, path, group); err != nil {
			return err
		}
	}
	chown := int64(stat.Gid) != group
	if chown {
		if err := unix.Fchownat(fd, "", -1, int(group), unix.AT_EMPTY_PATH); err != nil {
			return files.PathError("chown", path, err)
		}
	}
	// A chown clears the set-ID bits, which the chmod puts back.
	if kind == unix.S_IFLNK || want == mode && !chown {
		return nil
	}
	return files.PathError("chmod", path, unix.Chmod(files.ByDescriptor(fd), want))
}

func setGroupInside(ctx context.Context, dir int, path string, group int64) error {
	entries, err := names(dir, path)
	if err != nil {
		return files.IgnoreMissing(err)
	}
	for _, name := range entries {
		if err := ctx.Err(); err != nil {
			return err
		}
		fd, err := openEntry(dir, name, unix.O_PATH)
		if errors.Is(err, unix.EXDEV) || errors.Is(err, unix.ENOENT) {
			continue
		}
		if err != nil {
			return files.PathError("open", filepath.Join(path, name), err)
		}
		err = setGroup(ctx, fd, filepath.Join(path, name), group)
		// Some filesystems show read-only snapshots inside a writable tree.
		if errors.Is(err, unix.EROFS) {
			err = nil
		}
		if err := errors.Join(err, unix.Close(fd)); err != nil {
			return err
		}
	}
	return nil
}

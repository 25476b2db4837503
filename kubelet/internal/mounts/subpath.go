package mounts

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/teardown"
)

var errOutside = errors.New("it leads outside the volume")

// BindSubPath mounts the file or directory at sub, inside root, on target. A
// missing one is made a directory, with root's mode. What is mounted is the
// very file that was checked, whatever a container renames meanwhile.
func BindSubPath(root, sub, target string) error {
	if !filepath.IsLocal(sub) || slices.Contains(strings.Split(sub, "/"), "..") {
		return errOutside
	}
	root, err := filepath.EvalSymlinks(root)
	if err != nil {
		return err
	}
	source, err := openOrMake(root, filepath.Clean(sub))
	if err != nil {
		return err
	}
	defer unix.Close(source)
	return bind(source, target)
}

func openOrMake(root, sub string) (int, error) {
	resolved, err := filepath.EvalSymlinks(filepath.Join(root, sub))
	if errors.Is(err, fs.ErrNotExist) && sub != "." {
		return makeInside(root, sub)
	}
	if err != nil {
		return -1, err
	}
	inside, err := filepath.Rel(root, resolved)
	if err != nil || !filepath.IsLocal(inside) {
		return -1, errOutside
	}
	// The path held no link a moment ago, so one found now is a swap.
	fd, err := openat2(unix.AT_FDCWD, resolved, unix.O_PATH, unix.RESOLVE_NO_SYMLINKS)
	return fd, files.PathError("open", resolved, err)
}

func makeInside(root, sub string) (int, error) {
	var stat unix.Stat_t
	if err := unix.Stat(root, &stat); err != nil {
		return -1, files.PathError("stat", root, err)
	}
	parent, err := openOrMake(root, filepath.Dir(sub))
	if err != nil {
		return -1, err
	}
	defer unix.Close(parent)
	name, path, mode := filepath.Base(sub), filepath.Join(root, sub), stat.Mode&0o7777
	err = unix.Mkdirat(parent, name, mode)
	made := err == nil
	if !made && !errors.Is(err, unix.EEXIST) {
		return -1, files.PathError("mkdir", path, err)
	}
	fd, err := openat2(parent, name, unix.O_PATH|unix.O_DIRECTORY, unix.RESOLVE_NO_SYMLINKS)
	if errors.Is(err, unix.ELOOP) {
		err = errors.New("it is a link to nothing")
	}
	if err != nil {
		return -1, files.PathError("open", path, err)
	}
	if made { // mkdir applied the umask, and dropped the set-group-ID bit.
		if err := unix.Chmod(files.ByDescriptor(fd), mode); err != nil {
			return -1, errors.Join(files.PathError("chmod", path, err), unix.Close(fd))
		}
	}
	return fd, nil
}

// bind mounts the open file on target, replacing a mount of any other file.
func bind(source int, target string) error {
	var want, have unix.Stat_t
	if err := unix.Fstat(source, &want); err != nil {
		return err
	}
	mounted, err := IsMounted(target)
	if err != nil {
		return err
	}
	if mounted {
		if unix.Stat(target, &have) == nil && have.Dev == want.Dev && have.Ino == want.Ino {
			return nil
		}
		if err := teardown.MakePrivate(target); err != nil {
			return err
		}
		if err := unix.Unmount(target, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW); err != nil {
			return files.PathError("unmount", target, err)
		}
	}
	if err := errors.Join(files.Remove(target), os.MkdirAll(filepath.Dir(target), 0o750)); err != nil {
		return err
	}
	if want.Mode&unix.S_IFMT == unix.S_IFDIR {
		err = os.Mkdir(target, 0o750)
	} else {
		err = os.WriteFile(target, nil, 0o640)
	}
	if err != nil {
		return err
	}
	return files.PathError("bind mount at", target, unix.Mount(files.ByDescriptor(source), target, "", unix.MS_BIND, ""))
}

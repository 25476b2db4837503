// Package durable writes files that survive a power cut whole or not at all,
// and locks directories against a second process.
package durable

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// WriteFile replaces path with data, and syncs both it and its directory.
func WriteFile(path string, data []byte, mode fs.FileMode) error {
	return write(path, mode, func(string) ([]byte, error) { return data, nil })
}

// WriteStamped is WriteFile for data that names the Stamp of its own file. Put
// back from a backup, even over the file itself, such data shows for what it is.
func WriteStamped(path string, mode fs.FileMode, data func(Stamp) ([]byte, error)) error {
	return write(path, mode, func(draft string) ([]byte, error) {
		stamp, err := StampOf(draft)
		if err != nil {
			return nil, err
		}
		return data(stamp)
	})
}

func write(path string, mode fs.FileMode, content func(draft string) ([]byte, error)) error {
	dir := filepath.Dir(path)
	f, err := os.CreateTemp(dir, "."+filepath.Base(path)+".*")
	if err != nil {
		return err
	}
	data, err := content(f.Name())
	if err == nil {
		_, err = f.Write(data)
	}
	if err = errors.Join(err, f.Chmod(mode), f.Sync(), f.Close()); err == nil {
		err = os.Rename(f.Name(), path)
	}
	if err != nil {
		return errors.Join(err, os.Remove(f.Name()))
	}
	return SyncDir(dir)
}

// SyncDir makes the creations, renames and removals in dir durable.
func SyncDir(dir string) error {
	d, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(d.Sync(), d.Close())
}

// ErrLocked means that another holder has the lock.
var ErrLocked = errors.New("in use by another process")

// Lock takes an exclusive lock on path, creating it, without waiting. The lock
// ends when the file is closed or the process dies.
func Lock(path string) (*os.File, error) {
	f, err := os.OpenFile(path, os.O_CREATE|os.O_RDWR, 0o600)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		if errors.Is(err, unix.EWOULDBLOCK) {
			err = ErrLocked
		}
		return nil, errors.Join(fmt.Errorf("lock %s: %w", path, err), f.Close())
	}
	return f, nil
}

// Stamp tells a file from its copies. A rename or a reboot keeps it.
type Stamp struct {
	Inode uint64 `json:"inode"`
	// Born is in Unix nanoseconds, or zero if the filesystem does not say.
	Born int64 `json:"born,omitempty"`
}

// StampOf returns the Stamp of the file at path.
func StampOf(path string) (Stamp, error) { return stampAt(unix.AT_FDCWD, path, 0, path) }

// StampOfFile returns the Stamp of an open file.
func StampOfFile(f *os.File) (Stamp, error) {
	return stampAt(int(f.Fd()), "", unix.AT_EMPTY_PATH, f.Name())
}

func stampAt(fd int, path string, flags int, name string) (Stamp, error) {
	var stat unix.Statx_t
	if err := unix.Statx(fd, path, flags, unix.STATX_INO|unix.STATX_BTIME, &stat); err != nil {
		return Stamp{}, &fs.PathError{Op: "statx", Path: name, Err: err}
	}
	stamp := Stamp{Inode: stat.Ino}
	if stat.Mask&unix.STATX_BTIME != 0 {
		stamp.Born = stat.Btime.Sec*1e9 + int64(stat.Btime.Nsec)
	}
	return stamp, nil
}

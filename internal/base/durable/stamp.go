package durable

import (
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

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

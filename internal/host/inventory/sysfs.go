package inventory

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

// sysfsSector is the unit of sizes in sysfs, whatever the disk's sector size.
const sysfsSector = 512

// attributes reads the sysfs files of one device. A file that is absent reads as
// empty; any other failure is kept, because a disk whose WWID could not be read
// must not pass for a new disk that has none.
type attributes struct {
	buffer []byte
	err    error
}

// raw uses bare system calls: os.ReadFile would triple the cost of a scan.
func (a *attributes) raw(dir, name string) string {
	path := dir + "/" + name
	n, err := readOnce(path, a.buffer)
	for errors.Is(err, unix.EINTR) {
		n, err = readOnce(path, a.buffer)
	}
	switch {
	case err == nil:
		return string(a.buffer[:n])
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENOTDIR):
	case errors.Is(err, unix.ENXIO), errors.Is(err, unix.EINVAL), errors.Is(err, unix.EOPNOTSUPP):
		// Drivers answer so when the device has no such value.
	default:
		a.fail(&fs.PathError{Op: "read", Path: path, Err: err})
	}
	return ""
}

func readOnce(path string, buffer []byte) (int, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	return unix.Read(fd, buffer)
}

func (a *attributes) fail(err error) { a.err = cmp.Or(a.err, err) }

func (a *attributes) text(dir, name string) string { return tidy(a.raw(dir, name)) }

func (a *attributes) flag(dir, name string) bool { return a.text(dir, name) == "1" }

// count reads a number that is small enough to be multiplied by sysfsSector.
func (a *attributes) count(dir, name string) int64 {
	text := a.text(dir, name)
	if text == "" {
		return 0
	}
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil || n < 0 || n > math.MaxInt64/sysfsSector {
		a.fail(fmt.Errorf("%s/%s holds %q, which is not a count", dir, name, text))
		return 0
	}
	return n
}

func (a *attributes) list(dir string) []string {
	names, err := files.Names(dir)
	a.fail(files.IgnoreMissing(err))
	return names
}

// follow resolves one link in a directory that has none in its own path. It
// returns "" if there is no such link.
func follow(dir, name string) string {
	target, err := os.Readlink(dir + "/" + name)
	switch {
	case err != nil:
		return ""
	case filepath.IsAbs(target):
		return target
	}
	return filepath.Join(dir, target)
}

// numbered says whether name is the prefix followed by digits, as in "host3".
func numbered(name, prefix string) bool {
	digits, ok := strings.CutPrefix(name, prefix)
	return ok && digits != "" && strings.Trim(digits, "0123456789") == ""
}

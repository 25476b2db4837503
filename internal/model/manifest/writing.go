package manifest

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// BeingWritten asks the kernel for a read lease, which it refuses while any process
// has the file open for writing.
func BeingWritten(path string) bool {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	_, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	return errors.Is(err, unix.EAGAIN)
}

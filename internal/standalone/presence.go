package standalone

import (
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

const lockFile = "node.lock"

// announce makes Present true until the lock file is closed. The flock itself could be
// tested only by taking it, which would turn away a node that starts in that moment.
func announce(lock *os.File) error {
	return os.NewSyscallError("fcntl", unix.FcntlFlock(lock.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}))
}

// Present reports whether a node has the root, though it may not answer yet.
func Present(root string) bool {
	file, err := os.Open(filepath.Join(root, lockFile))
	if err != nil {
		return false
	}
	defer file.Close()
	probe := unix.Flock_t{Type: unix.F_RDLCK}
	return unix.FcntlFlock(file.Fd(), unix.F_OFD_GETLK, &probe) == nil && probe.Type != unix.F_UNLCK
}

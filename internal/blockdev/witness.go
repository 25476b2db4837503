package blockdev

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// execPatience bounds the wait for a child that is stuck before its exec.
const execPatience = 10 * time.Second

// witness tells when a closed claim is really gone. A child that any goroutine
// forks shares every descriptor until late in its exec, after syscall.ForkLock
// is free again, and a mount or mkfs meanwhile would find the device busy.
//
// The witness is a pipe that is older than the claims, so each such child has it
// too. The kernel releases a child's files from the highest descriptor down, so
// once the pipe ends, the claims above it have gone.
type witness struct{ read, write *os.File }

func newWitness() (witness, error) {
	read, write, err := os.Pipe()
	return witness{read, write}, err
}

// cover takes the file, and returns it under a descriptor above the witness's.
func (w witness) cover(file *os.File) (*os.File, error) {
	if file.Fd() > w.write.Fd() {
		return file, nil
	}
	defer file.Close()
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, int(w.write.Fd()))
	if err != nil {
		return nil, fmt.Errorf("duplicate the descriptor of %s: %w", file.Name(), err)
	}
	return os.NewFile(uintptr(fd), file.Name()), nil
}

// wait returns once no child has the covered files, which the caller has closed.
func (w witness) wait() error {
	if err := errors.Join(w.write.Close(), w.read.SetReadDeadline(time.Now().Add(execPatience))); err == nil {
		_, _ = w.read.Read(make([]byte, 1)) // nothing is ever written
	}
	return w.read.Close()
}

package blockdev

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// headroom leaves free descriptors below the witness for the claims.
	headroom = 256
	// forkPause bounds how long closing a dying disk keeps programs from starting.
	forkPause = 5 * time.Second
)

// witness makes sure that a closed claim is really gone. A child that any
// goroutine forks shares every descriptor until late in its exec, after
// syscall.ForkLock is free again, and a mount meanwhile would find the device busy.
//
// The witness is a pipe that is older than the claims, so each such child has it
// too. Exec closes descriptors from the lowest up, so once the pipe ends, no
// child has a claim below it.
type witness struct{ read, write *os.File }

func newWitness() (witness, error) {
	read, low, err := os.Pipe()
	if err != nil {
		return witness{}, err
	}
	defer low.Close()
	high, err := unix.FcntlInt(low.Fd(), unix.F_DUPFD_CLOEXEC, int(low.Fd())+headroom)
	if err != nil {
		return witness{}, errors.Join(fmt.Errorf("duplicate a descriptor: %w", err), read.Close())
	}
	return witness{read, os.NewFile(uintptr(high), "witness")}, nil
}

// closeLast closes the witness, and then the claims once no child shares them.
func (w witness) closeLast(claims []*os.File) error {
	syscall.ForkLock.RLock()
	unlock := sync.OnceFunc(syscall.ForkLock.RUnlock)
	defer unlock()
	defer time.AfterFunc(forkPause, unlock).Stop()
	err := errors.Join(w.write.Close(), w.read.SetReadDeadline(time.Now().Add(forkPause)))
	if err == nil {
		_, _ = w.read.Read(make([]byte, 1)) // nothing is ever written
	}
	for _, file := range claims {
		err = errors.Join(err, file.Close())
	}
	return errors.Join(err, w.read.Close())
}

package filesystem

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/teardown"
)

// FIFREEZE and FITHAW.
const (
	freezeRequest = 0xc0045877
	thawRequest   = 0xc0045878
)

var errThawed = errors.New("something else thawed the filesystem while it was being copied")

// Frozen runs do while the filesystem is consistent on its device and takes no
// writes. If this process dies meanwhile, another thaws it. A filesystem that
// someone else has frozen, as backup hooks do, stays frozen, and do is told so.
func (r *Root) Frozen(do func(already bool) error) error {
	if err := teardown.KeepFrozen(r.directory); err != nil {
		return err
	}
	stop, err := r.startThawer()
	if err != nil {
		return fmt.Errorf("nothing would thaw %s after a crash: %w", r.directory.Name(), err)
	}
	defer stop()
	switch err := r.ioctl("freeze", freezeRequest); {
	case errors.Is(err, unix.EBUSY):
		return errors.Join(do(true), r.stillFrozen())
	case err != nil:
		return err
	}
	err = do(false)
	thawing := r.ioctl("thaw", thawRequest)
	if errors.Is(thawing, unix.EINVAL) {
		thawing = errThawed
	}
	return errors.Join(err, thawing)
}

func (r *Root) stillFrozen() error {
	if err := r.ioctl("freeze", freezeRequest); !errors.Is(err, unix.EBUSY) {
		return errors.Join(errThawed, err, r.Thaw())
	}
	return nil
}

// Sync writes out all that the filesystem has cached.
func (r *Root) Sync() error {
	return files.PathError("sync", r.directory.Name(), unix.Syncfs(int(r.directory.Fd())))
}

// Thaw lets writes go on, if they were stopped.
func (r *Root) Thaw() error {
	if err := r.ioctl("thaw", thawRequest); !errors.Is(err, unix.EINVAL) {
		return err
	}
	return nil
}

func (r *Root) ioctl(op string, request uint) error {
	return files.PathError(op, r.directory.Name(), unix.IoctlSetInt(int(r.directory.Fd()), request, 0))
}

// startThawer starts a process that waits for a lock which this one holds, and
// then thaws the filesystem. The kernel frees the lock however this one ends.
func (r *Root) startThawer() (stop func(), err error) {
	fsfreeze, err := command.Find("fsfreeze")
	if err != nil {
		return nil, err
	}
	fd, err := unix.MemfdCreate("frozen", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	lock := os.NewFile(uintptr(fd), files.ByDescriptor(fd))
	// That process must not share the open file that has the lock.
	same, err := os.Open(lock.Name())
	if err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	defer same.Close()
	var thawer *command.Process
	if err = unix.Flock(fd, unix.LOCK_EX); err == nil {
		thawer, err = command.Start([]*os.File{same, r.directory}, "flock", "/proc/self/fd/3", fsfreeze, "--unfreeze", "/proc/self/fd/4")
	}
	if err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	return func() {
		thawer.Kill()
		<-thawer.Ended()
		_ = lock.Close() // It was never written.
	}, nil
}

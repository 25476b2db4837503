// Package mounter carries out one request of a container, as root, in a process of its own. A FUSE
// daemon can make a system call wait for ever, beyond even SIGKILL, so the agent makes none of these itself.
// The process is short-lived, and leaves its descriptors for its exit to close.
package mounter

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/driver/fuse/caller"
	"berth.io/berth/internal/driver/fuse/record"
	"berth.io/berth/internal/driver/fuse/wire"
	"berth.io/berth/internal/host/namespace"
)

// Flag makes the program a mounter. A Job in JSON follows it.
const Flag = "--job"

const (
	// MaxMounts is how many filesystems a pod may have at once.
	MaxMounts = 64
	// requestPatience is how long a caller has to send its request.
	requestPatience = 5 * time.Second
)

// The descriptors that a mounter starts with. A probe has no connection.
const (
	processDescriptor    = 3
	connectionDescriptor = 4
)

// Job is what the agent has found out, and wants done.
type Job struct {
	Records   record.Dir       `json:"records"`
	PodsDir   string           `json:"podsDir"`
	Container caller.Container `json:"container"`
	User      caller.User      `json:"user"`
	// Probe, if set, is a mount whose daemon is to be asked. The exit status is the answer.
	Probe *record.Mount `json:"probe,omitempty"`
}

// Main runs a job, and returns the exit status.
func Main(job string) int {
	m := mounter{process: files.ByDescriptor(processDescriptor)}
	err := json.Unmarshal([]byte(job), &m.Job)
	if err == nil {
		err = m.open()
	}
	switch {
	case m.Probe != nil && err == nil:
		return m.probe(*m.Probe)
	case m.Probe != nil:
		return 1
	case err == nil:
		err = m.serve()
	}
	if err != nil {
		_ = wire.Reply(connectionDescriptor, err) // The caller may have gone.
		return 1
	}
	return 0
}

type mounter struct {
	Job
	// process is the caller's directory in /proc.
	process string
	// proc is the node's /proc, and mountNamespace the caller's.
	proc, mountNamespace int
	// table has the mounts of that namespace.
	table []*mountinfo.Info
}

func (m *mounter) open() (err error) {
	if m.proc, err = unix.Open("/proc", unix.O_PATH|unix.O_CLOEXEC, 0); err != nil {
		return err
	}
	if m.mountNamespace, err = unix.Open(m.process+"/ns/mnt", unix.O_RDONLY|unix.O_CLOEXEC, 0); err != nil {
		return fmt.Errorf("open the caller's mount namespace: %w", err)
	}
	if name, err := os.Readlink(files.ByDescriptor(m.mountNamespace)); err != nil || name != m.Container.Namespace {
		return errors.New("the caller has changed its mount namespace")
	}
	// The caller's own table would leave out what lies beyond a chroot.
	return m.inContainer(func() (err error) {
		m.table, err = caller.Mounts("thread-self")
		return err
	})
}

// inContainer runs do in the caller's mount namespace, with the node's /proc as the working directory.
// An absolute path is then the container's, and must not be trusted.
func (m *mounter) inContainer(do func() error) error {
	return namespace.Disposable(func() error {
		if err := unix.Unshare(unix.CLONE_FS); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		if err := unix.Setns(m.mountNamespace, unix.CLONE_NEWNS); err != nil {
			return fmt.Errorf("enter the caller's mount namespace: %w", err)
		}
		if err := unix.Fchdir(m.proc); err != nil {
			return err
		}
		return do()
	})
}

func (m *mounter) serve() error {
	patience := unix.NsecToTimeval(requestPatience.Nanoseconds())
	if err := errors.Join(unix.SetNonblock(connectionDescriptor, false), unix.SetsockoptTimeval(connectionDescriptor, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &patience)); err != nil {
		return err
	}
	request, err := wire.ReadRequest(connection{})
	switch {
	case err != nil:
		return err
	case request.Mount != nil:
		return m.mount(*request.Mount)
	}
	if err := m.unmount(*request.Unmount); err != nil {
		return err
	}
	return wire.Reply(connectionDescriptor, nil)
}

// connection reads the caller's socket. Reading drops any descriptors that came with the bytes.
type connection struct{}

func (connection) Read(buffer []byte) (int, error) {
	n, err := unix.Read(connectionDescriptor, buffer)
	switch {
	case errors.Is(err, unix.EINTR):
		return 0, nil
	case errors.Is(err, unix.EAGAIN):
		return 0, fmt.Errorf("it did not come within %v", requestPatience)
	case n == 0:
		return 0, io.EOF
	}
	return max(n, 0), err
}

// file is an open file of the caller's mount namespace.
type file struct {
	fd    int
	stat  unix.Statx_t
	mount *mountinfo.Info
}

// borrow opens a file that the caller has open.
func (m *mounter) borrow(descriptor uint16) (file, error) {
	fd, err := unix.Open(filepath.Join(m.process, "fd", fmt.Sprint(descriptor)), unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return file{}, fmt.Errorf("open the caller's descriptor %d: %w", descriptor, err)
	}
	return m.describe(fd)
}

// describe asks nothing of a FUSE daemon, and learns only the device of a file that one serves.
func (m *mounter) describe(fd int) (file, error) {
	f := file{fd: fd}
	if err := unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, 0, &f.stat); err != nil {
		return f, os.NewSyscallError("statx", err)
	}
	i := slices.IndexFunc(m.table, func(mount *mountinfo.Info) bool { return uint64(mount.ID) == f.stat.Mnt_id })
	if i < 0 {
		return f, errors.New("it is not in the caller's container")
	}
	f.mount = m.table[i]
	return f, nil
}

func (f file) isMountRoot() bool { return f.stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 }

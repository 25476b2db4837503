package fuse

import (
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

// process is an open directory of /proc, which never passes to another process as its ID may.
type process struct {
	*os.File
	// uid and gid are those with which a caller connected.
	uid, gid uint32
}

func (p process) dir() string { return files.ByDescriptor(int(p.Fd())) }

// peerOf returns the process that connected.
func peerOf(conn *net.UnixConn) (p process, err error) {
	err = withDescriptor(conn, func(fd int) error {
		peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err != nil {
			return err
		}
		if peer.Pid == 0 {
			return errors.New("the agent cannot see the node's processes; its pod needs hostPID")
		}
		// Before Linux 6.5 the ID may have passed on already. That gains a caller nothing
		// but another process of its own user, whose open files it cannot choose.
		pidfd, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PEERPIDFD)
		if errors.Is(err, unix.ENOPROTOOPT) {
			pidfd, err = unix.PidfdOpen(int(peer.Pid), 0)
		}
		if err != nil {
			return err
		}
		defer unix.Close(pidfd)
		p = process{uid: peer.Uid, gid: peer.Gid}
		if p.File, err = os.Open(fmt.Sprint("/proc/", peer.Pid)); err != nil {
			return err
		}
		// If it lives now, the directory is its own.
		if err := unix.PidfdSendSignal(pidfd, 0, nil, 0); err != nil {
			return errors.Join(err, p.Close())
		}
		return nil
	})
	if err != nil {
		return process{}, fmt.Errorf("identify the caller: %w", err)
	}
	return p, nil
}

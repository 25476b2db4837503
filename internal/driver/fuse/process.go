package fuse

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/driver/fuse/caller"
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

// task is a thread in a container's mount namespace.
type task struct {
	pid int
	dir string
}

// dying says whether the task has been killed or is exiting. It may still be waiting for a FUSE daemon.
func (t task) dying() bool {
	// exiting is PF_EXITING. The fields are counted from the one after the command's name.
	const exiting, flagsField, pendingField = 0x4, 6, 28
	stat, err := os.ReadFile(t.dir + "/stat")
	if err != nil {
		return isGone(err)
	}
	fields := strings.Fields(string(stat[strings.LastIndexByte(string(stat), ')')+1:]))
	if len(fields) <= pendingField {
		return false
	}
	flags, _ := strconv.ParseUint(fields[flagsField], 10, 64)
	pending, _ := strconv.ParseUint(fields[pendingField], 10, 64)
	return flags&exiting != 0 || pending&(1<<(unix.SIGKILL-1)) != 0
}

func isGone(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) }

func (t task) isIn(container caller.Container) bool {
	namespace, _ := caller.Namespace(t.dir) // One that has gone is in none.
	return namespace == container.Namespace
}

// census has the IDs of the node's processes in order, by mount namespace. Those
// whose first thread has ended have none, though their other threads may.
type census map[string][]int

func takeCensus() (census, error) {
	dir, err := os.Open("/proc")
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(-1)
	all := census{}
	for _, name := range names {
		if pid, err := strconv.Atoi(name); err == nil {
			namespace, _ := caller.Namespace("/proc/" + name)
			all[namespace] = append(all[namespace], pid)
		}
	}
	return all, err
}

// find returns a task that shows the container to be running. If there is none, it returns those that are dying.
func (c census) find(container caller.Container, podsDir string) (living *task, dying []task, _ error) {
	for _, namespace := range []string{container.Namespace, ""} {
		for _, pid := range c[namespace] {
			dir := fmt.Sprint("/proc/", pid, "/task/")
			ids, err := files.Names(dir)
			if err != nil && !isGone(err) {
				return nil, nil, err
			}
			for _, id := range ids {
				t := task{pid, dir + id}
				if !t.isIn(container) {
					continue
				}
				// The namespace's name may have passed to another container. In doubt, it has not.
				if now, err := caller.ContainerOf(t.dir, podsDir); err == nil && now != container {
					return nil, nil, nil
				}
				if !t.dying() {
					return &t, nil, nil
				}
				dying = append(dying, t)
			}
		}
	}
	return nil, dying, nil
}

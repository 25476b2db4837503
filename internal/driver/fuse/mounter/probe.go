package mounter

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/driver/fuse/caller"
	"berth.io/berth/internal/driver/fuse/record"
)

// The exit statuses of a probe. Any other means that it could not ask.
const (
	StatusAnswered  = 0
	StatusDead      = 10
	StatusUnmounted = 11
)

// probe asks the daemon for the attributes of its root, as its owner, whom it always admits. It waits as long as the daemon takes.
func (m *mounter) probe(mount record.Mount) (status int) {
	i := slices.IndexFunc(m.table, mount.Is)
	if i < 0 {
		return StatusUnmounted
	}
	err := m.inContainer(func() error {
		fd, err := unix.Openat2(unix.AT_FDCWD, m.table[i].Mountpoint, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
		if err != nil {
			return err
		}
		if root, err := m.describe(fd); err != nil || !mount.Is(root.mount) {
			return errNotOurs
		}
		if err := become(caller.User{UID: mount.UID, GID: mount.GID}); err != nil {
			return err
		}
		// Any other error is the daemon's own answer.
		err = unix.Statx(fd, "", unix.AT_EMPTY_PATH|unix.AT_STATX_FORCE_SYNC, unix.STATX_BASIC_STATS, new(unix.Statx_t))
		if errors.Is(err, unix.ENOTCONN) || errors.Is(err, unix.ECONNABORTED) || errors.Is(err, unix.ECONNREFUSED) {
			status = StatusDead
		}
		return nil
	})
	if err != nil {
		return 1
	}
	return status
}

package teardown

import (
	"errors"
	"os"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/fusectl"
)

// abortIfWaiting fails all the requests of a FUSE filesystem, if it has any that are unanswered.
func abortIfWaiting(m *mountinfo.Info) (aborted bool, _ error) {
	control, err := fusectl.Open()
	if err != nil {
		return false, err
	}
	defer control.Close()
	return control.Abort(fusectl.Of(m), func() bool { return control.Waiting(fusectl.Of(m)) })
}

// abortUnmounted aborts those FUSE filesystems of tree that are now mounted nowhere, and so are nobody's.
func abortUnmounted(tree table) (failures error) {
	remaining := everyTable()
	for _, m := range tree.where(fusectl.IsFUSE) {
		if len(remaining.of(superblockOf(m))) == 0 {
			_, err := abortIfWaiting(m)
			failures = errors.Join(failures, err)
		}
	}
	return failures
}

// mayServe says whether the process could be the daemon of m. From Linux 6.16 the
// kernel says which it is. Before, that is any with /dev/fuse open that can see m.
func (p process) mayServe(m *mountinfo.Info) bool {
	return slices.ContainsFunc(p.entries("fd"), func(fd string) bool {
		if !strings.HasSuffix(p.link("fd/"+fd), "/fuse") {
			return false
		}
		info, _ := os.ReadFile(string(p) + "/fdinfo/" + fd)
		if _, rest, says := strings.Cut(string(info), "fuse_connection:"); says {
			return slices.Index(strings.Fields(rest), fusectl.Of(m).String()) == 0
		}
		return len(tableOf(string(p)).of(superblockOf(m))) > 0
	})
}

// DetachDeadFUSE removes the FUSE mounts on top at path whose daemons have ended. It leaves the lowest
// mount there if keepBase is set. It asks only a daemon that it cannot find.
func DetachDeadFUSE(path string, keepBase bool) error {
	for {
		t, base, err := find(path)
		if base == nil {
			return err
		}
		top := t.top(base)
		if !fusectl.IsFUSE(top) || keepBase && top == base || !isDead(top) {
			return nil
		}
		if err := detach(top.Mountpoint, table{top}); err != nil {
			return err
		}
	}
}

// isDead is given the top mount at its path. A live daemon may itself answer ENOTCONN, and one
// that we cannot see may live. To a user whom the mount does not admit, the kernel gives an empty answer.
func isDead(m *mountinfo.Info) bool {
	if slices.ContainsFunc(processes(), func(p process) bool { return p.mayServe(m) }) {
		return false
	}
	var stat unix.Statfs_t
	err := unix.Statfs(m.Mountpoint, &stat)
	return errors.Is(err, unix.ENOTCONN) || err == nil && stat.Namelen == 0
}

// HasFUSE says whether a FUSE filesystem is mounted at dir or below it.
func HasFUSE(dir string) bool {
	t, _ := ownTable() // Without it, none is known of.
	return slices.ContainsFunc(t.from(dir), fusectl.IsFUSE)
}

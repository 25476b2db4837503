package teardown

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

func isFUSE(m *mountinfo.Info) bool {
	kind, _, _ := strings.Cut(m.FSType, ".")
	return kind == "fuse" || kind == "fuseblk"
}

// connection is the kernel's name for that of a FUSE filesystem.
func connection(m *mountinfo.Info) string { return strconv.Itoa(m.Major<<20 | m.Minor) }

// abortIfWaiting fails all the requests of a FUSE filesystem, if it has any that are unanswered.
func abortIfWaiting(m *mountinfo.Info) (aborted bool, _ error) {
	// A mount that is attached nowhere, since the machine or the agent's container may have none.
	setup, err := unix.Fsopen("fusectl", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return false, fmt.Errorf("open fusectl: %w", err)
	}
	defer unix.Close(setup)
	if err := unix.FsconfigCreate(setup); err != nil {
		return false, fmt.Errorf("open fusectl: %w", err)
	}
	root, err := unix.Fsmount(setup, unix.FSMOUNT_CLOEXEC, 0)
	if err != nil {
		return false, fmt.Errorf("mount fusectl: %w", err)
	}
	defer unix.Close(root)
	dir := files.ByDescriptor(root) + "/" + connection(m)
	waiting, err := os.ReadFile(dir + "/waiting")
	if err != nil || strings.TrimSpace(string(waiting)) == "0" {
		return false, files.IgnoreMissing(err)
	}
	err = os.WriteFile(dir+"/abort", []byte("1"), 0)
	return err == nil, files.IgnoreMissing(err)
}

// abortUnmounted aborts those FUSE filesystems of tree that are now mounted nowhere, and so are nobody's.
func abortUnmounted(tree table) (failures error) {
	remaining := everyTable()
	for _, m := range tree.where(isFUSE) {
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
			return slices.Index(strings.Fields(rest), connection(m)) == 0
		}
		return len(tableOf(string(p)).of(superblockOf(m))) > 0
	})
}

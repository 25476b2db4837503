package teardown

import (
	"os"
	"slices"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

const (
	// thawRequest is FITHAW.
	thawRequest = 0xc0045878
	// frozenMark is the byte of a filesystem's root that berth locks while it has that frozen.
	frozenMark = 0x6265727468
)

// KeepFrozen tells every berth on the machine that the filesystem whose root is
// open here is frozen for a copy, and must not be thawed until root is closed.
func KeepFrozen(root *os.File) error {
	mark := unix.Flock_t{Type: unix.F_RDLCK, Start: frozenMark, Len: 1}
	return files.PathError("lock", root.Name(), unix.FcntlFlock(root.Fd(), unix.F_OFD_SETLK, &mark))
}

// onDisk says whether m is the whole of a filesystem that can be frozen, and that never waits for a server.
func onDisk(m *mountinfo.Info) bool {
	return m.Root == "/" && slices.Contains([]string{"ext4", "xfs", "btrfs"}, m.FSType)
}

func withRoot(m *mountinfo.Info, path string, use func(root int)) {
	if !onDisk(m) {
		return
	}
	// One that the kernel has shut down cannot be opened, and takes no writes anyway.
	if root, err := unix.Open(path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0); err == nil {
		defer unix.Close(root)
		use(root)
	}
}

// thaw reports whether the filesystem was frozen, and is no longer.
func thaw(m *mountinfo.Info, path string) (thawed bool) {
	withRoot(m, path, func(root int) {
		mark := unix.Flock_t{Type: unix.F_WRLCK, Start: frozenMark, Len: 1}
		err := unix.FcntlFlock(uintptr(root), unix.F_OFD_GETLK, &mark)
		if kept := err == nil && mark.Type == unix.F_RDLCK && mark.Start == frozenMark; !kept {
			thawed = unix.IoctlSetInt(root, thawRequest, 0) == nil
		}
	})
	return thawed
}

// flush does for a mount that is about to be detached what unmounting would have done.
func flush(m *mountinfo.Info, path string) {
	withRoot(m, path, func(root int) { _ = unix.Syncfs(root) }) // The kernel logs a failed write, and tells the file's writer.
}

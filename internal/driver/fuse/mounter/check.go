package mounter

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/driver/fuse/caller"
	"berth.io/berth/internal/host/fusectl"
	"berth.io/berth/internal/host/namespace"
)

// ordinary are the filesystems that hold plain files. Those of the kernel's own are trusted by whoever reads them.
var ordinary = []string{
	"overlay", "ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "bcachefs", "tmpfs", "ramfs",
	"nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "gpfs", "gfs2", "ocfs2", "9p", "virtiofs",
}

var (
	errMounted = errors.New("a FUSE filesystem is mounted there already; remove it with fusermount -u")
	errSticky  = errors.New("it is a sticky directory of another user's; mount on a directory inside it")
)

// checkPlace refuses a mount point by where it lies. Its path is from the root of table's namespace.
func checkPlace(table []*mountinfo.Info, point file, path string) error {
	switch {
	case files.Within(path, "/proc"), files.Within(path, "/sys"):
		return errors.New("nothing may be mounted over /proc or /sys")
	case fusectl.IsFUSE(point.mount) && point.isMountRoot():
		return errMounted
	case fusectl.IsFUSE(point.mount):
		return errors.New("it lies inside another FUSE filesystem")
	case !slices.Contains(ordinary, point.mount.FSType):
		return fmt.Errorf("nothing may be mounted over a filesystem of type %s", point.mount.FSType)
	case point.mount.Mountpoint != "/" && strings.HasPrefix(point.mount.Optional, "master:"):
		// The pod's other containers would write, unawares, to the bare directory.
		return errors.New("its volume has mountPropagation: HostToContainer, but no other container would see the mount; " +
			"to share it, use a volume with csi: {driver: fuse.berth.io}, and otherwise remove mountPropagation")
	}
	for _, other := range table {
		if other.Mountpoint != path && files.Within(other.Mountpoint, path) {
			return fmt.Errorf("a mount there would hide the one at %s", other.Mountpoint)
		}
	}
	return nil
}

// checkAccess makes the checks that fusermount makes for a user other than root.
func checkAccess(fd int, user caller.User) error {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return os.NewSyscallError("stat", err)
	}
	access := uint32(unix.W_OK)
	switch kind := stat.Mode & unix.S_IFMT; {
	case kind == unix.S_IFDIR && stat.Mode&unix.S_ISVTX != 0 && stat.Uid != user.UID:
		return errSticky
	case kind == unix.S_IFDIR:
		access |= unix.X_OK
	case kind != unix.S_IFREG:
		return errors.New("it is neither a directory nor a regular file")
	}
	return namespace.Disposable(func() error {
		if err := become(user); err != nil {
			return fmt.Errorf("take the caller's credentials: %w", err)
		}
		if err := unix.Faccessat2(fd, "", access, unix.AT_EMPTY_PATH|unix.AT_EACCESS); err != nil {
			return fmt.Errorf("user %d cannot write there: %w", user.UID, err)
		}
		return nil
	})
}

// checkMode stands in for checkAccess where the kernel would refuse everyone, as in a sealed directory.
func checkMode(dir int, user caller.User) error {
	var stat unix.Stat_t
	if err := unix.Fstat(dir, &stat); err != nil {
		return os.NewSyscallError("stat", err)
	}
	const needed = unix.W_OK | unix.X_OK
	granted := stat.Mode
	switch {
	case stat.Uid == user.UID:
		granted >>= 6
	case stat.Mode&unix.S_ISVTX != 0:
		return errSticky
	case stat.Gid == user.GID || slices.Contains(user.Groups, int(stat.Gid)):
		granted >>= 3
	}
	if granted&needed != needed && user.Capabilities&(1<<unix.CAP_DAC_OVERRIDE) == 0 {
		return fmt.Errorf("user %d cannot write there: %w", user.UID, unix.EACCES)
	}
	return nil
}

// become gives the user's credentials to this thread alone, for good.
func become(user caller.User) error {
	if err := errors.Join(unix.Setgroups(user.Groups), unix.Prctl(unix.PR_SET_KEEPCAPS, 1, 0, 0, 0)); err != nil {
		return err
	}
	for _, set := range []struct{ call, id uintptr }{{unix.SYS_SETRESGID, uintptr(user.GID)}, {unix.SYS_SETRESUID, uintptr(user.UID)}} {
		if _, _, errno := unix.RawSyscall(set.call, set.id, set.id, set.id); errno != 0 {
			return errno
		}
	}
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return err
	}
	for i := range sets {
		kept := sets[i].Permitted & uint32(user.Capabilities>>(32*i))
		sets[i] = unix.CapUserData{Effective: kept, Permitted: kept}
	}
	return unix.Capset(&header, &sets[0])
}

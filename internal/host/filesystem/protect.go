package filesystem

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/namespace"
)

// protectiveFlags are the same bits to statfs and to mount.
const protectiveFlags = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC

// Protected reports whether the mount at path is noexec, nosuid or nodev.
func Protected(path string) (bool, error) {
	flags, err := protectionAt(path)
	return flags != 0, err
}

func protectionAt(path string) (uintptr, error) {
	var stat unix.Statfs_t
	if err := unix.Statfs(path, &stat); err != nil {
		return 0, &fs.PathError{Op: "statfs", Path: path, Err: err}
	}
	return uintptr(stat.Flags) & protectiveFlags, nil
}

// BindProtected shows a directory at target, with its noexec, nosuid and nodev locked.
// A container runtime remounts what it binds, which would clear them. The kernel locks the
// flags of mounts that are copied into another user namespace, and every later bind keeps that.
func BindProtected(source, target string, readOnly bool) error {
	flags, err := protectionAt(source)
	if err != nil {
		return err
	}
	tree := -1
	err = namespace.Disposable(func() (err error) {
		if err := showAlone(source, flags, readOnly); err != nil {
			return err
		}
		tree, err = lockedCopy(source)
		return err
	})
	if err != nil {
		return fmt.Errorf("lock noexec, nosuid and nodev on %s, which needs user namespaces (raise the sysctl user.max_user_namespaces, or drop those mount options): %w", target, err)
	}
	defer unix.Close(tree)
	if err := unix.MoveMount(tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
		return fmt.Errorf("bind %s at %s: %w", source, target, err)
	}
	return nil
}

// showAlone moves this thread to a mount namespace in which nothing is mounted below dir,
// since the kernel would not part a locked mount from those.
func showAlone(dir string, flags uintptr, readOnly bool) error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return err
	}
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
		return err
	}
	if err := Bind(dir, dir); err != nil || !readOnly {
		return err
	}
	return unix.Mount("", dir, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY|flags, "")
}

// lockedCopy returns a detached copy of the mount at dir, and leaves this thread in the namespace that it came from.
func lockedCopy(dir string) (tree int, err error) {
	// Only a new process can be given a user namespace. Being traced stops it before it has run anything.
	holder, err := os.StartProcess("/proc/self/exe", []string{"berth-userns"}, &os.ProcAttr{Sys: &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNS, Ptrace: true, Pdeathsig: unix.SIGKILL,
	}})
	if err != nil {
		return -1, err
	}
	namespace, err := unix.Open(fmt.Sprintf("/proc/%d/ns/mnt", holder.Pid), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err = errors.Join(err, end(holder)); namespace >= 0 {
		defer unix.Close(namespace)
	}
	if err == nil {
		err = unix.Setns(namespace, unix.CLONE_NEWNS)
	}
	if err != nil {
		return -1, err
	}
	return unix.OpenTree(unix.AT_FDCWD, dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
}

// end kills and reaps a traced process, whose stop would satisfy an ordinary wait.
func end(traced *os.Process) error {
	defer func() { _ = traced.Release() }() // It fails only for a process that was released before.
	if err := traced.Kill(); err != nil {
		return err
	}
	for {
		var status unix.WaitStatus
		if _, err := unix.Wait4(traced.Pid, &status, 0, nil); !errors.Is(err, unix.EINTR) && (err != nil || !status.Stopped()) {
			return err
		}
	}
}

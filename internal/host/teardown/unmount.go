package teardown

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

const (
	// busyPatience outlasts those who only look at a mount, as a listing does.
	busyPatience = 200 * time.Millisecond
	// hangPatience is how long the kernel gets to let go of a detached mount.
	hangPatience = 3 * time.Second
	// stagedAndPublished is the number of places at which a volume with one user is mounted.
	stagedAndPublished = 2
)

// Unmount removes the mount at path, if there is one, and whatever has been
// mounted inside or on top of it. While other pods have the volume too, they keep
// their view of those mounts. A filesystem that is mounted nowhere else is thawed
// first, or the kernel would hold it for ever. If something uses the mount itself,
// that stays, and the error wraps EBUSY and names the process.
func Unmount(path string) error { return unmount(path, false) }

// Detach is Unmount, but also removes a mount that is in use. Its filesystem is
// synced, and lives on until its last user has gone.
func Detach(path string) error { return unmount(path, true) }

// Clear removes what has been mounted inside the mount at path, and leaves that. Nothing else
// loses a mount by it, since they may have come with the volume, from where its driver found it.
func Clear(path string) error {
	t, base, err := find(path)
	// What is stacked on it may be its driver's.
	if base == nil || len(t.children(base)) == 0 || t.covered(base) {
		return err
	}
	_, err = clearInside(base, true)
	return err
}

// find returns a nil mount if there is none at path.
func find(path string) (table, *mountinfo.Info, error) {
	var stat unix.Statx_t
	if errors.Is(unix.Statx(unix.AT_FDCWD, path, unix.AT_SYMLINK_NOFOLLOW|unix.AT_STATX_DONT_SYNC, 0, &stat), unix.ENOENT) {
		return nil, nil, nil
	}
	dir, err := filepath.EvalSymlinks(filepath.Dir(path))
	if err != nil {
		return nil, nil, files.IgnoreMissing(err)
	}
	t, err := ownTable()
	return t, t.base(filepath.Join(dir, filepath.Base(path))), err
}

func unmount(path string, evenBusy bool) error {
	t, base, err := find(path)
	if base == nil {
		return err
	}
	if path = base.Mountpoint; len(t.children(base)) > 0 {
		if t, err = t.clear(base); err != nil {
			return err
		}
	}
	if t.places(t.of(superblockOf(base))) == 1 {
		thaw(base, path)
	}
	if err = unmountIdle(path); evenBusy && errors.Is(err, unix.EBUSY) {
		flush(base, path)
		return detach(path, table{base})
	}
	return err
}

// clear removes the mounts inside base, and returns the table as it is then.
func (t table) clear(base *mountinfo.Info) (table, error) {
	group := peerGroup(base)
	peers := t.where(func(m *mountinfo.Info) bool {
		p := t.parent(m)
		return group != "" && peerGroup(m) == group && (p == nil || peerGroup(p) != group)
	})
	if t.places(peers) <= stagedAndPublished {
		return clearInside(base, false)
	}
	// Nothing propagates now, so the same mount under another path needs its own turn.
	for _, m := range peers {
		if m.ID != base.ID && t.place(m) == t.place(base) && !t.hidden(m) {
			if _, err := clearInside(m, true); err != nil {
				return nil, err
			}
		}
	}
	return clearInside(base, true)
}

// clearInside works from the top down, so that no path leads through what it is removing.
func clearInside(base *mountinfo.Info, locally bool) (table, error) {
	for last := -1; ; {
		t, err := ownTable()
		if err != nil {
			return nil, err
		}
		left := t.children(base)
		if len(left) == 0 {
			return t, nil
		}
		first, tree := left.outermost(), t.from(base.Mountpoint)
		if last >= 0 && len(tree) >= last {
			return nil, fmt.Errorf("%s is mounted again as fast as it is unmounted: %w", first.Mountpoint, unix.EBUSY)
		}
		last = len(tree)
		if locally && first.Mountpoint != base.Mountpoint {
			if err := MakePrivate(base.Mountpoint); err != nil {
				return nil, err
			}
		}
		if err := detachInside(base.Mountpoint, first.Mountpoint, tree); err != nil {
			return nil, err
		}
	}
}

// detachInside follows no link below root, since another pod may be renaming things there.
func detachInside(root, path string, tree table) (err error) {
	defer func(path string) {
		if err != nil {
			err = fmt.Errorf("remove the mount at %s: %w", path, err)
		}
	}(path)
	if path != root {
		dir, err := unix.Open(root, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if err != nil {
			return err
		}
		defer func() { _ = unix.Close(dir) }()
		names := strings.Split(strings.TrimPrefix(path, root+"/"), "/")
		for _, name := range names[:len(names)-1] {
			next, err := unix.Openat(dir, name, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
			if err != nil {
				return err
			}
			_, dir = unix.Close(dir), next
		}
		path = files.ByDescriptor(dir) + "/" + names[len(names)-1]
	}
	if err := MakePrivate(path); err != nil {
		return err
	}
	return detach(path, tree)
}

// MakePrivate stops unmounts below path from propagating. A bind mount is a peer
// of its source, so they would otherwise take the source's mounts too.
func MakePrivate(path string) error {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err == nil {
		defer unix.Close(fd)
		err = unix.Mount("", files.ByDescriptor(fd), "", unix.MS_REC|unix.MS_PRIVATE, "")
	}
	return files.PathError("make private", path, err)
}

// detach takes the mount at path out of the tree at once. The kernel then ends
// each filesystem that has no other user, and may wait for its daemon or server.
// The mounts that go are among those of tree.
func detach(path string, tree table) error {
	done := make(chan error, 1)
	go func() {
		done <- files.PathError("unmount", path, unix.Unmount(path, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW))
	}()
	select {
	case err := <-done:
		return err
	case <-time.After(hangPatience):
	}
	err := abortUnmounted(tree)
	select {
	case err = <-done:
	case <-time.After(hangPatience): // It is out of the tree all the same, which the caller sees in the table.
	}
	return err
}

func unmountIdle(path string) error {
	for deadline := time.Now().Add(busyPatience); ; time.Sleep(busyPatience / 10) {
		switch err := unix.Unmount(path, unix.UMOUNT_NOFOLLOW); {
		case err == nil, errors.Is(err, unix.EINVAL), errors.Is(err, unix.ENOENT):
			return nil
		case !errors.Is(err, unix.EBUSY):
			return files.PathError("unmount", path, err)
		case time.Now().After(deadline):
			return fmt.Errorf("%w: it is in use by %s", files.PathError("unmount", path, err), usersOf(path))
		}
	}
}

// UnmountBelow is Unmount for everything that is mounted inside dir, except inside
// the directories that spare names. No unmount reaches the source of a bind mount.
func UnmountBelow(dir string, spare ...string) error {
	return removeBelow(dir, spare, func(_ table, _ string, m *mountinfo.Info) error {
		if _, err := clearInside(m, true); err != nil {
			return err
		}
		return unmountIdle(m.Mountpoint)
	})
}

// DetachBelow is UnmountBelow, with Detach for Unmount. A container may have made any of the mounts.
func DetachBelow(dir string, spare ...string) error {
	return removeBelow(dir, spare, func(t table, root string, m *mountinfo.Info) error {
		if t.places(t.of(superblockOf(m))) == 1 && !t.covered(m) {
			thaw(m, m.Mountpoint)
			flush(m, m.Mountpoint)
		}
		return detachInside(root, m.Mountpoint, t.from(m.Mountpoint))
	})
}

// removeBelow calls remove for an outermost mount, until none is left. Its root is dir without symbolic links.
func removeBelow(dir string, spare []string, remove func(t table, root string, m *mountinfo.Info) error) error {
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return files.IgnoreMissing(err)
	}
	for last := -1; ; {
		t, err := ownTable()
		if err != nil {
			return err
		}
		left := t.where(func(m *mountinfo.Info) bool {
			return inside(m.Mountpoint, dir) && !slices.ContainsFunc(spare, func(name string) bool { return files.Within(m.Mountpoint, filepath.Join(dir, name)) })
		})
		if len(left) == 0 {
			return nil
		}
		first := t.base(left.outermost().Mountpoint)
		if first == nil || last >= 0 && len(left) >= last {
			return fmt.Errorf("%s cannot be unmounted: %w", left.outermost().Mountpoint, unix.EBUSY)
		}
		last = len(left)
		if err := remove(t, dir, first); err != nil {
			return err
		}
	}
}

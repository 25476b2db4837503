// Package namespace runs code that changes its thread's namespaces, and makes the mounts
// under a directory show in every mount namespace copied from ours. Without that, a container
// runtime in a namespace of its own would give pods the bare directory in place of their volume.
package namespace

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
)

// Containing returns the mount that holds path, which must have no symbolic links.
func Containing(path string) (*mountinfo.Info, error) {
	mounts, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		return !files.Within(path, m.Mountpoint), false
	})
	if err != nil {
		return nil, err
	}
	var deepest *mountinfo.Info
	for _, m := range mounts {
		if deepest == nil || len(m.Mountpoint) >= len(deepest.Mountpoint) {
			deepest = m
		}
	}
	if deepest == nil {
		return nil, fmt.Errorf("no mount holds %s", path)
	}
	return deepest, nil
}

func isShared(m *mountinfo.Info) bool { return strings.Contains(m.Optional, "shared:") }

// Share creates dir and puts it on a shared mount, binding it onto itself if
// it is not on one already.
func Share(dir string) error {
	if err := os.MkdirAll(dir, 0o750); err != nil {
		return err
	}
	m, err := Containing(dir)
	if err != nil || isShared(m) {
		return err
	}
	return ShareAsMount(dir)
}

// ShareAsMount makes dir a shared mount point, whatever the mount beneath it is.
func ShareAsMount(dir string) error {
	m, err := Containing(dir)
	if err != nil {
		return err
	}
	if m.Mountpoint != dir {
		if err := unix.Mount(dir, dir, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
			return fmt.Errorf("bind %s onto itself: %w", dir, err)
		}
	}
	if err := unix.Mount("", dir, "", unix.MS_SHARED|unix.MS_REC, ""); err != nil {
		return fmt.Errorf("share %s: %w", dir, err)
	}
	return nil
}

// Unshare undoes the bind of Share, whichever process made it. It leaves any
// other mount at dir alone, and fails while something is mounted below.
func Unshare(dir string) error {
	m, err := Containing(dir)
	if err != nil || m.Mountpoint != dir {
		return err
	}
	parent, err := Containing(filepath.Dir(dir))
	if err != nil {
		return err
	}
	beneath := filepath.Join(parent.Root, strings.TrimPrefix(dir, parent.Mountpoint))
	if m.Major != parent.Major || m.Minor != parent.Minor || m.Root != beneath {
		return nil
	}
	below, err := mountinfo.GetMounts(func(sub *mountinfo.Info) (skip, stop bool) { return sub.Parent != m.ID, false })
	if err != nil {
		return err
	}
	if len(below) > 0 {
		return errors.New(below[0].Mountpoint + " is still mounted")
	}
	// Detaching lets another program's plugin keep its socket open.
	if err := unix.Unmount(dir, unix.MNT_DETACH); err != nil {
		return fmt.Errorf("unmount %s: %w", dir, err)
	}
	return nil
}

// Disposable runs f on a thread that ends with it, so that nothing else ever
// runs in the namespaces that f enters.
func Disposable(f func() error) error {
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != os.Getpid() {
			done <- f()
			return
		}
		// The main thread cannot end, and /proc/self describes it. Holding it
		// makes the second try land on another.
		defer runtime.UnlockOSThread()
		done <- Disposable(f)
	}()
	return <-done
}

package mounter

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/driver/fuse/share"
)

// targetInVolume returns the node's side of a directory in one of the pod's volumes, sealed.
func (m *mounter) targetInVolume(point file, path string) (target, error) {
	name, err := nameInVolume(point.mount, path)
	if err != nil {
		return target{}, err
	}
	rootPath, err := m.hostSide(point.mount)
	if err != nil {
		return target{}, err
	}
	root, err := unix.Open(rootPath, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return target{}, fmt.Errorf("open the volume: %w", err)
	}
	dir, err := openSame(root, name, point.fd)
	if err != nil {
		return target{}, err
	}
	if share.Sealed(dir) {
		err = checkMode(dir, m.User)
	} else if err = checkAccess(point.fd, m.User); err == nil {
		err = files.PathError("seal", name, share.Seal(dir))
	}
	if err != nil {
		return target{}, err
	}
	// Only now is its name sure to stay.
	dir, err = openSame(root, name, point.fd)
	return target{fd: dir, path: path, hostPath: filepath.Join(rootPath, name)}, err
}

// nameInVolume returns the name, in the volume's root, of the directory at path.
func nameInVolume(volume *mountinfo.Info, path string) (string, error) {
	name := filepath.Join(volume.Root, strings.TrimPrefix(path, volume.Mountpoint))[1:]
	switch {
	case name == "" || strings.Contains(name, "/"):
		return "", fmt.Errorf("a shared mount must be on a directory in its volume's root, such as %s", filepath.Join(volume.Mountpoint, share.Premade))
	case !slices.Contains(strings.Split(volume.Options, ","), "rw"):
		return "", errors.New("the volume is read-only in this container")
	case !strings.Contains(volume.Optional, "master:") && !strings.Contains(volume.Optional, "shared:"):
		return "", errors.New("this container would not see the mount; give its volumeMount mountPropagation: HostToContainer")
	}
	return name, share.CheckName(name)
}

// hostSide returns where the kubelet has the volume for the caller's pod.
func (m *mounter) hostSide(volume *mountinfo.Info) (string, error) {
	volumes, err := filepath.EvalSymlinks(filepath.Join(m.PodsDir, m.Container.Pod, "volumes"))
	if err != nil {
		return "", errNotThePods
	}
	found, err := mountinfo.GetMounts(func(host *mountinfo.Info) (skip, stop bool) {
		match := host.Major == volume.Major && host.Minor == volume.Minor && host.Root == "/" && files.Within(host.Mountpoint, volumes)
		return !match, match
	})
	if len(found) == 0 {
		return "", errors.Join(errNotThePods, err)
	}
	return found[0].Mountpoint, nil
}

var errNotThePods = errors.New("the volume is not this pod's")

// openSame opens the directory of that name, if it is the one that the caller has open.
func openSame(root int, name string, callers int) (int, error) {
	dir, err := share.OpenDir(root, name)
	if errors.Is(err, unix.EXDEV) {
		return -1, errMounted
	} else if err != nil {
		return -1, fmt.Errorf("open it as a directory: %w", err)
	}
	var ours, theirs unix.Stat_t
	if err := errors.Join(unix.Fstat(dir, &ours), unix.Fstat(callers, &theirs)); err != nil {
		return -1, err
	}
	if ours.Dev != theirs.Dev || ours.Ino != theirs.Ino {
		return -1, errors.New("it was renamed meanwhile")
	}
	return dir, nil
}

package cri

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// ociDevice is a node that the runtime makes in a container.
type ociDevice struct {
	Path, Type   string
	Major, Minor uint32
	FileMode     *uint32
	UID, GID     int
}

// bindDevices makes nodes in dir for the devices that a container is given outside /dev, where
// one that the runtime made would lie on a nodev mount. It takes them out of the
// specification, and returns the mounts that stand for them.
func bindDevices(spec ociSpec, dir string) (mounts []object, err error) {
	var linux object
	var devices, kept []json.RawMessage
	if err := json.Unmarshal(spec.fields["linux"], &linux); err != nil || linux["devices"] == nil {
		return nil, err
	}
	if err := json.Unmarshal(linux["devices"], &devices); err != nil {
		return nil, err
	}
	for i, text := range devices {
		var device ociDevice
		if err := json.Unmarshal(text, &device); err != nil {
			return nil, err
		}
		if strings.HasPrefix(filepath.Clean(device.Path), "/dev/") || device.Type != "b" && device.Type != "c" {
			kept = append(kept, text)
			continue
		}
		mount, err := device.bindFrom(filepath.Join(dir, strconv.Itoa(i)))
		if err != nil {
			return nil, fmt.Errorf("make the node for %s: %w", device.Path, err)
		}
		mounts = append(mounts, mount)
	}
	if linux["devices"], err = json.Marshal(kept); err != nil {
		return nil, err
	}
	spec.fields["linux"], err = json.Marshal(linux)
	return mounts, err
}

func (d ociDevice) bindFrom(node string) (mount object, err error) {
	kind, mode := uint32(unix.S_IFCHR), uint32(0o666)
	if d.Type == "b" {
		kind = unix.S_IFBLK
	}
	if d.FileMode != nil {
		mode = *d.FileMode & 0o777
	}
	err = errors.Join(
		os.MkdirAll(filepath.Dir(node), 0o700), os.RemoveAll(node),
		unix.Mknod(node, kind, int(unix.Mkdev(d.Major, d.Minor))), os.Chown(node, d.UID, d.GID), unix.Chmod(node, mode),
	)
	if err != nil {
		return nil, err
	}
	mount = object{"type": json.RawMessage(`"bind"`), "options": json.RawMessage(`["bind","rprivate","nosuid","dev"]`)}
	if mount["source"], err = json.Marshal(node); err == nil {
		mount["destination"], err = json.Marshal(d.Path)
	}
	return mount, err
}

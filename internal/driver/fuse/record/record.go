// Package record keeps a file for each mount that the agent has made, so that a new agent knows them too.
// None is synced: a power cut that loses one takes its mount as well.
package record

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/driver/fuse/caller"
	"berth.io/berth/internal/host/fusectl"
)

// Mount is written before its filesystem is attached, and is removed once that or the container has gone.
type Mount struct {
	Container  caller.Container   `json:"container"`
	Connection fusectl.Connection `json:"connection"`
	// Serial is the connection's.
	Serial uint64 `json:"serial"`
	// PIDNamespace is the agent's, in which the container's processes can be seen.
	PIDNamespace string `json:"pidNamespace"`
	// Type is the filesystem's, such as fuse.rclone.
	Type string `json:"type"`
	// UID and GID are the owner's.
	UID uint32 `json:"uid"`
	GID uint32 `json:"gid"`
	// Path is where the container asked for it.
	Path string `json:"path"`
	// HostPath is set for a mount that is made in a volume, on the node's side.
	HostPath string `json:"hostPath,omitempty"`
}

// Is says whether an entry of a mount table is of this filesystem, as far as it can show.
func (m Mount) Is(entry *mountinfo.Info) bool {
	return fusectl.Of(entry) == m.Connection && entry.FSType == m.Type && strings.Contains(entry.VFSOptions, fmt.Sprintf("user_id=%d,", m.UID))
}

// IsOnHost says whether the filesystem is at HostPath. It asks nothing of the daemon.
func (m Mount) IsOnHost() bool {
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, m.HostPath, unix.AT_SYMLINK_NOFOLLOW|unix.AT_STATX_DONT_SYNC, 0, &stat)
	return err == nil && stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 && fusectl.ByDevice(stat.Dev_major, stat.Dev_minor) == m.Connection
}

// Dir holds the records of a node.
type Dir string

func (d Dir) file(m Mount) string {
	return filepath.Join(string(d), strings.Join([]string{m.Container.Pod, m.Container.Name, m.Container.Run, m.Connection.String()}, "_")+".json")
}

// All returns every record that can be read.
func (d Dir) All() ([]Mount, error) { return d.read("") }

// OfPod is All for one pod.
func (d Dir) OfPod(uid string) ([]Mount, error) { return d.read(uid + "_") }

func (d Dir) read(prefix string) (all []Mount, _ error) {
	names, err := files.Names(string(d))
	for _, name := range names {
		if !strings.HasPrefix(name, prefix) || !strings.HasSuffix(name, ".json") {
			continue
		}
		// One that has gone since, or that a power cut has torn, stands for no mount.
		if m, err := files.ReadJSON[Mount](filepath.Join(string(d), name)); err == nil {
			all = append(all, m)
		}
	}
	return all, files.IgnoreMissing(err)
}

// Save records a filesystem that exists, in place of any earlier one that had its connection's number.
func (d Dir) Save(m Mount) error {
	names, err := files.Names(string(d))
	for _, name := range names {
		if strings.HasSuffix(name, "_"+m.Connection.String()+".json") {
			err = errors.Join(err, files.Remove(filepath.Join(string(d), name)))
		}
	}
	if err != nil {
		return err
	}
	data, err := json.Marshal(m)
	if err != nil {
		return err
	}
	draft := filepath.Join(string(d), m.Connection.String()+".new")
	if err := os.WriteFile(draft, data, 0o600); err != nil {
		return err
	}
	return os.Rename(draft, d.file(m))
}

// Has says whether the record still stands.
func (d Dir) Has(m Mount) bool { return files.Exists(d.file(m)) }

// Remove forgets a mount.
func (d Dir) Remove(m Mount) error { return files.Remove(d.file(m)) }

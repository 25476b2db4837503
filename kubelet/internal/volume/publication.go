package volume

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/kubelet/internal/mounts"
)

const (
	recordVersion = 1

	// The files beside a claim's mount point. None is synced: a power cut that
	// loses one takes the mounts that it describes too.
	recordFile = "vol_data.json"
	draftFile  = recordFile + ".new"
	// publishedFile holds the ID of the boot in which the driver last published.
	publishedFile = "published"
	// groupedFile exists once fsGroup has been applied to that mount.
	groupedFile = "grouped"
	// scratchDir is where a bind mount gets its options.
	scratchDir = "scratch"
)

// volumeID is a volume's identity, whichever PersistentVolume names it.
type volumeID struct {
	Driver string `json:"driverName"`
	Handle string `json:"volumeHandle"`
}

// record is written before a driver is first called for a pod's claim, and
// removed after the last call, so it covers whatever the driver may have done.
type record struct {
	Version int `json:"version"`
	volumeID
	Claim    string `json:"claimName"`
	Block    bool   `json:"block,omitempty"`
	Staged   bool   `json:"staged,omitempty"`
	ReadOnly bool   `json:"readOnly,omitempty"`
	// SetGroup says that applying fsGroup is the kubelet's job.
	SetGroup bool `json:"setGroup,omitempty"`
	// Attached says that a controller attaches the volume to the node, and must be told that it is in use.
	Attached bool `json:"attached,omitempty"`
	// HostPath is set for a hostPath volume, of which nothing is mounted.
	HostPath *corev1.HostPathVolumeSource `json:"hostPath,omitempty"`
	// Bytes is the size that the node has given the volume. RefusedBytes is one that its driver will not give it while it is in use.
	Bytes        int64 `json:"bytes,omitempty"`
	RefusedBytes int64 `json:"refusedBytes,omitempty"`
}

// publication is one pod's use of one PersistentVolume.
type publication struct {
	record
	kubeletDir string
	pod        types.UID
	// name is the PersistentVolume's.
	name string
	// damage is why the record could not be read.
	damage error
}

// publications returns what the pod's directory says of its claims.
func (m *Manager) publications(uid types.UID) ([]publication, error) {
	names, err := subdirectories(filepath.Join(m.PodDir(uid), claimsDir))
	found := make([]publication, len(names))
	for i, name := range names {
		found[i] = publication{kubeletDir: m.config.KubeletDir, pod: uid, name: name}
		found[i].record, found[i].damage = readRecord(found[i].file(recordFile))
	}
	builtin, failure := m.builtinPublications(publication{kubeletDir: m.config.KubeletDir, pod: uid})
	return append(found, builtin...), errors.Join(err, failure)
}

var errOtherVersion = errors.New("another version of berth, or another kubelet, wrote it")

func readRecord(path string) (record, error) {
	r, err := files.ReadJSON[record](path)
	if err == nil && r.Version != recordVersion {
		return record{}, fmt.Errorf("read %s: %w", path, errOtherVersion)
	}
	return r, err
}

// begin records the publication as not yet made.
func (p publication) begin() error {
	if err := errors.Join(os.MkdirAll(p.dir(), 0o750), p.forgetProgress()); err != nil {
		return err
	}
	return p.save()
}

func (p publication) save() error {
	data, err := json.Marshal(p.record)
	if err != nil {
		return err
	}
	if err := os.WriteFile(p.file(draftFile), data, 0o600); err != nil {
		return err
	}
	return os.Rename(p.file(draftFile), p.file(recordFile))
}

func (p publication) forgetProgress() error {
	return files.Remove(p.file(publishedFile), p.file(groupedFile))
}

// dir holds the record. A builtin volume is mounted where a CSI volume has that.
func (p publication) dir() string {
	if p.builtin() {
		return p.inPod(recordsDir)
	}
	return p.inPod(volumesDir)
}

// inPod returns the volume's path in one of the pod's directories.
func (p publication) inPod(dir string) string {
	plugin := csiPlugin
	if p.builtin() {
		plugin = pluginName(p.Driver)
	}
	return filepath.Join(p.kubeletDir, podsDir, string(p.pod), dir, plugin, p.name)
}

func (p publication) file(name string) string { return filepath.Join(p.dir(), name) }

// target is where the driver publishes the volume. It always lies in the kubelet's directory.
func (p publication) target() string {
	switch {
	case p.builtin() && p.Block:
		return p.deviceLink()
	case p.builtin():
		return p.inPod(volumesDir)
	case p.Block:
		return filepath.Join(p.kubeletDir, blockDir, "publish", p.name, string(p.pod))
	}
	return p.file("mount")
}

// path is what a container gets of the volume.
func (p publication) path() string {
	switch {
	case p.HostPath != nil:
		return p.HostPath.Path
	case p.Block:
		return p.deviceLink()
	}
	return p.target()
}

// deviceLink points at a block volume's device.
func (p publication) deviceLink() string { return p.inPod(devicesDir) }

// stagingPath is empty for a driver that does not stage.
func (p publication) stagingPath() string {
	switch {
	case !p.Staged:
		return ""
	case p.builtin():
		return filepath.Join(p.kubeletDir, localStagingDir, p.name)
	case p.Block:
		return filepath.Join(p.kubeletDir, blockDir, "staging", p.name)
	}
	return filepath.Join(p.kubeletDir, stagingDir, p.Driver, fmt.Sprintf("%x", sha256.Sum256([]byte(p.Handle))), "globalmount")
}

// present reports whether the target is a mount or a device, as the case needs.
func (p publication) present() (bool, error) {
	if p.HostPath != nil {
		return true, nil
	}
	if !p.Block {
		return mounts.IsMounted(p.target())
	}
	info, err := os.Stat(p.target())
	return err == nil && info.Mode().Type() == fs.ModeDevice, files.IgnoreMissing(err)
}

// mayBePresent is present for a record too damaged to say which kind it is.
func (p publication) mayBePresent() bool {
	for _, p.Block = range []bool{false, true} {
		if present, err := p.present(); present || err != nil {
			return true
		}
	}
	return false
}

// published reports whether the driver has finished publishing in this boot,
// and its work is still there. A device node from an earlier boot, or from before
// its disk was unplugged, may now be another disk.
func (m *Manager) published(p publication) (bool, error) {
	now, err := m.publishStamp(p)
	if err != nil {
		return false, err
	}
	then, err := os.ReadFile(p.file(publishedFile))
	if err != nil || !bytes.Equal(then, now) {
		return false, files.IgnoreMissing(err)
	}
	return p.present()
}

func (m *Manager) markPublished(p publication) error {
	now, err := m.publishStamp(p)
	if err != nil {
		return err
	}
	return os.WriteFile(p.file(publishedFile), now, 0o600)
}

// publishStamp names this boot and, for a raw volume, the attachment of the disk that its node now leads to.
func (m *Manager) publishStamp(p publication) ([]byte, error) {
	boot, err := m.bootID()
	var node unix.Stat_t
	if err != nil || !p.Block || unix.Stat(p.target(), &node) != nil {
		return boot, err
	}
	dir := fmt.Sprintf("/sys/dev/block/%d:%d/", unix.Major(node.Rdev), unix.Minor(node.Rdev))
	// A partition's disk has the number. Linux before 5.15 has none.
	for _, file := range []string{"diskseq", "../diskseq"} {
		if attachment, err := os.ReadFile(dir + file); err == nil {
			return slices.Concat(boot, attachment), nil
		}
	}
	return boot, nil
}

// needsGroup reports whether fsGroup has yet to be applied in full.
func (p publication) needsGroup() bool { return p.SetGroup && !files.Exists(p.file(groupedFile)) }

// publicationOf returns the pod's publication of claim, or nil.
func (m *Manager) publicationOf(uid types.UID, claim string) (*publication, error) {
	all, err := m.publications(uid)
	for i := range all {
		if all[i].Claim == claim {
			return &all[i], err
		}
	}
	return nil, err
}

// otherUsers returns the other publications of p's volume, whose lock must be held.
func (m *Manager) otherUsers(p publication) (users []publication, err error) {
	uids, err := m.Pods()
	if err != nil {
		return nil, err
	}
	for _, uid := range uids {
		all, err := m.publications(uid)
		if err != nil {
			return nil, err
		}
		for _, other := range all {
			if other.damage != nil && !p.builtin() && other.name == p.name && other.mayBePresent() {
				other.record = p.record
			}
			if other.volumeID == p.volumeID && other.dir() != p.dir() {
				users = append(users, other)
			}
		}
	}
	return users, nil
}

// recoverRecord makes the record of a publication again from the PersistentVolume after which its
// directory is named, so that a damaged file keeps no pod from ending and no volume mounted.
func (m *Manager) recoverRecord(ctx context.Context, p publication) (publication, error) {
	pv, err := m.config.Objects.PersistentVolume(ctx, p.name)
	if err == nil && pv.Spec.CSI == nil {
		err = fmt.Errorf("PersistentVolume %s is not a CSI volume", p.name)
	}
	if err != nil {
		return p, fmt.Errorf("%w, and it cannot be made again (%w): unmount %s by hand", p.damage, err, p.target())
	}
	p.damage, p.record = nil, record{
		Version: recordVersion, volumeID: volumeID{Driver: pv.Spec.CSI.Driver, Handle: pv.Spec.CSI.VolumeHandle},
		Block: ptr.Deref(pv.Spec.VolumeMode, "") == corev1.PersistentVolumeBlock, Staged: true,
	}
	// The Node goes on listing it as in use, which does no harm if it was never attached.
	p.Attached = m.config.ControlPlane != nil
	if _, err := os.Lstat(p.stagingPath()); err != nil {
		p.Staged = false
	}
	// The record must outlast the mount, or a release that fails halfway would leave the volume staged.
	return p, p.begin()
}

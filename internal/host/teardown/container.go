package teardown

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/sys/mountinfo"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/fusectl"
)

// Container is one that has been sent SIGKILL, and has not ended.
type Container struct {
	// ID is the runtime's, which names the container's cgroup if it has one.
	ID string
	// PID is that of its first process, in the caller's PID namespace.
	PID int
	// KubeletDir holds the volumes of all pods, and PodDir those of the container's.
	KubeletDir, PodDir string
}

// Stuck is what Free found.
type Stuck struct {
	// Processes names those that wait in the kernel. It is empty if there are none.
	Processes string
	// Freed says, in a few words each, what was done for them.
	Freed []string
}

// Free ends the waits that keep a container's processes from dying. It thaws the
// pod's volumes, but those that another pod has only if evenShared. It aborts the
// FUSE filesystems that the container itself serves.
func (c Container) Free(evenShared bool) (stuck Stuck, failures error) {
	outside := processes()
	own := c.own(outside)
	outside = slices.DeleteFunc(outside, func(p process) bool { return slices.Contains(own, p) })
	var names []string
	var theirs table
	for _, p := range own {
		if task := p.blockedTask(); task != "" {
			names, theirs = append(names, p.String()), append(theirs, tableOf(task)...)
		}
	}
	stuck.Processes = units.List(names, mostNamed)
	ours, err := ownTable()
	if err != nil {
		return stuck, err
	}
	seen := map[superblock]bool{}
	for _, m := range theirs {
		if seen[superblockOf(m)] {
			continue
		}
		seen[superblockOf(m)] = true
		if c.thaw(ours, ours.of(superblockOf(m)), evenShared) {
			stuck.Freed = append(stuck.Freed, "thawed "+m.Mountpoint)
		}
		if !fusectl.IsFUSE(m) || !c.inVolumes(ours, m) || slices.ContainsFunc(outside, func(p process) bool { return p.mayServe(m) }) {
			continue
		}
		aborted, err := abortIfWaiting(m)
		if failures = errors.Join(failures, err); aborted {
			stuck.Freed = append(stuck.Freed, "aborted the FUSE connection of "+m.Mountpoint)
		}
	}
	return stuck, failures
}

// own picks the container's processes: those in its cgroup. Only a container
// that has none is sure to have a PID namespace to itself.
func (c Container) own(all []process) []process {
	where := func(match func(process) bool) []process {
		return slices.DeleteFunc(slices.Clone(all), func(p process) bool { return !match(p) })
	}
	if own := where(func(p process) bool { return strings.Contains(files.Text(string(p), "cgroup"), c.ID) }); len(own) > 0 {
		return own
	}
	namespace := process("/proc/" + strconv.Itoa(c.PID)).link("ns/pid")
	if namespace == "" || namespace == process("/proc/self").link("ns/pid") {
		return nil
	}
	return where(func(p process) bool { return p.link("ns/pid") == namespace })
}

// blockedTask returns the directory of a thread that no signal can wake, if there is one.
func (p process) blockedTask() string {
	for _, id := range p.entries("task") {
		task := string(p) + "/task/" + id
		if status, _ := os.ReadFile(task + "/status"); strings.Contains(string(status), "\nState:\tD") {
			return task
		}
	}
	return ""
}

// thaw is given the mounts of one filesystem. It leaves the machine's own alone.
func (c Container) thaw(t, mounts table, evenShared bool) bool {
	whole := mounts.where(func(m *mountinfo.Info) bool { return onDisk(m) && inside(m.Mountpoint, c.KubeletDir+"/plugins") })
	if len(whole) == 0 {
		return false
	}
	shared := slices.ContainsFunc(mounts, func(m *mountinfo.Info) bool {
		return inside(m.Mountpoint, c.KubeletDir+"/pods") && !inside(m.Mountpoint, c.PodDir)
	})
	uncovered := slices.IndexFunc(whole, func(m *mountinfo.Info) bool { return !t.covered(m) })
	return uncovered >= 0 && (evenShared || !shared) && thaw(whole[uncovered], whole[uncovered].Mountpoint)
}

// inVolumes says whether the node sees a filesystem only inside volumes, if at all.
// One that is the machine's, or is itself some driver's volume, is mounted elsewhere too.
func (c Container) inVolumes(t table, filesystem *mountinfo.Info) bool {
	return !slices.ContainsFunc(t.of(superblockOf(filesystem)), func(m *mountinfo.Info) bool {
		parent := t.parent(m)
		return !inside(m.Mountpoint, filepath.Join(c.PodDir, "volumes", "kubernetes.io~empty-dir")) &&
			!inside(m.Mountpoint, filepath.Join(c.PodDir, "volume-subpaths")) &&
			(parent == nil || !inside(parent.Mountpoint, c.KubeletDir+"/pods") && !inside(parent.Mountpoint, c.KubeletDir+"/plugins"))
	})
}

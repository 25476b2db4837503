package volume

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/files"
)

const (
	// Under the kubelet's directory.
	podsDir         = "pods"
	stagingDir      = "plugins/kubernetes.io/csi"
	blockDir        = stagingDir + "/volumeDevices"
	localStagingDir = "plugins/" + localDriver + "/mounts"

	// Under a pod's directory.
	volumesDir  = "volumes"
	devicesDir  = "volumeDevices"
	recordsDir  = "plugins"
	subPathsDir = "volume-subpaths"
	csiPlugin   = "kubernetes.io~csi"
	claimsDir   = volumesDir + "/" + csiPlugin
)

// Filesystem is a claim that is mounted for a pod.
type Filesystem struct {
	Volume, Claim string
	Stat          unix.Statfs_t
}

// Filesystems measures the pod's claims that are mounted now, but for those that do not answer.
func (m *Manager) Filesystems(pod *corev1.Pod) (mounted []Filesystem) {
	all, _ := m.publications(pod.UID) // What cannot be read is not listed.
	for _, p := range all {
		if present, _ := p.present(); !present || p.Block || p.damage != nil || p.HostPath != nil || p.Claim == "" {
			continue
		}
		for i := range pod.Spec.Volumes {
			if v := &pod.Spec.Volumes[i]; claimName(pod, v) == p.Claim && !isInline(v) {
				if stat, err := m.statfs(question{path: p.target()}, measurePatience); err == nil {
					mounted = append(mounted, Filesystem{v.Name, p.Claim, stat})
				}
			}
		}
	}
	return mounted
}

// ClaimPaths returns, by the claim's name, the mount point or device node of each that the pod has now, and that answers.
func (m *Manager) ClaimPaths(pod types.UID) map[string]string {
	paths := map[string]string{}
	all, _ := m.publications(pod) // What cannot be read is not listed.
	for _, p := range all {
		if present, _ := p.present(); !present || p.damage != nil {
			continue
		}
		if m.checkAnswers(pod, p.path()) == nil {
			paths[p.Claim] = p.path()
		}
	}
	return paths
}

// EmptyDirs returns the paths of the pod's emptyDirs of one medium, by volume. They need not exist.
func (m *Manager) EmptyDirs(pod *corev1.Pod, medium corev1.StorageMedium) map[string]string {
	paths := map[string]string{}
	for i := range pod.Spec.Volumes {
		if v := &pod.Spec.Volumes[i]; v.EmptyDir != nil && v.EmptyDir.Medium == medium {
			if dir, err := m.localDir(pod, v); err == nil {
				paths[v.Name] = dir.path
			}
		}
	}
	return paths
}

// checkName refuses a name that is not exactly one element of a path.
func checkName(what, name string) error {
	if name == "" || name == "." || name == ".." || strings.ContainsAny(name, "/\x00") {
		return fmt.Errorf("%s %q cannot name a directory", what, name)
	}
	return nil
}

// subdirectories takes a missing dir for an empty one.
func subdirectories(dir string) (names []string, err error) {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.IsDir() {
			names = append(names, entry.Name())
		}
	}
	return names, files.IgnoreMissing(err)
}

package volume

import (
	"fmt"
	"os"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/files"
)

const (
	// Under the kubelet's directory.
	podsDir    = "pods"
	stagingDir = "plugins/kubernetes.io/csi"
	blockDir   = stagingDir + "/volumeDevices"

	// Under a pod's directory.
	volumesDir  = "volumes"
	claimsDir   = volumesDir + "/kubernetes.io~csi"
	devicesDir  = "volumeDevices/kubernetes.io~csi"
	subPathsDir = "volume-subpaths"
)

// Filesystem is a claim that is mounted for a pod.
type Filesystem struct{ Volume, Claim, Path string }

// Filesystems lists the pod's claims that are mounted now.
func (m *Manager) Filesystems(pod *corev1.Pod) (mounted []Filesystem) {
	all, _ := m.publications(pod.UID) // What cannot be read is not listed.
	for _, p := range all {
		if present, _ := p.present(); !present || p.Block || p.damage != nil {
			continue
		}
		for i := range pod.Spec.Volumes {
			if v := &pod.Spec.Volumes[i]; claimName(pod, v) == p.Claim && v.CSI == nil {
				mounted = append(mounted, Filesystem{v.Name, p.Claim, p.target()})
			}
		}
	}
	return mounted
}

// ClaimPaths returns, by the claim's name, the mount point or device node of each that the pod has now.
func (m *Manager) ClaimPaths(pod types.UID) map[string]string {
	paths := map[string]string{}
	all, _ := m.publications(pod) // What cannot be read is not listed.
	for _, p := range all {
		if present, _ := p.present(); present && p.damage == nil {
			paths[p.Claim] = p.target()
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

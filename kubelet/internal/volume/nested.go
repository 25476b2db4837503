package volume

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// MakeMountPoints makes the directories on which a container's mounts are to lie inside its
// ConfigMaps, Secrets and the like. Those are read-only by then, so runc could not.
func (m *Manager) MakeMountPoints(pod *corev1.Pod, all []*runtimeapi.Mount) error {
	for i := range pod.Spec.Volumes {
		dir, err := m.localDir(pod, &pod.Spec.Volumes[i])
		if err != nil || !dir.projected {
			continue
		}
		for _, outer := range slices.DeleteFunc(slices.Clone(all), func(m *runtimeapi.Mount) bool { return m.HostPath != dir.path }) {
			if err := makeMountPoints(outer, all); err != nil {
				return fmt.Errorf("volume %q: %w", pod.Spec.Volumes[i].Name, err)
			}
		}
	}
	return nil
}

func makeMountPoints(outer *runtimeapi.Mount, all []*runtimeapi.Mount) error {
	for _, inner := range all {
		below, nested := strings.CutPrefix(filepath.Clean(inner.ContainerPath), outer.ContainerPath+"/")
		if !nested {
			continue
		}
		if info, err := os.Stat(inner.HostPath); err == nil && !info.IsDir() {
			continue
		}
		if err := makeDirsIn(outer.HostPath, below); err != nil {
			return fmt.Errorf("make the mount point for %s: %w", inner.ContainerPath, err)
		}
	}
	return nil
}

// makeDirsIn follows no link out of dir, and ignores the umask.
func makeDirsIn(dir, below string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	path := ""
	for name := range strings.SplitSeq(below, "/") {
		path = filepath.Join(path, name)
		if err = root.Mkdir(path, 0o755); err == nil {
			err = root.Chmod(path, 0o755)
		}
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	return nil
}

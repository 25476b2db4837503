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
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/base/files"
)

func checkHostPath(field, path string) error {
	if !filepath.IsAbs(path) || slices.Contains(strings.Split(path, "/"), "..") {
		return fmt.Errorf("%s %q must be absolute, and not contain '..'", field, path)
	}
	return nil
}

// setUpHostPath checks that the path is of its type, and makes it if the type says so.
func (m *Manager) setUpHostPath(pod types.UID, source *corev1.HostPathVolumeSource) error {
	return m.attempt(question{pod, source.Path}, func() error { return makeHostPath(source) })
}

func makeHostPath(source *corev1.HostPathVolumeSource) error {
	path, kind := source.Path, ptr.Deref(source.Type, corev1.HostPathUnset)
	if err := checkHostPath("hostPath", path); err != nil || kind == corev1.HostPathUnset {
		return err
	}
	want, known := map[corev1.HostPathType]fs.FileMode{
		corev1.HostPathDirectoryOrCreate: fs.ModeDir,
		corev1.HostPathDirectory:         fs.ModeDir,
		corev1.HostPathFileOrCreate:      0,
		corev1.HostPathFile:              0,
		corev1.HostPathSocket:            fs.ModeSocket,
		corev1.HostPathCharDev:           fs.ModeDevice | fs.ModeCharDevice,
		corev1.HostPathBlockDev:          fs.ModeDevice,
	}[kind]
	if !known {
		return fmt.Errorf("hostPath.type %q is not supported", kind)
	}
	info, err := os.Stat(path)
	switch missing := errors.Is(err, fs.ErrNotExist); {
	case missing && kind == corev1.HostPathDirectoryOrCreate:
		return files.MakeDirs(path, 0o755)
	case missing && kind == corev1.HostPathFileOrCreate:
		file, err := os.OpenFile(path, os.O_CREATE, 0o644)
		if err != nil {
			return err
		}
		return errors.Join(file.Chmod(0o644), file.Close()) // Our umask is not the pod's concern.
	case err != nil:
		return fmt.Errorf("hostPath of type %s: %w", kind, err)
	case info.Mode().Type() != want:
		return fmt.Errorf("hostPath %s is not a %s", path, strings.TrimSuffix(string(kind), "OrCreate"))
	}
	return nil
}

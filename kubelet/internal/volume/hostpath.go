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
	"k8s.io/utils/ptr"
)

func setUpHostPath(source *corev1.HostPathVolumeSource) error {
	path, kind := source.Path, ptr.Deref(source.Type, corev1.HostPathUnset)
	if !filepath.IsAbs(path) || slices.Contains(strings.Split(path, "/"), "..") {
		return fmt.Errorf("hostPath %q must be absolute, and not contain '..'", path)
	}
	if kind == corev1.HostPathUnset {
		return nil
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
		return os.MkdirAll(path, 0o755)
	case missing && kind == corev1.HostPathFileOrCreate:
		file, err := os.OpenFile(path, os.O_CREATE, 0o644)
		if err != nil {
			return err
		}
		return file.Close()
	case err != nil:
		return fmt.Errorf("hostPath of type %s: %w", kind, err)
	case info.Mode().Type() != want:
		return fmt.Errorf("hostPath %s is not a %s", path, strings.TrimSuffix(string(kind), "OrCreate"))
	}
	return nil
}

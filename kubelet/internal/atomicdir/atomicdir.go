// Package atomicdir replaces a directory's files all at once, in the layout
// that programs written for Kubernetes watch:
//
//	..2026_01_02_15_04_05.123/key   one version of the files
//	..data -> ..2026_01_02_15_04_05.123
//	key -> ..data/key
//
// It never syncs: each Write compares what is there, and so repairs whatever a
// power cut left.
package atomicdir

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"berth.io/berth/kubelet/internal/mounts"
)

const (
	dataLink = "..data"
	nextLink = "..data_tmp"
)

// File is a file's content and permissions.
type File struct {
	Data []byte
	Mode fs.FileMode
}

// Written reports whether dir holds a version of its files.
func Written(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, dataLink))
	return err == nil
}

// Write makes dir hold exactly files, which are keyed by relative path. If group
// is set, they belong to it and it may read them. A path that would leave dir is
// refused before anything changes. Calls for one dir must not overlap.
func Write(dir string, files map[string]File, group *int64) error {
	wanted := make(map[string]File, len(files))
	for path, file := range files {
		clean := filepath.Clean(path)
		if !filepath.IsLocal(path) || clean == "." || strings.HasPrefix(clean, "..") || slices.Contains(strings.Split(path, "/"), "..") {
			return fmt.Errorf("path %q must be relative, and neither contain nor start with '..'", path)
		}
		file.Mode &= fs.ModePerm
		if group != nil {
			file.Mode |= 0o440
		}
		wanted[clean] = file
	}
	version, err := os.Readlink(filepath.Join(dir, dataLink))
	if err != nil || !holds(filepath.Join(dir, version), wanted) {
		if version, err = publish(dir, wanted, group); err != nil {
			return err
		}
	}
	return relink(dir, version, wanted)
}

// holds reports whether version has these files and no others.
func holds(version string, files map[string]File) bool {
	differs := errors.New("differs")
	matched := 0
	err := filepath.WalkDir(version, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		want, wanted := files[strings.TrimPrefix(path, version+"/")]
		if info, err := entry.Info(); err != nil || !wanted || info.Mode() != want.Mode {
			return differs
		}
		if data, err := os.ReadFile(path); err != nil || !bytes.Equal(data, want.Data) {
			return differs
		}
		matched++
		return nil
	})
	return err == nil && matched == len(files)
}

// publish writes a new version, and points the data link at it.
func publish(dir string, files map[string]File, group *int64) (version string, err error) {
	path, err := os.MkdirTemp(dir, time.Now().UTC().Format("..2006_01_02_15_04_05."))
	if err != nil {
		return "", err
	}
	version, next := filepath.Base(path), filepath.Join(dir, nextLink)
	if err = errors.Join(fill(path, files, group), mounts.RemoveAll(next)); err == nil {
		err = os.Symlink(version, next)
	}
	if err == nil {
		err = os.Rename(next, filepath.Join(dir, dataLink))
	}
	if err != nil {
		return "", errors.Join(err, mounts.RemoveAll(path))
	}
	return version, nil
}

func fill(version string, files map[string]File, group *int64) error {
	dirMode := fs.FileMode(0o755)
	if group != nil {
		dirMode |= fs.ModeSetgid
	}
	modes := map[string]fs.FileMode{".": dirMode}
	for name, file := range files {
		path := filepath.Join(version, name)
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			return err
		}
		if err := os.WriteFile(path, file.Data, 0o600); err != nil {
			return err
		}
		modes[name] = file.Mode
		for parent := filepath.Dir(name); parent != "."; parent = filepath.Dir(parent) {
			modes[parent] = dirMode
		}
	}
	for name, mode := range modes {
		path := filepath.Join(version, name)
		if group != nil {
			if err := os.Lchown(path, -1, int(*group)); err != nil {
				return err
			}
		}
		if err := os.Chmod(path, mode); err != nil {
			return err
		}
	}
	return nil
}

// relink gives each top-level name its link, and removes other links and
// versions. Anything else is a mount point that the runtime made, and stays.
func relink(dir, version string, files map[string]File) error {
	missing := map[string]bool{}
	for path := range files {
		top, _, _ := strings.Cut(path, "/")
		missing[top] = true
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	var stale []string
	for _, entry := range entries {
		switch name := entry.Name(); {
		case missing[name]:
			delete(missing, name)
		case name == dataLink || name == version:
		case strings.HasPrefix(name, "..") || entry.Type() == fs.ModeSymlink:
			stale = append(stale, name)
		}
	}
	for name := range missing {
		err = errors.Join(err, os.Symlink(filepath.Join(dataLink, name), filepath.Join(dir, name)))
	}
	for _, name := range stale {
		err = errors.Join(err, mounts.RemoveAll(filepath.Join(dir, name)))
	}
	return err
}

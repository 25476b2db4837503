// Package manifestfile reads manifests from files and directories, and follows them as
// they change. It never acts on what they hold.
package manifestfile

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/model/manifest"
)

// ErrBeingWritten means that a process has a file open for writing.
var ErrBeingWritten = errors.New("is still being written")

// Read reads files, directories and, for "-", stdin. Its error is a *manifest.Error, with the problems of every file.
func Read(paths []string, stdin io.Reader) (*manifest.Set, error) {
	var r manifest.Reader
	for _, path := range paths {
		if path == "-" {
			r.Read("stdin", stdin)
			continue
		}
		files, err := expand(path)
		if err != nil {
			r.Unreadable(path, err)
		}
		for _, name := range files {
			if file, err := os.Open(name); err != nil {
				r.Unreadable(name, err)
			} else {
				r.Read(name, file)
				file.Close()
			}
		}
	}
	return r.Result()
}

// ReadWhole is Read for one absolute path, and fails with ErrBeingWritten if a file may have been read halfway through a save.
func ReadWhole(path string) (*manifest.Set, error) {
	files, _ := expand(path) // Read reports it.
	before := slices.IndexFunc(files, beingWritten)
	set, err := Read([]string{path}, nil)
	if i := max(before, slices.IndexFunc(files, beingWritten)); i >= 0 {
		return nil, fmt.Errorf("%s %w", files[i], ErrBeingWritten)
	}
	return set, err
}

func expand(path string) ([]string, error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return []string{path}, nil
	}
	return List(path)
}

// List returns a directory's .yaml, .yml and .json files that are not hidden. It enters no subdirectory.
func List(dir string) (paths []string, err error) {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		name, path := entry.Name(), filepath.Join(dir, entry.Name())
		if strings.HasPrefix(name, ".") || !slices.Contains([]string{".yaml", ".yml", ".json"}, strings.ToLower(filepath.Ext(name))) {
			continue
		}
		if info, err := os.Stat(path); err != nil || info.Mode().IsRegular() {
			paths = append(paths, path)
		}
	}
	return paths, err
}

// beingWritten asks the kernel for a read lease, which it refuses while any process
// has the file open for writing.
func beingWritten(path string) bool {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return false
	}
	defer file.Close()
	_, err = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK)
	return errors.Is(err, unix.EAGAIN)
}

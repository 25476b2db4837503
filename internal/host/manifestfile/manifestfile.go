// Package manifestfile reads manifests from files and directories, and follows them as
// they change. It never acts on what they hold.
package manifestfile

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/fswatch"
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

const (
	// settle is how long a directory must be quiet before it is read.
	settle = 200 * time.Millisecond
	// Absence is how long an object must be missing before it is deleted. An editor
	// that saves by renaming takes far less.
	Absence = 5 * time.Second
)

// Watch calls look at once, after each change of the file or directory at an absolute
// path, and at every resync, until ctx ends. While look reports that it has something
// to wait for, that is every second.
func Watch(ctx context.Context, path string, resync time.Duration, look func() (settled bool)) error {
	watcher, err := fswatch.New()
	if err != nil {
		return err
	}
	defer watcher.Close()
	var done <-chan struct{} // The first look comes even if ctx has ended.
	for due := time.After(0); ; {
		select {
		case <-done:
			return nil
		case <-watcher.Changed():
			due = time.After(settle)
		case <-due:
			pause := resync
			if watched := watcher.Follow(fswatch.Literal(path), filepath.Join(fswatch.Literal(path), "*")) == nil; !look() || !watched {
				pause = time.Second
			}
			due, done = time.After(pause), ctx.Done()
		}
	}
}

// Package files has the small things that package os leaves out. Nothing in it syncs.
package files

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
)

// IgnoreMissing returns err, unless it says that a file does not exist.
func IgnoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// PathError gives the error of a system call, which may be nil, its operation and path.
func PathError(op, path string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: path, Err: err}
}

// Remove removes files and empty directories in order, and stops at the first that stays. A missing one is no error.
func Remove(paths ...string) error {
	for _, path := range paths {
		if err := IgnoreMissing(os.Remove(path)); err != nil {
			return err
		}
	}
	return nil
}

// Exists reports whether anything can be seen at a path, even a dangling link.
func Exists(path ...string) bool {
	_, err := os.Lstat(filepath.Join(path...))
	return err == nil
}

// Text returns a small file, such as a sysfs attribute, without its last newline. It is empty if the file cannot be read.
func Text(path ...string) string {
	data, _ := os.ReadFile(filepath.Join(path...))
	return strings.TrimSuffix(string(data), "\n")
}

// ReadJSON decodes a file. Its error names the path.
func ReadJSON[T any](path string) (value T, _ error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return value, err
	}
	if err := json.Unmarshal(data, &value); err != nil {
		return *new(T), fmt.Errorf("read %s: %w", path, err)
	}
	return value, nil
}

// Names returns the names in a directory, sorted. With an error, it returns those that it could read.
func Names(dir string) (names []string, _ error) {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	return names, err
}

// Within reports whether path is dir or lies below it. It goes by their text alone.
func Within(path, dir string) bool {
	return strings.HasPrefix(path+"/", strings.TrimSuffix(dir, "/")+"/")
}

// ByDescriptor names an open file for the calls that take only a path.
func ByDescriptor(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// ReadAt returns exactly that many bytes of a file or device, from an offset.
func ReadAt(path string, offset int64, length int) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	data := make([]byte, length)
	_, err = f.ReadAt(data, offset)
	return data, err
}

// MakeDirs is os.MkdirAll that gives dir that very mode, whatever the umask. Parents that it makes
// get 0755, and directories that are there keep their modes.
func MakeDirs(dir string, mode fs.FileMode) error {
	err := os.Mkdir(dir, mode)
	if parent := filepath.Dir(filepath.Clean(dir)); errors.Is(err, fs.ErrNotExist) && parent != dir {
		if err = MakeDirs(parent, 0o755); err == nil {
			err = os.Mkdir(dir, mode)
		}
	}
	if err == nil {
		return os.Chmod(dir, mode)
	}
	if info, missing := os.Stat(dir); missing == nil && info.IsDir() {
		return nil
	}
	return err
}

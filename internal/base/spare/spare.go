// Package spare keeps a second copy beside a file whose content cannot be made again.
// The copy is read only while the file is damaged, and never brings back one that was removed.
package spare

import (
	"errors"
	"io/fs"
	"os"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/files"
)

// Path returns where the copy of the file at path lies.
func Path(path string) string { return path + ".spare" }

// Write durably replaces a file that only root can read, and then its copy. A copy
// that cannot be written is removed, since an old one would be worse than none.
func Write(path string, data []byte) error {
	if err := durable.WriteFile(path, data, 0o600); err != nil {
		return err
	}
	if durable.WriteFile(Path(path), data, 0o600) != nil {
		return files.Remove(Path(path))
	}
	return nil
}

// Remove removes a file and its copy, if they exist.
func Remove(path string) error { return files.Remove(Path(path), path) }

// Read returns the file's content, or its copy's if check refuses that. If it refuses both, the error is the file's.
func Read(path string, check func([]byte) error) ([]byte, error) {
	data, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, err
	} else if err == nil {
		err = check(data)
	}
	if err == nil {
		return data, nil
	}
	if data, failure := os.ReadFile(Path(path)); failure == nil && check(data) == nil {
		return data, nil
	}
	return nil, err
}

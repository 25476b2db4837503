package file

import (
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/storage/ledger"
)

const (
	markerVersion = 1
	// No volume's name starts with a dot.
	markerFile  = ".berth-pool"
	consentFile = ".berth-adopt"
)

// Marker says which root has a pool's directory.
type Marker struct {
	Version int `json:"berthPool"`
	// ID tells the directory from any other that has had its path. It outlasts a change of root.
	ID       string `json:"id"`
	RootID   string `json:"rootID"`
	RootPath string `json:"rootPath"`
	// Node and Boot say where that root last ran.
	Node string `json:"node,omitempty"`
	Boot string `json:"boot,omitempty"`
}

// MarkerPath returns the path of a directory's Marker.
func MarkerPath(directory string) string { return filepath.Join(directory, markerFile) }

// ConsentPath returns the file that an operator makes to have a directory used as it is.
func ConsentPath(directory string) string { return filepath.Join(directory, consentFile) }

// ReadMarker fails with fs.ErrNotExist, ledger.ErrCorrupt or ledger.ErrNewer, among other errors.
func ReadMarker(directory string) (m Marker, _ error) {
	text, err := readSmall(MarkerPath(directory))
	if err != nil {
		return m, err
	}
	if err := ledger.Decode(MarkerPath(directory), text, &m, &m.Version, func() error {
		if m.ID == "" || m.RootID == "" || !filepath.IsAbs(m.RootPath) {
			return errors.New("it names no root")
		}
		return nil
	}); err != nil {
		return Marker{}, err
	}
	return m, nil
}

// WriteMarker does nothing if the directory has that Marker already.
func WriteMarker(directory string, m Marker) error {
	m.Version = markerVersion
	if old, err := ReadMarker(directory); err == nil && old == m {
		return nil
	}
	text, err := json.MarshalIndent(m, "", "  ")
	if err != nil {
		return err
	}
	return durable.WriteFile(MarkerPath(directory), append(text, '\n'), 0o600)
}

func readSmall(path string) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, maxLabelBytes))
}

// LockDirectory keeps other roots from marking a directory until the file is closed.
// It is held only briefly, since it also keeps the filesystem from being unmounted.
func LockDirectory(directory string) (*os.File, error) {
	f, err := os.Open(directory)
	if err != nil {
		return nil, err
	}
	for {
		// Some network filesystems lock no directories.
		if err := unix.Flock(int(f.Fd()), unix.LOCK_EX); !errors.Is(err, unix.EINTR) {
			return f, nil
		}
	}
}

// ImagePath returns the path of a volume's backing file.
func ImagePath(v ledger.Volume) string { return path(v, imageSuffix) }

// HoldsImages says whether there is any volume's backing file in a directory.
func HoldsImages(directory string) bool {
	entries, _ := os.ReadDir(directory) // What cannot be seen does not count.
	return slices.ContainsFunc(entries, func(entry fs.DirEntry) bool {
		name := Backs(entry.Name())
		return name != "" && exists(filepath.Join(directory, name+labelSuffix))
	})
}

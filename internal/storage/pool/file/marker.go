package file

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/storage/ledger"
)

const (
	markerVersion = 1
	// No volume's name starts with a dot.
	markerFile  = ".berth-pool"
	consentFile = ".berth-adopt"
)

// poolMarker says which root has a pool's directory.
type poolMarker struct {
	Version int `json:"berthPool"`
	// ID tells the directory from any other that has had its path. It outlasts a change of root.
	ID       string `json:"id"`
	RootID   string `json:"rootID"`
	RootPath string `json:"rootPath"`
	// Node and Boot say where that root last ran.
	Node string `json:"node,omitempty"`
	Boot string `json:"boot,omitempty"`
}

// markerPath returns the path of a directory's marker.
func markerPath(directory string) string { return filepath.Join(directory, markerFile) }

// consentPath returns the file that an operator makes to have a directory used as it is.
func consentPath(directory string) string { return filepath.Join(directory, consentFile) }

// readMarker fails with fs.ErrNotExist, ledger.ErrCorrupt or ledger.ErrNewer, among other errors.
func readMarker(directory string) (m poolMarker, _ error) {
	text, err := readSmall(markerPath(directory))
	if err != nil {
		return m, err
	}
	if err := ledger.Decode(markerPath(directory), text, &m, &m.Version, func() error {
		if m.ID == "" || m.RootID == "" || !filepath.IsAbs(m.RootPath) {
			return errors.New("it names no root")
		}
		return nil
	}); err != nil {
		return poolMarker{}, err
	}
	return m, nil
}

// storeMarker does nothing if the directory has that marker already.
func storeMarker(directory string, m poolMarker) error {
	m.Version = markerVersion
	if old, err := readMarker(directory); err == nil && old == m {
		return nil
	}
	return writeJSON(markerPath(directory), m)
}

func readSmall(path string) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return io.ReadAll(io.LimitReader(f, maxLabelBytes))
}

// lockDirectory keeps other roots from marking a directory until the file is closed.
// It is held only briefly, since it also keeps the filesystem from being unmounted.
func lockDirectory(directory string) (*os.File, error) {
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

// imagePath returns the path of a volume's backing file.
func imagePath(v ledger.Volume) string { return path(v, imageSuffix) }

// holdsImages says whether there is any volume's backing file in a directory.
func holdsImages(directory string) bool {
	entries, _ := os.ReadDir(directory) // What cannot be seen does not count.
	return slices.ContainsFunc(entries, func(entry fs.DirEntry) bool {
		name := backs(entry.Name())
		return name != "" && exists(filepath.Join(directory, name+labelSuffix))
	})
}

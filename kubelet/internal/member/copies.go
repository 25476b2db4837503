package member

import (
	"encoding/json"
	"errors"
	"io/fs"
	"log/slog"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/files"
)

// The kinds of copies. Each is a directory.
const (
	nodeKind        = "nodes"
	podKind         = "pods"
	configMapKind   = "configmaps"
	secretKind      = "secrets"
	claimKind       = "persistentvolumeclaims"
	volumeKind      = "persistentvolumes"
	driverKind      = "csidrivers"
	deviceClaimKind = "resourceclaims"
	runtimeKind     = "runtimeclasses"
	servicesKind    = "services"
	tokenKind       = "tokens"
)

// reference names a copy. A pod's, and its tokens', lie under its UID as if that were a namespace.
type reference struct{ kind, namespace, name string }

// copies keeps objects as files that only root can read. Null stands for an
// object that is known not to exist.
type copies struct {
	dir string
	log *slog.Logger
	// warned says that a failure has been logged since a copy was last written.
	warned atomic.Bool

	mu sync.Mutex
	// versions spares the disk a copy that it has, by path.
	versions map[string]string
}

func (c *copies) path(r reference) string {
	return filepath.Join(c.dir, r.kind, "_"+url.PathEscape(r.namespace), url.PathEscape(r.name))
}

// put stores value, unless the last one stored had that version. An empty version always differs.
func put[T any](c *copies, r reference, version string, value T) error {
	path := c.path(r)
	c.mu.Lock()
	defer c.mu.Unlock()
	if version != "" && c.versions[path] == version {
		return nil
	}
	data, err := json.Marshal(value)
	if err == nil {
		err = os.MkdirAll(filepath.Dir(path), 0o700)
	}
	if err == nil {
		err = durable.WriteFile(path, data, 0o600)
	}
	if err == nil {
		c.versions[path] = version
		c.warned.Store(false)
	}
	return err
}

// warn is all that follows a failure, so that a full disk stops no pod that has the server.
func (c *copies) warn(err error) {
	if err != nil && !c.warned.Swap(true) {
		c.log.Warn("cannot keep the copies with which pods start while the API server is away", "error", err)
	}
}

func get[T any](c *copies, r reference) (T, error) { return files.ReadJSON[T](c.path(r)) }

// files returns the paths of a kind's copies, with any that were left half written.
func (c *copies) files(kind string) (paths []string, err error) {
	err = filepath.WalkDir(filepath.Join(c.dir, kind), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			paths = append(paths, path)
		}
		return err
	})
	if errors.Is(err, fs.ErrNotExist) && len(paths) == 0 {
		return nil, nil
	}
	return paths, err
}

func halfWritten(path string) bool { return strings.HasPrefix(filepath.Base(path), ".") }

// sweep removes the copies that are not needed, but for those of the Node and of CSIDrivers.
// A pod's tokens are kept or removed together.
func (c *copies) sweep(needed map[reference]bool) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	keep := map[string]bool{}
	for r := range needed {
		keep[c.path(r)] = true
	}
	kinds, failure := os.ReadDir(c.dir)
	for _, kind := range kinds {
		if kind.Name() == nodeKind || kind.Name() == driverKind {
			continue
		}
		paths, err := c.files(kind.Name())
		failure = errors.Join(failure, err)
		for _, path := range paths {
			if !keep[path] && (kind.Name() != tokenKind || !keep[filepath.Dir(path)]) {
				delete(c.versions, path)
				failure = errors.Join(failure, os.Remove(path))
				_ = os.Remove(filepath.Dir(path)) // It goes with its last file.
			}
		}
	}
	return failure
}

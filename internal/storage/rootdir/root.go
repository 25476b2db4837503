// Package rootdir knows the directory in which a node keeps its state: where its files are,
// which root it is, and whether it has been moved, copied or restored. It touches no disk.
package rootdir

import (
	"cmp"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/storage/ledger"
)

// Default is the root of a node that names none.
const Default = "/var/lib/berth"

// HostRoot is the machine's / for an agent in a container that shares its processes.
const HostRoot = "/proc/1/root"

// Arrival is how a root came to be where it is since berth last ran on it.
type Arrival string

// The arrivals. A root that is new, or is where it was, has none.
const (
	// Moved means that the same files have another path.
	Moved Arrival = "Moved"
	// Restored means that its files are copies, and that no original was found. A
	// move to another filesystem looks the same. A backup that was written over
	// the root's own files may go unnoticed.
	Restored Arrival = "Restored"
	// Copied means that another root is still at the path that this one had.
	Copied Arrival = "Copied"
)

// Ref names a root. The ID is empty for one that has no identity yet.
type Ref struct {
	ID   string `json:"id,omitempty"`
	Path string `json:"path"`
}

// Root is a root's identity. A copy gets an ID of its own, and any other keeps the one that it had.
type Root struct {
	Ref
	// Arrival is stored until a start has recorded all that follows from it.
	Arrival Arrival `json:"arrival,omitempty"`
	// FormerPaths are those that the root has had, the latest last.
	FormerPaths []string `json:"formerPaths,omitempty"`
	// Stale is how many of the latest FormerPaths the stored state may still name.
	Stale int `json:"stale,omitempty"`
	// CopyOf is the root that this one began as a copy of.
	CopyOf Ref `json:"copyOf,omitzero"`
	// Stamp is that of the lock file, which berth never replaces.
	Stamp durable.Stamp `json:"stamp,omitzero"`
}

type storedRoot struct {
	Version int `json:"version"`
	Root
}

// Find returns a path by which the root can be reached, or "" if it is gone or
// is the one at own. A root whose identity cannot be read counts as the one meant.
func (r Ref) Find(own string) string {
	if r.Path == "" || r.Path == own {
		return ""
	}
	for _, path := range []string{r.Path, HostRoot + r.Path} {
		there := At(path)
		if _, err := os.Stat(there.File("lock")); err != nil || SameFile(there.File(""), At(own).File("")) {
			continue
		}
		if stored, err := there.Load(); err != nil || r.ID == "" || stored.ID == r.ID {
			return path
		}
	}
	return ""
}

// isCopy says whether a file is older than its inode, as cp -a, tar and rsync leave a copy.
func isCopy(path string) bool {
	info, err := os.Stat(path)
	return err == nil && StampOf(path).Born > info.ModTime().UnixNano()
}

// Identify finds out which root this is, and how it came here. It writes nothing. For one
// that has no identity, infer returns the path at which it was last used.
func Identify(path string, infer func(Root) string) (Root, error) {
	here := At(path)
	root, err := here.Load()
	stamp := StampOf(here.File("lock"))
	replaced := root.Stamp != stamp
	switch {
	case errors.Is(err, ledger.ErrCorrupt), errors.Is(err, fs.ErrNotExist):
		root = Root{Ref: Ref{Path: infer(here)}}
		replaced = isCopy(here.LedgerPath())
	case err != nil:
		return root, err
	}
	was := root.Ref
	switch {
	case was.Find(path) != "":
		root.ID, root.Arrival, root.CopyOf = "", Copied, was
	case root.Arrival == Copied:
	case replaced:
		root.Arrival = Restored
	case was.Path != path && root.Arrival == "":
		root.Arrival = Moved
	}
	if was.Path != path {
		root.FormerPaths, root.Stale = append(root.FormerPaths, was.Path), root.Stale+1
	}
	root.ID, root.Path, root.Stamp = cmp.Or(root.ID, rand.Text()), path, stamp
	return root, nil
}

// Load returns the identity that is stored at the root's path.
func (r Root) Load() (Root, error) {
	var stored storedRoot
	if err := ledger.ReadFile(r.IdentityPath(), &stored, &stored.Version, func() error {
		if stored.ID == "" || !filepath.IsAbs(stored.Path) || stored.Stale < 0 || stored.Stale > len(stored.FormerPaths) {
			return errors.New("it is not a root's identity")
		}
		return nil
	}); err != nil {
		return Root{}, err
	}
	return stored.Root, nil
}

// Save stores the identity.
func (r Root) Save() error { return ledger.WriteFile(r.IdentityPath(), storedRoot{ledger.Version, r}) }

// Settled returns the identity as it is stored once its arrival is complete.
func (r Root) Settled() Root {
	r.Arrival, r.Stale = "", 0
	return r
}

// Within returns path relative to directory, if it is that or lies under it.
func Within(directory, path string) (relative string, ok bool) {
	relative, err := filepath.Rel(directory, path)
	return relative, err == nil && filepath.IsLocal(relative)
}

// Follow returns where a path under one of the former paths is now. It can be repeated.
func (r Root) Follow(former []string, path string) string {
	for _, old := range slices.Backward(former) {
		_, nested := Within(old, r.Path)
		if _, here := Within(r.Path, path); nested && here {
			continue
		}
		if relative, ok := Within(old, path); ok {
			return filepath.Join(r.Path, relative)
		}
	}
	return path
}

// Relocate returns where a path that the ledger or pools.json names is now.
func (r Root) Relocate(path string) string {
	return r.Follow(r.FormerPaths[len(r.FormerPaths)-r.Stale:], path)
}

// RelocateState makes the paths in a ledger follow the root.
func (r Root) RelocateState(state ledger.State) {
	for v := range state.Volumes.All() {
		v.Directory = r.Relocate(v.Directory)
		state.Volumes.Put(v)
	}
	for id, d := range state.Disks {
		d.PodDirectory = r.Relocate(d.PodDirectory)
		state.Disks[id] = d
	}
}

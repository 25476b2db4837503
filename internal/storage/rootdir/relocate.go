package rootdir

import (
	"path/filepath"
	"slices"

	"berth.io/berth/internal/storage/ledger"
)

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

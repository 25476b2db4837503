package file

import (
	"maps"
	"os"
	"path/filepath"
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/rootdir"
)

// Relocate returns those of a control plane's Pools whose directories lie under
// a former path of the root, with their present ones. It changes nothing.
func Relocate(root rootdir.Root, pools []*v1alpha1.Pool) (moved []*v1alpha1.Pool) {
	stored, _ := pool.Load(root) // If they are lost, every Pool follows the root.
	inForce := directoriesOf(stored, ledger.State{})
	for _, p := range pools {
		// One that is in force at a former path was put there since.
		if p.Spec.File == nil || inForce[filepath.Clean(p.Spec.File.Directory)] == p.Name {
			continue
		}
		if now := root.Follow(root.FormerPaths, p.Spec.File.Directory); now != p.Spec.File.Directory {
			p = p.DeepCopy()
			p.Spec.File.Directory = now
			moved = append(moved, p)
		}
	}
	return moved
}

// FormerPath returns the path at which a root with no identity was last used,
// going by the paths that it stores. If they do not tell, that is its present one.
func FormerPath(root rootdir.Root) string {
	// What cannot be read gives no hint, and is reported by whoever needs it.
	pools, _ := pool.Load(root)
	state, _ := ledger.Read(root.LedgerPath())
	directories := directoriesOf(pools, state)
	for _, directory := range slices.Sorted(maps.Keys(directories)) {
		if former, found := rootAbove(root.Path, directory, directories[directory]); found && former != root.Path {
			return former
		}
	}
	for _, d := range state.SortedDisks() {
		former := filepath.Dir(filepath.Dir(filepath.Dir(d.PodDirectory)))
		if relative, ok := rootdir.Within(former, d.PodDirectory); ok && d.PodDirectory != "" {
			if _, err := os.Stat(filepath.Join(root.Path, relative)); err == nil {
				return former
			}
		}
	}
	return root.Path
}

// rootAbove returns the parent of a pool's directory that was the root: one that
// is a root with that Pool, or one in whose place this root holds the pool's volumes.
func rootAbove(root, directory, name string) (former string, found bool) {
	for former = directory; former != filepath.Dir(former); former = filepath.Dir(former) {
		theirs, _ := pool.Load(rootdir.At(former))
		if directoriesOf(theirs, ledger.State{})[directory] == name || former == root {
			return former, true
		}
		relative, _ := rootdir.Within(former, directory)
		volumes, _, _ := Discover(filepath.Join(root, relative), ledger.Volumes{})
		if slices.ContainsFunc(volumes, func(v ledger.Volume) bool { return v.Pool == name }) {
			return former, true
		}
	}
	return "", false
}

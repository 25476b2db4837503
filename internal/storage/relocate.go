package storage

import (
	"maps"
	"os"
	"path/filepath"
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/file"
)

// within returns path relative to directory, if it is that or lies under it.
func within(directory, path string) (relative string, ok bool) {
	relative, err := filepath.Rel(directory, path)
	return relative, err == nil && filepath.IsLocal(relative)
}

// follow returns where a path under one of the former paths is now. It can be repeated.
func (r Root) follow(former []string, path string) string {
	for _, old := range slices.Backward(former) {
		_, nested := within(old, r.Path)
		if _, here := within(r.Path, path); nested && here {
			continue
		}
		if relative, ok := within(old, path); ok {
			return filepath.Join(r.Path, relative)
		}
	}
	return path
}

// relocate returns where a path that the ledger or pools.json names is now.
func (r Root) relocate(path string) string {
	return r.follow(r.FormerPaths[len(r.FormerPaths)-r.Stale:], path)
}

func (r Root) relocateState(state ledger.State) {
	for name, v := range state.Volumes {
		v.Directory = r.relocate(v.Directory)
		state.Volumes[name] = v
	}
	for id, d := range state.Disks {
		d.PodDirectory = r.relocate(d.PodDirectory)
		state.Disks[id] = d
	}
}

func (r Root) relocatePools(pools []v1alpha1.Pool) {
	for _, p := range pools {
		if p.Spec.File != nil {
			p.Spec.File.Directory = r.relocate(p.Spec.File.Directory)
		}
	}
}

// RelocatePools returns those of a control plane's Pools whose directories lie
// under a former path of the root, with their present ones. It changes nothing.
func RelocatePools(root string, pools []*v1alpha1.Pool) (moved []*v1alpha1.Pool, _ error) {
	config, err := Config{Root: root}.withDefaults()
	if err == nil {
		config.root, err = identify(config)
	}
	if err != nil {
		return nil, err
	}
	stored, _ := loadPools(config) // If they are lost, every Pool follows the root.
	inForce := directoriesOf(stored, ledger.State{})
	for _, p := range pools {
		// One that is in force at a former path was put there since.
		if p.Spec.File == nil || inForce[filepath.Clean(p.Spec.File.Directory)] == p.Name {
			continue
		}
		if now := config.root.follow(config.root.FormerPaths, p.Spec.File.Directory); now != p.Spec.File.Directory {
			p = p.DeepCopy()
			p.Spec.File.Directory = now
			moved = append(moved, p)
		}
	}
	return moved, nil
}

// inferPath returns the path at which a root with no identity was last used,
// going by the paths that it stores. If they do not tell, that is its present one.
func inferPath(config Config) string {
	// What cannot be read gives no hint, and is reported by whoever needs it.
	pools, _ := loadPools(config)
	state, _ := ledger.Read(config.ledgerPath())
	directories := directoriesOf(pools, state)
	for _, directory := range slices.Sorted(maps.Keys(directories)) {
		if former, found := rootAbove(config.Root, directory, directories[directory]); found && former != config.Root {
			return former
		}
	}
	for _, d := range state.SortedDisks() {
		former := filepath.Dir(filepath.Dir(filepath.Dir(d.PodDirectory)))
		if relative, ok := within(former, d.PodDirectory); ok && d.PodDirectory != "" {
			if _, err := os.Stat(filepath.Join(config.Root, relative)); err == nil {
				return former
			}
		}
	}
	return config.Root
}

// rootAbove returns the parent of a pool's directory that was the root: one that
// is a root with that Pool, or one in whose place this root holds the pool's volumes.
func rootAbove(root, directory, pool string) (former string, found bool) {
	for former = directory; former != filepath.Dir(former); former = filepath.Dir(former) {
		theirs, _ := loadPools(Config{Root: former})
		if directoriesOf(theirs, ledger.State{})[directory] == pool || former == root {
			return former, true
		}
		relative, _ := within(former, directory)
		volumes, _, _ := file.Discover(filepath.Join(root, relative), nil)
		if slices.ContainsFunc(volumes, func(v ledger.Volume) bool { return v.Pool == pool }) {
			return former, true
		}
	}
	return "", false
}

// directoriesOf returns those of file pools and file volumes, each with its pool.
func directoriesOf(pools []v1alpha1.Pool, state ledger.State) map[string]string {
	directories := map[string]string{}
	for _, record := range state.Volumes {
		if record.Kind == placement.File {
			directories[record.Directory] = record.Pool
		}
	}
	for _, p := range pools {
		if p.Spec.File != nil {
			directories[filepath.Clean(p.Spec.File.Directory)] = p.Name
		}
	}
	return directories
}

package pool

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"

	"k8s.io/apimachinery/pkg/api/equality"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/poolspec"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/rootdir"
)

// storedPools is the file of the Pools in force, the oldest first.
type storedPools struct {
	Version int             `json:"version"`
	Pools   []v1alpha1.Pool `json:"pools"`
}

// Merge checks and defaults the Pools that are to replace old. When selectors overlap the
// older Pool wins, and one whose selector changes counts as new, so no edit takes another's disks.
func Merge(state ledger.State, old, wanted []v1alpha1.Pool) ([]v1alpha1.Pool, error) {
	var pools []v1alpha1.Pool
	names, directories, rank := map[string]bool{}, map[string]string{}, map[string]int{}
	for _, given := range wanted {
		p := v1alpha1.Pool{Spec: *given.Spec.DeepCopy()}
		p.Name = given.Name
		poolspec.Default(&p)
		problems := poolspec.Validate(&p)
		rank[p.Name] = len(old)
		if i := slices.IndexFunc(old, func(was v1alpha1.Pool) bool { return was.Name == p.Name }); i >= 0 {
			if inUse(state, p.Name) {
				problems = poolspec.ValidateUpdate(&old[i], &p)
			}
			if equality.Semantic.DeepEqual(old[i].Spec.Disks, p.Spec.Disks) {
				rank[p.Name] = i
			}
		}
		if len(problems) > 0 {
			return nil, fmt.Errorf("%w Pool %q: %w", model.ErrInvalid, p.Name, problems.ToAggregate())
		}
		if names[p.Name] {
			return nil, fmt.Errorf("%w Pool %q: it is given twice", model.ErrInvalid, p.Name)
		}
		if p.Spec.File != nil {
			directory := filepath.Clean(p.Spec.File.Directory)
			if other, taken := directories[directory]; taken {
				return nil, fmt.Errorf("%w Pool %q: spec.file.directory: %s belongs to Pool %q", model.ErrInvalid, p.Name, directory, other)
			}
			directories[directory] = p.Name
		}
		if i := slices.IndexFunc(pools, func(other v1alpha1.Pool) bool { return Borrows(other) != "" && Borrows(other) == Borrows(p) }); i >= 0 {
			return nil, fmt.Errorf("%w Pool %q: spec.lvm.volumeGroup: %s belongs to Pool %q", model.ErrInvalid, p.Name, Borrows(p), pools[i].Name)
		}
		names[p.Name], pools = true, append(pools, p)
	}
	slices.SortStableFunc(pools, func(a, b v1alpha1.Pool) int { return rank[a.Name] - rank[b.Name] })
	return pools, nil
}

// Borrows returns the name of the existing volume group that a Pool uses, or "".
func Borrows(p v1alpha1.Pool) string {
	if p.Spec.LVM == nil {
		return ""
	}
	return p.Spec.LVM.VolumeGroup
}

func inUse(state ledger.State, pool string) bool {
	return slices.ContainsFunc(state.SortedVolumes(), func(v ledger.Volume) bool { return v.Pool == pool }) ||
		slices.ContainsFunc(state.SortedDisks(), func(d ledger.Disk) bool { return d.Pool == pool })
}

// Save stores the Pools in force.
func Save(root rootdir.Root, pools []v1alpha1.Pool) error {
	return ledger.WriteFile(root.PoolsPath(), storedPools{ledger.Version, pools})
}

// Load returns the Pools that were last in force, with directories that have followed the root.
func Load(root rootdir.Root) ([]v1alpha1.Pool, error) {
	var stored storedPools
	switch err := ledger.ReadFile(root.PoolsPath(), &stored, &stored.Version, func() (err error) {
		stored.Pools, err = Merge(ledger.State{}, nil, stored.Pools)
		return err
	}); {
	case errors.Is(err, fs.ErrNotExist):
		return nil, nil
	case err != nil:
		return nil, err
	}
	for _, p := range stored.Pools {
		if p.Spec.File != nil {
			p.Spec.File.Directory = root.Relocate(p.Spec.File.Directory)
		}
	}
	return stored.Pools, nil
}

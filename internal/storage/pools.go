package storage

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"k8s.io/apimachinery/pkg/api/equality"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/poolspec"
	"berth.io/berth/internal/storage/ledger"
)

// storedPools is the file of the Pools in force, the most senior first.
type storedPools struct {
	Version int             `json:"version"`
	Pools   []v1alpha1.Pool `json:"pools"`
}

// SetPools puts these Pools in force, in place of all others, and returns once
// their disks are probed, and have joined their volume groups.
// The caller has applied their node selectors. If any is
// invalid it fails with ErrInvalid, and nothing changes. Volumes and held disks
// stay as they are, whatever becomes of their Pool.
func (c *Core) SetPools(ctx context.Context, pools []v1alpha1.Pool) error {
	if err := c.configure(pools); err != nil {
		return err
	}
	if err := c.probe(nil).wait(ctx); err != nil {
		return err
	}
	c.syncVolumeGroups(ctx, false)
	for _, finding := range c.View().PoolFindings() {
		c.config.Log.Warn(finding.Problem, "subject", finding.Subject)
	}
	return c.mirror(ctx)
}

func (c *Core) configure(wanted []v1alpha1.Pool) error {
	c.configuring.Lock()
	defer c.configuring.Unlock()
	old := c.Pools()
	pools, err := mergePools(c.ledger.State(), old, wanted)
	if err != nil {
		return err
	}
	c.markDirectories(pools, true)
	if err := errors.Join(c.adopt(pools), c.noteAfterUse(pools)); err != nil {
		return err
	}
	if !equality.Semantic.DeepEqual(old, pools) {
		if err := savePools(c.config, pools); err != nil {
			return err
		}
	}
	c.releaseDirectories(pools)
	return c.resurvey(func(survey) (survey, error) { return takeSurvey(c.config.Inventory, pools) })
}

// noteAfterUse gives the disks that pods and claims hold their Pool's present choice, which then outlasts the Pool.
func (c *Core) noteAfterUse(pools []v1alpha1.Pool) error {
	return c.commit(func(state ledger.State) error {
		for _, record := range state.Disks {
			i := slices.IndexFunc(pools, func(p v1alpha1.Pool) bool { return p.Name == record.Pool && p.Spec.Whole != nil })
			if i >= 0 && record.Owner.UID != "" {
				record.AfterUse = cmp.Or(pools[i].Spec.Whole.AfterUse, record.AfterUse)
				state.PutDisk(record)
			}
		}
		return nil
	})
}

// mergePools checks and defaults the Pools that are to replace old. Those whose
// selector is unchanged keep their seniority, so no edit takes another's disks.
func mergePools(state ledger.State, old, wanted []v1alpha1.Pool) ([]v1alpha1.Pool, error) {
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
		if i := slices.IndexFunc(pools, func(other v1alpha1.Pool) bool { return borrows(other) != "" && borrows(other) == borrows(p) }); i >= 0 {
			return nil, fmt.Errorf("%w Pool %q: spec.lvm.volumeGroup: %s belongs to Pool %q", model.ErrInvalid, p.Name, borrows(p), pools[i].Name)
		}
		names[p.Name], pools = true, append(pools, p)
	}
	slices.SortStableFunc(pools, func(a, b v1alpha1.Pool) int { return rank[a.Name] - rank[b.Name] })
	return pools, nil
}

// borrows returns the name of the existing volume group that a Pool uses, or "".
func borrows(p v1alpha1.Pool) string {
	if p.Spec.LVM == nil {
		return ""
	}
	return p.Spec.LVM.VolumeGroup
}

func inUse(state ledger.State, pool string) bool {
	return slices.ContainsFunc(state.SortedVolumes(), func(v ledger.Volume) bool { return v.Pool == pool }) ||
		slices.ContainsFunc(state.SortedDisks(), func(d ledger.Disk) bool { return d.Pool == pool })
}

func savePools(config Config, pools []v1alpha1.Pool) error {
	text, err := json.MarshalIndent(storedPools{ledger.Version, pools}, "", "  ")
	if err != nil {
		return err
	}
	return durable.WriteFile(config.poolsPath(), append(text, '\n'), 0o600)
}

func loadPools(config Config) ([]v1alpha1.Pool, error) {
	text, err := os.ReadFile(config.poolsPath())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	var stored storedPools
	err = json.Unmarshal(text, &stored)
	if stored.Version > ledger.Version {
		return nil, fmt.Errorf("%s was %w", config.poolsPath(), ledger.ErrNewer)
	}
	if err == nil && stored.Version < 1 {
		err = errors.New("it has no version")
	}
	if err == nil {
		stored.Pools, err = mergePools(ledger.State{}, nil, stored.Pools)
	}
	if err != nil {
		return nil, fmt.Errorf("%s is %w: %w", config.poolsPath(), ledger.ErrCorrupt, err)
	}
	config.root.relocatePools(stored.Pools)
	return stored.Pools, nil
}

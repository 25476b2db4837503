package disks

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/poolspec"
	"berth.io/berth/internal/storage/ledger"
)

// Survey is the Pools and the disks that they select. It is shared, so nobody changes it.
type Survey struct {
	Pools    []v1alpha1.Pool
	Snapshot *inventory.Snapshot
	// Selectors names the Pools that select each disk. The first one gets it.
	Selectors map[model.DiskID][]string
}

// TakeSurvey scans the machine. It opens no disk.
func TakeSurvey(inv *inventory.Inventory, pools []v1alpha1.Pool) (Survey, error) {
	snapshot, err := inv.Scan()
	if err != nil {
		return Survey{}, err
	}
	s := Survey{Pools: pools, Snapshot: snapshot, Selectors: map[model.DiskID][]string{}}
	for _, p := range pools {
		if p.Spec.Disks == nil {
			continue
		}
		for _, d := range snapshot.Select(*p.Spec.Disks) {
			if !slices.Contains(s.Selectors[d.ID], p.Name) {
				s.Selectors[d.ID] = append(s.Selectors[d.ID], p.Name)
			}
		}
	}
	return s, nil
}

// Pool returns the Pool of that name, or nil.
func (s Survey) Pool(name string) *v1alpha1.Pool {
	if i := slices.IndexFunc(s.Pools, func(p v1alpha1.Pool) bool { return p.Name == name }); i >= 0 {
		return &s.Pools[i]
	}
	return nil
}

// PoolOf returns the Pool that gets the disk, or nil.
func (s Survey) PoolOf(id model.DiskID) *v1alpha1.Pool {
	if names := s.Selectors[id]; len(names) > 0 {
		return s.Pool(names[0])
	}
	return nil
}

// Failing says why an attached disk is failing, if it is.
func (s Survey) Failing(id model.DiskID) string {
	d, _ := s.Snapshot.Find(id)
	return d.Failing
}

// FailingAmong describes the first of these disks that is failing, if any is.
func (s Survey) FailingAmong(ids []model.DiskID) string {
	for _, id := range ids {
		if reason := s.Failing(id); reason != "" {
			return fmt.Sprintf("its disk %s is failing: %s", id, reason)
		}
	}
	return ""
}

// Opens says whether a Pool gives out whole disks through a door.
func (s Survey) Opens(door v1alpha1.Door, pool string) bool {
	return slices.Contains(poolspec.Doors(s.Pool(pool)), door)
}

// AfterUse is the Pool's present choice, or else the one that the disk was granted under.
func (s Survey) AfterUse(record ledger.Disk) v1alpha1.AfterUse {
	return cmp.Or(poolspec.AfterUse(s.Pool(record.Pool)), record.AfterUse)
}

// waived says whether the disk's Pool accepts data that berth did not write.
func (s Survey) waived(id model.DiskID) bool {
	p := s.PoolOf(id)
	return p != nil && p.Spec.Disks.AllowUnrecognizedData
}

// partOf names the volume or recorded disk that d is only a part or a face of.
func partOf(state ledger.State, d inventory.Disk) string {
	for _, id := range append([]model.DiskID{d.ID}, d.Beneath...) {
		// A loop device's ID ends in the path of its backing file.
		if name, isImage := strings.CutSuffix(path.Base(string(id)), ledger.ImageSuffix); isImage && state.Volumes.Get(name).Directory != "" {
			return "volume " + name
		}
		if _, recorded := state.Disks[id]; recorded && id != d.ID {
			return "disk " + string(id)
		}
	}
	return ""
}

// Unowned says whether the ledger has no claim on the disk, so that it may be probed.
func Unowned(state ledger.State, d inventory.Disk) bool {
	_, recorded := state.Disks[d.ID]
	return !recorded && partOf(state, d) == ""
}

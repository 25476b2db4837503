package disks

import (
	"cmp"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"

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

// Sharing is what a node knows of the disks that other nodes may reach too. Its
// maps are replaced, never changed.
type Sharing struct {
	// Cleared are the disks that the cluster has confirmed no other node to select.
	Cleared sets.Set[model.DiskID]
	// Contested says, for each disk that another node selects, which node does.
	Contested map[model.DiskID]string
	// Borrowable has the disks of existing volume groups that wait to be cleared, with the Pool that names each.
	Borrowable map[model.DiskID]string
}

// Describe says why a disk has not been cleared.
func (s Sharing) Describe(id model.DiskID) (model.DiskState, string) {
	if rival := s.Contested[id]; rival != "" {
		return model.DiskSetAside, rival
	}
	return model.DiskUnknown, "berth's controller has yet to confirm that no other node selects it"
}

// Arbitrate takes the cluster's word on which disks this node's Pools may take, and
// on why they may not take others. A disk that already has a holder keeps it.
func (m *Manager) Arbitrate(cleared sets.Set[model.DiskID], contested map[model.DiskID]string) {
	m.edit(func(v *View) bool {
		same := v.Sharing.Cleared.Equal(cleared) && maps.Equal(v.Sharing.Contested, contested)
		v.Sharing.Cleared, v.Sharing.Contested = cleared.Clone(), maps.Clone(contested)
		return !same
	})
}

// SetBorrowable replaces the disks that wait to be cleared for an existing volume group.
func (m *Manager) SetBorrowable(borrowable map[model.DiskID]string) {
	m.edit(func(v *View) bool {
		same := maps.Equal(v.Sharing.Borrowable, borrowable)
		v.Sharing.Borrowable = borrowable
		return !same
	})
}

// SetAllocated keeps the other doors from the disks that ResourceClaims have been
// allocated and may not hold yet, in place of those that were. Names are short IDs.
func (m *Manager) SetAllocated(names []string) {
	m.edit(func(v *View) bool {
		was := v.allocated
		v.allocated = sets.New(names...)
		return !was.Equal(v.allocated)
	})
}

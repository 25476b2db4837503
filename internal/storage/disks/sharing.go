package disks

import (
	"maps"

	"k8s.io/apimachinery/pkg/util/sets"

	"berth.io/berth/internal/model"
)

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

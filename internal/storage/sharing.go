package storage

import (
	"fmt"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model"
)

// sharing is what a node knows of the disks that other nodes may reach too. Its
// maps are replaced, never changed.
type sharing struct {
	// cleared are the disks that the cluster has confirmed no other node to select.
	cleared sets.Set[model.DiskID]
	// contested says, for each disk that another node selects, which node does.
	contested map[model.DiskID]string
	// borrowable has the disks of existing volume groups that wait to be cleared, with the Pool that names each.
	borrowable map[model.DiskID]string
}

// Arbitrate takes the cluster's word on which disks this node's Pools may take, and
// on why they may not take others. A disk that already has a holder keeps it.
func (c *Core) Arbitrate(cleared sets.Set[model.DiskID], contested map[model.DiskID]string) {
	c.editSharing(func(s *sharing) { s.cleared, s.contested = cleared.Clone(), maps.Clone(contested) })
}

func (c *Core) editSharing(edit func(*sharing)) {
	c.mu.Lock()
	was := c.sharing
	edit(&c.sharing)
	same := was.cleared.Equal(c.sharing.cleared) && maps.Equal(was.contested, c.sharing.contested) && maps.Equal(was.borrowable, c.sharing.borrowable)
	c.mu.Unlock()
	if !same {
		c.announce()
	}
}

// cleared says whether it is certain that no other node selects the disk.
func (v *View) cleared(id model.DiskID) bool {
	return v.sharing.contested[id] == "" && (!v.config.Clustered || v.sharing.cleared.Has(id))
}

func (v *View) describeUncleared(id model.DiskID) (model.DiskState, string) {
	if rival := v.sharing.contested[id]; rival != "" {
		return model.DiskSetAside, rival
	}
	return model.DiskUnknown, "berth's controller has yet to confirm that no other node selects it"
}

// awaitClearance says whether any disk of an existing group is not cleared, and then
// notes that the Pool wants them all. lvm's locks do not reach another machine.
func (v *View) awaitClearance(g lvm2.Group, pool string, e exploration) bool {
	var ids []model.DiskID
	for _, pv := range g.Disks {
		if d, attached := e.disks[pv.Path]; attached {
			ids = append(ids, d.ID)
		}
	}
	if !slices.ContainsFunc(ids, func(id model.DiskID) bool { return !v.cleared(id) }) {
		return false
	}
	for _, id := range ids {
		v.sharing.borrowable[id] = pool
	}
	return true
}

// whyNotBorrowed says what keeps a Pool from the existing group that it has found, or returns "".
func (v *View) whyNotBorrowed(pool string) string {
	for _, d := range v.snapshot.Disks {
		if v.sharing.borrowable[d.ID] == pool && !v.cleared(d.ID) {
			_, reason := v.describeUncleared(d.ID)
			return fmt.Sprintf("its volume group is on %s: %s", d.Path, reason)
		}
	}
	return ""
}

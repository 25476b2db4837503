package storage

import (
	"cmp"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/whole"
)

// Claimable is a disk that the DRA door can give, or has given.
type Claimable struct {
	// Disk has only its ID and size while it is away. Fault then says so.
	inventory.Disk
	Pool string
	// Link leads to the disk while a claim holds it, and never to another.
	Link string
	// Owner and Tenancy are zero unless a claim holds it.
	Owner   model.Owner
	Tenancy model.Tenancy
	Wiping  bool
}

// Claimables lists, by ID, the disks that ResourceClaims hold, and those that they
// could have or could but for a Fault. A disk that another door has is not among them.
func (v *View) Claimables() (all []Claimable) {
	add := func(d inventory.Disk, record ledger.Disk) {
		c := Claimable{Disk: d, Pool: record.Pool, Link: v.config.link(d.ID), Owner: record.Owner, Wiping: record.Content == ledger.Wiping}
		if record.Owner.Named() {
			c.Tenancy = record.Tenancy
		}
		all = append(all, c)
	}
	for _, record := range v.state.Disks {
		if record.Owner.Door == v1alpha1.DoorDRA {
			d, err := whole.Identify(v.snapshot, record)
			if err != nil {
				d = inventory.Disk{ID: record.ID, SizeBytes: record.SizeBytes, NUMANode: model.NoNUMANode, Fault: err.Error()}
			}
			add(d, record)
		}
	}
	v = v.unallocated()
	for _, d := range v.snapshot.Disks {
		if p := v.poolOf(d.ID); p != nil && v.opens(v1alpha1.DoorDRA, p.Name) {
			record := v.record(d.ID)
			if failing := d.Fault != "" && !d.Ambiguous && record.Owner == (model.Owner{}); failing || v.spare(p.Name, d) {
				add(d, record)
			}
		}
	}
	slices.SortFunc(all, func(a, b Claimable) int { return cmp.Compare(a.ID, b.ID) })
	return all
}

// TakenFromClaims returns the short IDs of the disks that the other doors hold or have reserved.
func (v *View) TakenFromClaims() sets.Set[string] {
	taken := sets.New[string]()
	for id, record := range v.state.Disks {
		if record.Owner.Door != "" && record.Owner.Door != v1alpha1.DoorDRA {
			taken.Insert(id.Short())
		}
	}
	return taken
}

// SetAllocated keeps the other doors from the disks that ResourceClaims have been
// allocated and may not hold yet, in place of those that were. Names are short IDs.
func (c *Core) SetAllocated(names []string) {
	allocated := sets.New(names...)
	c.mu.Lock()
	same := c.allocated.Equal(allocated)
	c.allocated = allocated
	c.mu.Unlock()
	if !same {
		c.announce()
	}
}

func (v *View) isAllocated(id model.DiskID) bool {
	return len(v.allocated) > 0 && v.allocated.Has(id.Short())
}

// unallocated is the view of the DRA door, from which no allocation keeps a disk.
func (v *View) unallocated() *View {
	own := *v
	own.allocated = nil
	return &own
}

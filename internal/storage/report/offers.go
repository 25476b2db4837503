package report

import (
	"cmp"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
)

// Offer is a disk that a door lists.
type Offer struct {
	// ID.Short() is its name towards the kubelet. Storage looks for that name in the
	// kubelet's checkpoint.
	ID   model.DiskID
	Pool string
	// Link is the path to give a container. It leads to the disk from its grant
	// until the disk is released, and never to another.
	Link      string
	SizeBytes int64
	// NUMANode is model.NoNUMANode if the disk is near none, or is away.
	NUMANode int
	// Owner is zero unless this door has the disk.
	Owner model.Owner
	// Wiping and Reading each say that a pod which gets it must wait.
	Wiping, Reading bool
}

// Offers lists, by ID, the disks that a door can give, and all that it has given
// or reserved, even if they are away or their Pool is gone. Each is to be listed
// as healthy. A disk that another door has is not among them.
func (v *View) Offers(door v1alpha1.Door) []Offer {
	var offers []Offer
	add := func(record ledger.Disk) {
		offer := Offer{
			ID: record.ID, Pool: record.Pool, Link: v.Root.Link(record.ID), SizeBytes: record.SizeBytes,
			NUMANode: model.NoNUMANode, Owner: record.Owner, Wiping: record.Content == ledger.Wiping,
		}
		if d, err := v.Snapshot.Find(record.ID); err == nil {
			offer.NUMANode, offer.Reading = d.NUMANode, v.ToRead(d)
		}
		offers = append(offers, offer)
	}
	for _, record := range v.State.Disks {
		if record.Owner.Door == door {
			add(record)
		}
	}
	for _, d := range v.Snapshot.Disks {
		if p := v.PoolOf(d.ID); p != nil && v.Opens(door, p.Name) && v.Spare(p.Name, d) && !v.State.Disks[d.ID].Unread {
			add(v.Record(d.ID))
		}
	}
	slices.SortFunc(offers, func(a, b Offer) int { return cmp.Compare(a.ID, b.ID) })
	return offers
}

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
		c := Claimable{Disk: d, Pool: record.Pool, Link: v.Root.Link(d.ID), Owner: record.Owner, Wiping: record.Content == ledger.Wiping}
		if record.Owner.Named() {
			c.Tenancy = record.Tenancy
		}
		all = append(all, c)
	}
	for _, record := range v.State.Disks {
		if record.Owner.Door == v1alpha1.DoorDRA {
			d, err := disks.Identify(v.Snapshot, record)
			if err != nil {
				d = inventory.Disk{ID: record.ID, SizeBytes: record.SizeBytes, NUMANode: model.NoNUMANode, Fault: err.Error()}
			}
			add(d, record)
		}
	}
	own := v.Unallocated()
	for _, d := range v.Snapshot.Disks {
		if p := v.PoolOf(d.ID); p != nil && v.Opens(v1alpha1.DoorDRA, p.Name) {
			record := v.Record(d.ID)
			if failing := d.Fault != "" && !d.Ambiguous && record.Owner == (model.Owner{}); failing || own.Spare(p.Name, d) {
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
	for id, record := range v.State.Disks {
		if record.Owner.Door != "" && record.Owner.Door != v1alpha1.DoorDRA {
			taken.Insert(id.Short())
		}
	}
	return taken
}

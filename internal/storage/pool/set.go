package pool

import (
	"cmp"
	"maps"
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
)

// Set has a node's Backend of each kind.
type Set map[placement.Kind]Backend

// KindOf returns the kind of a Pool's volumes.
func KindOf(p v1alpha1.Pool) placement.Kind {
	switch {
	case p.Spec.File != nil:
		return placement.File
	case p.Spec.LVM != nil:
		return placement.LVM
	}
	return placement.Whole
}

// Of returns the Backend of a recorded volume.
func (s Set) Of(v ledger.Volume) Backend { return s[v.Kind] }

// Look returns the pools as they are in a view of the disks.
func (s Set) Look(view *disks.View) View {
	v := View{View: view, Set: s, Readers: map[placement.Kind]Reader{}}
	for kind, backend := range s {
		v.Readers[kind] = backend.Look(view)
	}
	return v
}

// Now is Look for the present. No commit comes between the ledger's state and what the pools know beside it.
func (s Set) Now(manager *disks.Manager) View {
	for {
		if v := s.Look(manager.View()); v.State.Generation == manager.Ledger.State().Generation {
			return v
		}
	}
}

// View is a node's disks and pools at one moment.
type View struct {
	*disks.View
	Set     Set
	Readers map[placement.Kind]Reader
}

// Of returns the Reader of a recorded volume.
func (v View) Of(record ledger.Volume) Reader { return v.Readers[record.Kind] }

// For returns the Reader of a Pool.
func (v View) For(p v1alpha1.Pool) Reader { return v.Readers[KindOf(p)] }

// All returns every Reader, always in the same order.
func (v View) All() (all []Reader) {
	for _, kind := range slices.Sorted(maps.Keys(v.Readers)) {
		all = append(all, v.Readers[kind])
	}
	return all
}

// Capacity returns what each Pool can still give, by name. Reservations count as taken.
func (v View) Capacity() placement.Node {
	node := placement.Node{ID: v.NodeID}
	for _, p := range v.Pools {
		node.Pools = append(node.Pools, v.For(p).Capacity(p))
	}
	slices.SortFunc(node.Pools, func(a, b placement.Pool) int { return cmp.Compare(a.Name, b.Name) })
	return node
}

package storage

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/poolspec"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/file"
	"berth.io/berth/internal/storage/rootdir"
)

// recall returns the ledger's state. If the ledger is missing, older than the mirror,
// or a copy's or a backup's, it returns the state that should replace it. It writes nothing.
func recall(ctx context.Context, host disks.Host, mirror ledger.Mirror, s disks.Survey) (state ledger.State, rebuilt bool, err error) {
	state, err = ledger.Read(host.Root.LedgerPath())
	lost := errors.Is(err, fs.ErrNotExist)
	if lost {
		state = ledger.NewState()
	} else if err != nil {
		return state, false, err
	}
	host.Root.RelocateState(state)
	owners, err := mirror.Load(ctx)
	copied := inherited(host.Root, state, owners, err)
	unstamped := host.Root.Arrival == rootdir.Restored && !observed(state)
	switch state, rebuilt, err = reconcile(host, s, state, lost, owners, err); {
	case err != nil:
	case copied:
		inherit(&state, host, s)
		rebuilt = true
	case unstamped && len(state.Disks) > 0:
		// Nothing can prove the raw disks of release 0.1.0, so their holders keep them.
		restore(&state, state.Owners())
		rebuilt = true
		fallthrough
	case unstamped:
		suspectAll(host, s, state)
	}
	return state, rebuilt, err
}

// reconcile returns the state that follows from a ledger, which may be lost, and from what loading its mirror gave.
func reconcile(host disks.Host, s disks.Survey, state ledger.State, lost bool, owners ledger.Owners, err error) (_ ledger.State, rebuilt bool, _ error) {
	switch {
	case err == nil && (lost || owners.Generation > state.Generation):
		restore(&state, owners)
		host.Root.RelocateState(state)
		if err := state.Validate(); err != nil {
			return state, false, fmt.Errorf("the mirror of whole disks' owners is %w: %w", ledger.ErrCorrupt, err)
		}
		return state, true, nil
	case errors.Is(err, fs.ErrNotExist) && lost:
		// Pools are stored only once both exist, so on a new root there are none.
		for _, d := range s.Snapshot.Disks {
			if selectors := s.Selectors[d.ID]; len(selectors) > 0 && len(poolspec.Doors(s.PoolOf(d.ID))) > 0 {
				state.PutDisk(ledger.Disk{
					ID: d.ID, Pool: selectors[0], SizeBytes: d.SizeBytes, Content: ledger.Used, Attachment: disks.Attachment(d),
					SetAside: "the ledger and its mirror were both lost, so nothing says whose it is",
				})
			}
		}
		return state, true, nil
	case err != nil && (lost || !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, ledger.ErrCorrupt)):
		return state, false, fmt.Errorf("cannot read the mirror of whole disks' owners: %w", err)
	}
	return state, false, nil
}

// restore replaces all that state says of whole disks. The mirror is written
// before a disk is used, so it proves who holds one. It may lag behind anything
// else, so no wipe or format is taken from it.
func restore(state *ledger.State, owners ledger.Owners) {
	state.Generation = owners.Generation + 1
	for _, d := range state.Disks {
		state.Volumes.Delete(d.Owner.Volume)
	}
	clear(state.Disks)
	file.Revive(*state)
	for _, v := range owners.Volumes {
		if v.Phase == ledger.Ready {
			v.Rebuilt = true
			state.Volumes.Put(v)
		}
	}
	for _, d := range owners.Disks {
		d.Tenancy.Unformatted = false
		d.Member.NeedsZeroing = d.Owner.Group != ""
		_, ready := state.Volumes.Lookup(d.Owner.Volume)
		if d.Content != ledger.Used && (!d.Drained || d.Content != ledger.Blank) || d.Owner.Volume != "" && !ready {
			d.Owner, d.ReservedAt, d.Content = model.Owner{}, 0, ledger.Used
			d.SetAside = "it was changing hands when the ledger was lost"
		}
		state.PutDisk(d)
	}
}

// inherit makes every disk of a root that is a copy or a backup prove itself. Such
// a root knows nothing of what has happened since, so it goes on with no wipe or format.
func inherit(state *ledger.State, host disks.Host, s disks.Survey) {
	seen := maps.Clone(state.Disks)
	restore(state, state.Owners())
	for id, record := range state.Disks {
		if v := state.Volumes.Get(record.Owner.Volume); v.Rollback.To != "" && !v.Rollback.Written {
			v.Rollback.To = ledger.RollbackInDoubt
			state.Volumes.Put(v)
		}
		record.Seen, record.Inherited = seen[id].Seen, true
		state.PutDisk(record)
	}
	for _, d := range suspectAll(host, s, *state) {
		if host.Root.Arrival == rootdir.Copied {
			state.PutDisk(ledger.Disk{
				ID: d.ID, Pool: s.PoolOf(d.ID).Name, SizeBytes: d.SizeBytes, Content: ledger.Blank, Attachment: disks.Attachment(d), Inherited: true,
			})
		}
	}
}

// inherited says whether what a root knows of whole disks comes from a copy or a
// backup. Release 0.1.0 left nothing to tell a backup by.
func inherited(root rootdir.Root, state ledger.State, owners ledger.Owners, mirrorErr error) bool {
	if root.Arrival == rootdir.Copied || owners.Restored {
		return true
	}
	return mirrorErr != nil && root.Arrival == rootdir.Restored && observed(state)
}

// observed says whether the ledger has anything to prove a disk by.
func observed(state ledger.State) bool {
	return slices.ContainsFunc(state.SortedDisks(), func(d ledger.Disk) bool { return d.Seen.Attachment != "" })
}

// suspectAll keeps every selected disk that has no record from any use, until it has been read in full.
func suspectAll(host disks.Host, s disks.Survey, state ledger.State) (suspects []inventory.Disk) {
	for _, d := range s.Snapshot.Disks {
		if _, recorded := state.Disks[d.ID]; !recorded && s.PoolOf(d.ID) != nil {
			host.Inventory.NoteSuspect(d)
			suspects = append(suspects, d)
		}
	}
	return suspects
}

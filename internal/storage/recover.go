package storage

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"syscall"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/file"
	"berth.io/berth/internal/storage/pool/whole"
)

func (c *Core) start(ctx context.Context) error {
	readingsLost := recallReadings(c.config)
	if err := c.arrive(); err != nil {
		return err
	}
	c.diskHealth.diagnoses = recallFailing(c.config)
	pools, err := loadPools(c.config)
	if err != nil && !errors.Is(err, ledger.ErrCorrupt) { // It could not be set aside.
		return err
	}
	if c.survey, err = takeSurvey(c.config.Inventory, pools); err != nil {
		return err
	}
	state, rebuilt, err := recall(ctx, c.config, c.survey)
	if err != nil {
		return err
	}
	if readingsLost {
		suspectAll(c.config, c.survey, state)
	}
	if c.saveReadings(); rebuilt {
		if err := ledger.Create(c.config.ledgerPath(), state); err != nil {
			return err
		}
	}
	if c.ledger, err = ledger.Open(c.config.ledgerPath()); err != nil {
		return err
	}
	if err := c.completeArrival(pools); err != nil {
		return err
	}
	if err := c.config.relocateLinks(); err != nil {
		c.config.Log.Warn("cannot make the kubelet's checkpoint follow the root", "error", err)
	}
	c.stampPods(true)
	c.markDirectories(pools, false)
	// Only a berth that has started can free space. A whole disk waits for the mirror in any case.
	if err := errors.Join(c.adopt(pools), c.mirror(ctx)); errors.Is(err, syscall.ENOSPC) {
		c.config.Log.Warn("the root is full", "error", err)
	} else if err != nil {
		return err
	}
	c.adoptGuards()
	c.situation = c.View().situation()
	c.repairGroups(ctx, c.ledger.State().Groups())
	c.findGroups(ctx)
	if err := ctx.Err(); err != nil {
		return err // A group that was not read would seem to lack its volumes.
	}
	for _, v := range c.ledger.State().SortedVolumes() {
		if err := c.finish(ctx, v); err != nil {
			c.config.Log.Error("cannot finish an interrupted change", "volume", v.Name, "phase", v.Phase, "error", err)
		}
	}
	c.finishRebindings(ctx)
	c.relink()
	if err := c.probe(nil).wait(ctx); err != nil {
		return err
	}
	// Only now do probes say which disks may hold a group. Blank ones wait for Run or SetPools.
	c.finishJoins(ctx)
	c.findGroups(ctx)
	return ctx.Err()
}

func (c *Core) finish(ctx context.Context, v ledger.Volume) error {
	switch {
	case v.Phase == ledger.Reserved && v.Source != "":
		return c.recoverCopy(ctx, v)
	case v.Phase == ledger.Reserved:
		return c.build(ctx, v)
	case v.Phase == ledger.Deleting:
		return c.erase(ctx, v)
	case v.GrowBytes != 0:
		return c.grow(ctx, v)
	case v.Kind == placement.File:
		return c.syncLabel(v)
	}
	return nil
}

// recall returns the ledger's state. If the ledger is missing, older than the mirror,
// or a copy's or a backup's, it returns the state that should replace it. It writes nothing.
func recall(ctx context.Context, config Config, s survey) (state ledger.State, rebuilt bool, err error) {
	state, err = ledger.Read(config.ledgerPath())
	lost := errors.Is(err, fs.ErrNotExist)
	if lost {
		state = ledger.NewState()
	} else if err != nil {
		return state, false, err
	}
	config.root.relocateState(state)
	owners, err := config.Mirror.Load(ctx)
	copied := inherited(config.root, state, owners, err)
	unstamped := config.root.Arrival == Restored && !observed(state)
	switch state, rebuilt, err = reconcile(config, s, state, lost, owners, err); {
	case err != nil:
	case copied:
		inherit(&state, config, s)
		rebuilt = true
	case unstamped && len(state.Disks) > 0:
		// Nothing can prove the raw disks of release 0.1.0, so their holders keep them.
		restore(&state, state.Owners())
		rebuilt = true
		fallthrough
	case unstamped:
		suspectAll(config, s, state)
	}
	return state, rebuilt, err
}

// reconcile returns the state that follows from a ledger, which may be lost, and from what loading its mirror gave.
func reconcile(config Config, s survey, state ledger.State, lost bool, owners ledger.Owners, err error) (_ ledger.State, rebuilt bool, _ error) {
	switch {
	case err == nil && (lost || owners.Generation > state.Generation):
		restore(&state, owners)
		config.root.relocateState(state)
		if err := state.Validate(); err != nil {
			return state, false, fmt.Errorf("the mirror of whole disks' owners is %w: %w", ledger.ErrCorrupt, err)
		}
		return state, true, nil
	case errors.Is(err, fs.ErrNotExist) && lost:
		// Pools are stored only once both exist, so on a new root there are none.
		for _, d := range s.snapshot.Disks {
			if selectors := s.selectors[d.ID]; len(selectors) > 0 && s.poolOf(d.ID).Spec.Whole != nil {
				state.PutDisk(ledger.Disk{
					ID: d.ID, Pool: selectors[0], SizeBytes: d.SizeBytes, Content: ledger.Used, Attachment: whole.Attachment(d),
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
	clear(state.Disks)
	maps.DeleteFunc(state.Volumes, func(_ string, v ledger.Volume) bool { return v.Kind == placement.Whole })
	for name, v := range state.Volumes {
		// An old copy of the ledger says nothing of what has happened since.
		if _, err := (file.Backend{}).Locate(v); v.Kind == placement.File && v.Phase == ledger.Deleting && err == nil {
			v.Phase = ledger.Ready
			state.Volumes[name] = v
		}
	}
	for _, v := range owners.Volumes {
		if v.Phase == ledger.Ready {
			v.Rebuilt = true
			state.Volumes[v.Name] = v
		}
	}
	for _, d := range owners.Disks {
		d.Tenancy.Unformatted = false
		d.Member.NeedsZeroing = d.Owner.Group != ""
		_, ready := state.Volumes[d.Owner.Volume]
		if d.Content != ledger.Used && (!d.Drained || d.Content != ledger.Blank) || d.Owner.Volume != "" && !ready {
			d.Owner, d.ReservedAt, d.Content = model.Owner{}, 0, ledger.Used
			d.SetAside = "it was changing hands when the ledger was lost"
		}
		state.PutDisk(d)
	}
}

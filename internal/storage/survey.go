package storage

import (
	"context"
	"maps"
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/file"
	"berth.io/berth/internal/storage/pool/whole"
)

// survey is the Pools and the disks that they select. It is shared, so nobody changes it.
type survey struct {
	pools    []v1alpha1.Pool
	snapshot *inventory.Snapshot
	// selectors names the Pools that select each disk. The first one gets it.
	selectors map[model.DiskID][]string
}

func newSurvey(snapshot *inventory.Snapshot, pools []v1alpha1.Pool) survey {
	s := survey{pools: pools, snapshot: snapshot, selectors: map[model.DiskID][]string{}}
	for _, p := range pools {
		if p.Spec.Disks == nil {
			continue
		}
		for _, d := range snapshot.Select(*p.Spec.Disks) {
			if !slices.Contains(s.selectors[d.ID], p.Name) {
				s.selectors[d.ID] = append(s.selectors[d.ID], p.Name)
			}
		}
	}
	return s
}

func takeSurvey(inv *inventory.Inventory, pools []v1alpha1.Pool) (survey, error) {
	snapshot, err := inv.Scan()
	if err != nil {
		return survey{}, err
	}
	return newSurvey(snapshot, pools), nil
}

// pool returns the Pool of that name, or nil.
func (s survey) pool(name string) *v1alpha1.Pool {
	if i := slices.IndexFunc(s.pools, func(p v1alpha1.Pool) bool { return p.Name == name }); i >= 0 {
		return &s.pools[i]
	}
	return nil
}

// poolOf returns the Pool that gets the disk, or nil.
func (s survey) poolOf(id model.DiskID) *v1alpha1.Pool {
	if names := s.selectors[id]; len(names) > 0 {
		return s.pool(names[0])
	}
	return nil
}

// partOf names the volume or recorded disk that d is only a part or a face of.
func partOf(state ledger.State, d inventory.Disk) string {
	for _, id := range append([]model.DiskID{d.ID}, d.Beneath...) {
		// A loop device's ID ends in the path of its backing file.
		if v := state.Volumes[file.Backs(string(id))]; v.Kind == placement.File {
			return "volume " + v.Name
		}
		if _, recorded := state.Disks[id]; recorded && id != d.ID {
			return "disk " + string(id)
		}
	}
	return ""
}

// unowned says whether the ledger has no claim on the disk, so that it may be probed.
func unowned(state ledger.State, d inventory.Disk) bool {
	_, recorded := state.Disks[d.ID]
	return !recorded && partOf(state, d) == ""
}

func (c *Core) surveyed() survey {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.survey
}

// resurvey replaces the survey, and forgets the verdicts on disks that have left it.
func (c *Core) resurvey(next func(survey) (survey, error)) error {
	c.surveying.Lock()
	defer c.surveying.Unlock()
	s, err := next(c.surveyed())
	if err != nil {
		return err
	}
	c.mu.Lock()
	c.survey = s
	maps.DeleteFunc(c.verdicts, func(id model.DiskID, _ inventory.Verdict) bool { return len(s.selectors[id]) == 0 })
	c.mu.Unlock()
	c.announce()
	return nil
}

func (c *Core) rescan() error {
	return c.resurvey(func(s survey) (survey, error) { return takeSurvey(c.config.Inventory, s.pools) })
}

// round is closed when a round of probes has ended.
type round chan struct{}

func (r round) wait(ctx context.Context) error {
	select {
	case <-r:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// probe starts probing the selected, unowned disks that are new or stale. With
// a nil stale, all that are not takeable are. Each verdict counts as soon as it is in.
// It also examines the recorded disks that are stale, or have been attached again.
func (c *Core) probe(stale map[model.DiskID]bool) round {
	view, done := c.View(), make(round)
	var due []inventory.Disk
	for _, d := range view.snapshot.Disks {
		_, known := view.verdicts[d.ID]
		again := stale[d.ID] || stale == nil && !view.eligible(d)
		if (!known || again) && view.poolOf(d.ID) != nil && unowned(view.state, d) {
			due = append(due, d)
		}
	}
	for _, d := range view.recorded() {
		if _, err := whole.Identify(view.snapshot, view.state.Disks[d.ID]); whole.Unexamined(err) || stale[d.ID] || stale == nil && err != nil {
			due = append(due, d)
		}
	}
	probe := func(_ int, d inventory.Disk) {
		if c.lookAt(c.life, d); !unowned(c.ledger.State(), d) {
			return
		}
		if release, err := c.diskLocks.Lock(c.life, d.ID); err == nil {
			c.probeLocked(c.life, d)
			release()
		}
	}
	if !c.spawn(func() { inventory.SideBySide(due, probe); close(done) }) {
		close(done)
	}
	return done
}

// probeLocked probes a disk whose lock the caller holds, unless it has an owner by now.
func (c *Core) probeLocked(ctx context.Context, d inventory.Disk) {
	if unowned(c.ledger.State(), d) {
		c.judge(ctx, d)
	}
}

func (c *Core) judge(ctx context.Context, d inventory.Disk) {
	// The disk may have been attached again since it was queued.
	if now, err := c.surveyed().snapshot.Find(d.ID); err == nil {
		d = now
	}
	verdict := c.config.Inventory.Probe(ctx, d)
	if ctx.Err() != nil {
		return
	}
	c.mu.Lock()
	news := c.verdicts[d.ID] != verdict
	c.verdicts[d.ID] = verdict
	c.mu.Unlock()
	if news {
		c.announce()
	}
}

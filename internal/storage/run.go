package storage

import (
	"context"
	"errors"
	"io/fs"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
)

const (
	// settlePeriod is how often Run looks for pods that have gone.
	settlePeriod = 500 * time.Millisecond
	// refillPeriod is how often Run looks for holes in file volumes, which discards cannot make but zeroing may.
	refillPeriod = 500 * time.Millisecond
	// tendPeriod is how often Run looks at the file pools, which others can fill.
	tendPeriod = 5 * time.Second
)

// Run follows disks as they come and go, releases those whose pods have gone,
// resumes wipes and keeps file volumes allocated, until ctx ends. It then returns nil.
func (c *Core) Run(ctx context.Context) error {
	defer c.abandonCopies()
	c.startWipes()
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return c.config.Inventory.Watch(ctx, c.follow) })
	group.Go(func() error { c.watchErrors(ctx); return nil })
	group.Go(func() error { c.watchSMART(ctx); return nil })
	group.Go(func() error { every(ctx, refillPeriod, c.refillAll); return nil })
	group.Go(func() error { return c.watchMounts(ctx) })
	group.Go(func() error { c.keepReading(ctx); return nil })
	group.Go(func() error {
		every(ctx, settlePeriod, func() { c.settle(ctx); c.settleClaims(ctx) })
		return nil
	})
	group.Go(func() error {
		c.keepGroups(ctx)
		return nil
	})
	group.Go(func() error {
		var last []int64
		every(ctx, tendPeriod, func() {
			c.tend(ctx)
			if free := freeBytes(c.Capacity()); !slices.Equal(free, last) {
				last = free
				c.announce()
			}
		})
		return nil
	})
	return group.Wait()
}

func every(ctx context.Context, period time.Duration, do func()) {
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	for ctx.Err() == nil {
		do()
		select {
		case <-ticker.C:
		case <-ctx.Done():
		}
	}
}

// follow scans again, because the update's snapshot may be older than the survey.
func (c *Core) follow(update inventory.Update) {
	if err := c.rescan(); err != nil {
		c.config.Log.Error("cannot scan disks", "error", err)
		return
	}
	c.relink()
	c.probe(update.Stale)
}

func (c *Core) tend(ctx context.Context) {
	c.tendGuards()
	for name := range c.ledger.State().Volumes {
		if release, busy := c.volumeLocks.Try(name); busy == nil {
			c.tendFile(ctx, c.ledger.State().Volumes[name])
			c.keepLimits(c.ledger.State().Volumes[name])
			release()
		}
	}
	c.finishRebindings(ctx)
	// No uevent says that a program has closed a disk which it only read.
	busy := map[model.DiskID]bool{}
	for id, verdict := range c.View().verdicts {
		busy[id] = verdict.Cause == inventory.InUse
	}
	c.probe(busy)
	// A pool's filesystem may be mounted after berth has started.
	if err := c.tendDirectories(); err != nil {
		c.config.Log.Error("cannot record volumes that were found", "error", err)
	}
	c.restoreStateFiles()
	c.resetLoops()
	c.distrustMirror(ctx)
	if err := c.mirror(ctx); err != nil && ctx.Err() == nil {
		c.config.Log.Warn("the mirror is behind the ledger", "error", err)
	}
}

// distrustMirror has the mirror saved again if its file in the root has been lost, damaged or replaced.
func (c *Core) distrustMirror(ctx context.Context) {
	c.mirroring.Lock()
	defer c.mirroring.Unlock()
	if owners, err := DefaultMirror(c.config.Root).Load(ctx); owners.Restored || errors.Is(err, ledger.ErrCorrupt) || errors.Is(err, fs.ErrNotExist) {
		c.mirrored = ledger.Owners{}
	}
}

func freeBytes(capacity placement.Node) (free []int64) {
	for _, p := range capacity.Pools {
		free = append(free, p.FreeBytes())
	}
	return free
}

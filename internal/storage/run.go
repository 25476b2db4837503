package storage

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/pool"
)

// settlePeriod is how often Run looks for pods that have gone.
const settlePeriod = 500 * time.Millisecond

// Run follows disks as they come and go, releases those whose pods have gone, resumes jobs and
// does the pools' upkeep, until ctx ends. It then interrupts the copies, and returns nil.
func (e *Engine) Run(ctx context.Context) error {
	e.Disks.Wipes.Start()
	group, ctx := errgroup.WithContext(ctx)
	start := func(loop func(context.Context)) { group.Go(func() error { loop(ctx); return nil }) }
	start(func(ctx context.Context) { <-ctx.Done(); e.Jobs.Interrupt() })
	group.Go(func() error { return e.config.Inventory.Watch(ctx, e.Disks.Follow) })
	for _, backend := range e.pools {
		group.Go(func() error { return backend.Run(ctx) })
	}
	start(e.keepUdevOff)
	start(e.monitor.WatchErrors)
	start(e.monitor.WatchSMART)
	start(e.Disks.Reads.Run)
	start(func(ctx context.Context) {
		async.Every(ctx, settlePeriod, func() { e.Pods.Settle(ctx); e.Claims.Settle(ctx) })
	})
	start(func(ctx context.Context) {
		var last []int64
		async.Every(ctx, pool.TendPeriod, func() {
			e.tend(ctx)
			if free := freeBytes(e.Capacity()); !slices.Equal(free, last) {
				last = free
				e.ledger.Announce()
			}
		})
	})
	return group.Wait()
}

func (e *Engine) tend(ctx context.Context) {
	e.sweeper.Tend()
	e.Volumes.Tend(ctx)
	e.Volumes.ResumeRollbacks()
	// No uevent says that a program has closed a disk which it only read.
	busy := map[model.DiskID]bool{}
	for id, verdict := range e.Disks.View().Verdicts {
		busy[id] = verdict.Cause == inventory.InUse
	}
	e.Disks.Probe(busy)
	e.tendFiles()
	e.ledger.DistrustMirror(ctx, e.Disks.Root.Mirror())
	if err := e.ledger.SaveMirror(ctx); err != nil && ctx.Err() == nil {
		e.config.Log.Warn("the mirror is behind the ledger", "error", err)
	}
}

// tendFiles takes up the pools' directories that have come back, and writes again the root's own files that have been lost or damaged.
func (e *Engine) tendFiles() {
	e.configuring.Lock()
	defer e.configuring.Unlock()
	if err := e.file.Adopt(e.Pools()); err != nil {
		e.config.Log.Error("cannot record volumes that were found", "error", err)
	}
	_ = e.setAsideCorrupt(e.Disks.Host) // It fails only if the ledger is gone too, which Check reports.
	for _, f := range stateFiles(e.Disks.Host) {
		if _, err := os.Lstat(f.path); errors.Is(err, fs.ErrNotExist) {
			f.write(e)
		}
	}
}

func freeBytes(capacity placement.Node) (free []int64) {
	for _, p := range capacity.Pools {
		free = append(free, p.FreeBytes())
	}
	return free
}

package file

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sync/errgroup"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// refillPeriod is how often Run looks for holes in images, which discards cannot make but zeroing may.
const refillPeriod = 500 * time.Millisecond

// Recover implements pool.Backend. It makes no directory.
func (p *Pool) Recover(context.Context) error {
	err := p.adopt(p.Disks.Survey().Pools, false)
	for _, v := range p.Ledger.State().SortedVolumes() {
		if v.Kind == placement.File && v.Phase == ledger.Ready && v.GrowBytes == 0 {
			if err := errors.Join(p.syncLabel(v), p.settle(v)); err != nil {
				p.Log.Error("cannot bring a volume's label up to date", "volume", v.Name, "error", err)
			}
		}
	}
	return err
}

// Adopt makes and marks the directories of these Pools, and records the volumes that their labels describe and the ledger lacks.
func (p *Pool) Adopt(pools []v1alpha1.Pool) error { return p.adopt(pools, true) }

func (p *Pool) adopt(pools []v1alpha1.Pool, create bool) error {
	for directory := range directoriesOf(pools, p.Ledger.State()) {
		if _, err := os.Stat(directory); create || err == nil {
			_ = p.Directories.markDirectory(directory, p.Ledger.State().Volumes) // Each pool's capacity reports a failure.
		}
	}
	return p.Ledger.Commit(func(state ledger.State) error {
		for _, v := range p.Directories.discover(state, pools) {
			p.Log.Warn("found a volume that the ledger lacked", "volume", v.Name, "directory", v.Directory)
		}
		return nil
	})
}

// discover adds to state the volumes that only labels describe, and returns them.
func (d *Directories) discover(state ledger.State, pools []v1alpha1.Pool) (added []ledger.Volume) {
	for _, p := range pools {
		if p.Spec.File == nil {
			continue
		}
		directory := filepath.Clean(p.Spec.File.Directory)
		if d.checkDirectory(directory, state.Volumes) != nil {
			continue
		}
		found, _, _ := Discover(directory, state.Volumes) // Check reports the rest.
		for _, v := range found {
			state.Volumes.Put(v)
		}
		added = append(added, found...)
	}
	return added
}

// syncLabel writes a Ready file volume's label again if it is damaged, and
// records a growth that only the label knows of. It needs the volume's lock.
func (p *Pool) syncLabel(v ledger.Volume) error {
	if size := p.grownSize(v); size != 0 {
		p.Directories.Repaired("volume "+v.Name, "it has grown since the ledger recorded it, and has its new size")
		return p.Ledger.EditVolume(v.Name, func(v *ledger.Volume) { v.SizeBytes, v.GrowBytes, v.Due.Fill = size, 0, true })
	}
	written, err := p.relabel(v)
	if written && err == nil {
		p.Directories.Repaired("volume "+v.Name, "its label was lost or corrupt, and is written again")
	}
	return err
}

// Run implements pool.Backend. It fails, so that berth is restarted, when a pool's
// filesystem is mounted where berth's container cannot see it.
func (p *Pool) Run(ctx context.Context) error {
	defer p.holes.Store(nil)
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { async.Every(ctx, refillPeriod, p.refillAll); return nil })
	group.Go(func() error { async.Every(ctx, pool.TendPeriod, func() { p.tend(ctx) }); return nil })
	group.Go(func() error { return p.watchMounts(ctx) })
	return group.Wait()
}

// tend finishes what had to wait for a directory. Check reports what stays unfinished.
func (p *Pool) tend(ctx context.Context) {
	discarding := discardingImages()
	for v := range p.Ledger.State().Volumes.All() {
		switch {
		case v.Kind != placement.File || ctx.Err() != nil:
		case v.Phase == ledger.Deleting:
			_ = p.Volumes.FinishDeletion(ctx, v.Name)
		case checkLabel(v) != nil || discarding[v.Name]:
			p.Volumes.IfIdle(v.Name, func(v ledger.Volume) {
				if v.Kind == placement.File && v.Phase == ledger.Ready {
					_ = errors.Join(p.syncLabel(v), p.disableDiscards(v))
				}
			})
		}
	}
	p.ResetLoops()
}

// refillAll gives every image back the blocks that it has lost, and counts those that it could not.
func (p *Pool) refillAll() {
	holes := map[string]int64{}
	for v := range p.Ledger.State().Volumes.All() {
		if v.Kind != placement.File || v.Phase != ledger.Ready || holesIn(v) == 0 {
			continue
		}
		p.Volumes.IfIdle(v.Name, func(v ledger.Volume) {
			if v.Kind == placement.File && v.Phase == ledger.Ready {
				_ = p.refill(v) // Check reports what stays.
			}
		})
		holes[v.Name] = unallocated(v)
	}
	p.holes.Store(&holes)
}

// Revive takes back the deletions that an old ledger records, since it says nothing of what has happened since.
func Revive(state ledger.State) {
	for v := range state.Volumes.All() {
		if _, err := locate(v); v.Kind == placement.File && v.Phase == ledger.Deleting && err == nil {
			v.Phase = ledger.Ready
			state.Volumes.Put(v)
		}
	}
}

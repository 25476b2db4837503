package inventory

import (
	"context"
	"reflect"
	"slices"
	"sync"
	"time"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
)

const (
	// debounce gathers a burst of uevents. Later ones never extend it.
	debounce = 5 * time.Millisecond
	// udev makes links after the kernel's event, so Watch looks again after
	// firstRecheck, and at doubling intervals up to lastRecheck.
	firstRecheck = 50 * time.Millisecond
	lastRecheck  = 3200 * time.Millisecond
)

// Update is what Watch found.
type Update struct {
	Snapshot *Snapshot
	// Stale holds the disks whose earlier verdicts no longer count: those that
	// are new, changed or named by a uevent, and all of them at a rescan.
	Stale map[model.DiskID]bool
}

// Watch calls onUpdate with a first snapshot, then at each uevent, several times
// after it, and at every rescan. Calls come from the caller's goroutine, and
// what happens during one is gathered into the next. It returns nil when ctx
// ends, and an error only if the first scan fails.
func (inv *Inventory) Watch(ctx context.Context, onUpdate func(Update)) error {
	ctx, cancel := context.WithCancel(ctx)
	var listening sync.WaitGroup
	defer listening.Wait()
	defer cancel()
	heard := newChanges()
	if socket, err := openUevents(); err != nil {
		inv.options.Log.Warn("only rescans will find new disks", "error", err)
	} else {
		listening.Go(func() {
			defer socket.Close()
			if err := heard.gather(ctx, socket); ctx.Err() == nil {
				inv.options.Log.Warn("only rescans will find new disks", "error", err)
			}
		})
	}
	last, err := inv.Scan()
	if err != nil {
		return err
	}
	onUpdate(compare(last, last, nil, true))

	rescan := time.NewTicker(inv.options.RescanPeriod)
	defer rescan.Stop()
	// A disk that came just before Watch may lack its links too.
	pause := firstRecheck
	for everything := false; ; {
		var recheck <-chan time.Time
		// No uevent says that udev has finished with a disk, or that multipathd has let it be.
		if slices.ContainsFunc(last.Disks, func(d Disk) bool { return d.Awaited != "" }) {
			pause = min(pause, lastRecheck)
		}
		if pause <= lastRecheck {
			recheck = time.After(pause)
		}
		select {
		case <-ctx.Done():
			return nil
		case <-heard.wake:
			time.Sleep(debounce)
			pause = firstRecheck
		case <-recheck:
			pause *= 2
		case <-rescan.C:
			everything = true
		}
		names, lost := heard.take()
		now, err := inv.Scan()
		if err != nil {
			inv.options.Log.Error("cannot scan disks", "error", err)
			everything = true
			continue
		}
		// Even if nothing differs: a Pool may select by a link that no snapshot lists.
		onUpdate(compare(last, now, names, everything || lost))
		last, everything = now, false
	}
}

func compare(last, now *Snapshot, named map[string]bool, everything bool) Update {
	update := Update{Snapshot: now, Stale: map[model.DiskID]bool{}}
	for _, d := range now.Disks {
		i, known := last.byPath[d.Path]
		touched := slices.ContainsFunc(d.nodes(), func(n blockdev.Node) bool { return named[n.Name] })
		if everything || touched || !known || !reflect.DeepEqual(last.Disks[i], d) {
			update.Stale[d.ID] = true
		}
	}
	return update
}

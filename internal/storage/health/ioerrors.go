package health

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/diskhealth/kernellog"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/storage/ledger"
)

// WatchErrors marks as failing the disks of which the kernel logs I/O errors, until ctx ends.
func (m *Monitor) WatchErrors(ctx context.Context) {
	before := m.Disks.Survey().Snapshot
	log, err := m.Inventory.KernelLog()
	if err != nil {
		m.Log.Warn("I/O errors will go unnoticed", "error", err)
		async.Every(ctx, smartPeriod, func() { m.blame(nil, before) }) // Those of an earlier run still expire.
		return
	}
	defer log.Close()
	keeper, caughtUp := bookkeeper{Monitor: m}, false
	read := func() {
		now := m.Disks.Survey().Snapshot
		failures, err := log.Drain()
		if err != nil {
			m.Log.Warn("cannot read the kernel's log", "error", err)
		}
		if !caughtUp {
			failures, caughtUp = m.missed(failures, before), err == nil
		}
		m.blame(failures, before)
		before, keeper.outdated = now, keeper.outdated || len(failures) > 0
		if err == nil && (ctx.Err() != nil || time.Since(keeper.looked) >= bookmarkPeriod) {
			keeper.save(before, log.Next())
		}
	}
	async.Every(ctx, monitorPeriod, read)
	read() // The next run begins where this one ends.
}

// blame counts failures against the disks that had those kernel names before the
// first of them, and have them still. A name is soon reused, and pulling a disk
// out fails its requests too. A multipath disk goes by its map's name, so the errors of a path do not count.
func (m *Monitor) blame(failures []kernellog.IOError, before *inventory.Snapshot) {
	var watched []inventory.Disk
	if len(failures) > 0 {
		watched = m.watched()
	}
	m.diagnose(func(all Diagnoses) {
		for _, f := range failures {
			i := slices.IndexFunc(watched, func(d inventory.Disk) bool { return d.Name == f.Device })
			if i < 0 {
				continue
			}
			d, err := before.Find(watched[i].ID)
			if err != nil || d.Name != f.Device || m.Inventory.Verify(d) != nil {
				continue
			}
			m.measure(d.ID, func(v *Vitals) { v.IOErrors++ })
			found := all[d.ID]
			found.IOError = cmp.Or(found.IOError, f.Text)
			// Rounded, so that a stream of errors is not a stream of writes.
			found.Until = time.Now().UTC().Truncate(time.Hour).Add(time.Hour + errorMemory)
			all[d.ID] = found
		}
	})
}

// bookmarkPeriod is the least time between two writes of the bookmark.
const bookmarkPeriod = 10 * time.Second

const bookmarkFile = "kernel-log.json"

// bookmark says how far the kernel's log has been read, and what the names in it meant by then.
type bookmark struct {
	Boot string `json:"boot"`
	// Next is the sequence number of the first record that has not been read.
	Next uint64 `json:"next"`
	// Disks has the diskseq of each watched disk, by its kernel name.
	Disks map[string]uint64 `json:"disks"`
}

// missed returns those of the log's failures that came after the last run's bookmark, under a name
// that has meant one attachment ever since. The kernel gives no diskseq twice in a boot.
func (m *Monitor) missed(failures []kernellog.IOError, now *inventory.Snapshot) []kernellog.IOError {
	last, err := files.ReadJSON[bookmark](m.Root.File(bookmarkFile))
	if err != nil || m.Boot == "" || last.Boot != m.Boot {
		return nil
	}
	return slices.DeleteFunc(failures, func(f kernellog.IOError) bool {
		return f.Sequence < last.Next || !slices.ContainsFunc(now.Disks, func(d inventory.Disk) bool {
			return d.Name == f.Device && d.Seq != 0 && d.Seq == last.Disks[d.Name]
		})
	})
}

// bookkeeper writes the bookmark when the next run would be misled by the last one.
type bookkeeper struct {
	*Monitor
	disks map[string]uint64
	// outdated says that failures have been counted since the last write.
	outdated bool
	looked   time.Time
}

// save takes a snapshot from before the log was read up to next.
func (b *bookkeeper) save(before *inventory.Snapshot, next uint64) {
	b.looked = time.Now()
	disks := map[string]uint64{}
	for _, watched := range b.watched() {
		if d, err := before.Find(watched.ID); err == nil {
			disks[d.Name] = d.Seq
		}
	}
	if !b.outdated && maps.Equal(disks, b.disks) {
		return
	}
	// A root that is full or failing is reported elsewhere, and this is tried again.
	if ledger.WriteFile(b.Root.File(bookmarkFile), bookmark{b.Boot, next, disks}) == nil {
		b.disks, b.outdated = disks, false
	}
}

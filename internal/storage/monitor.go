package storage

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/diskhealth/kernellog"
	"berth.io/berth/internal/host/diskhealth/smart"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
)

const (
	// monitorPeriod is how often the kernel's log is read, and new disks are looked for.
	monitorPeriod = time.Second
	// smartPeriod is how often each drive is asked, and smartTimeout how long the others wait for it.
	smartPeriod  = 10 * time.Minute
	smartTimeout = 30 * time.Second
	// errorMemory is how long an I/O error counts against a disk, at least.
	errorMemory = 24 * time.Hour
)

// watchErrors condemns the disks of which the kernel logs I/O errors, until ctx ends.
func (c *Core) watchErrors(ctx context.Context) {
	before := c.surveyed().snapshot
	log, err := c.config.Inventory.KernelLog()
	if err != nil {
		c.config.Log.Warn("I/O errors will go unnoticed", "error", err)
		every(ctx, smartPeriod, func() { c.blame(nil, before) }) // Those of an earlier run still expire.
		return
	}
	defer log.Close()
	keeper, caughtUp := bookkeeper{Core: c}, false
	read := func() {
		now := c.surveyed().snapshot
		failures, err := log.Drain()
		if err != nil {
			c.config.Log.Warn("cannot read the kernel's log", "error", err)
		}
		if !caughtUp {
			failures, caughtUp = c.missed(failures, before), err == nil
		}
		c.blame(failures, before)
		before, keeper.outdated = now, keeper.outdated || len(failures) > 0
		if err == nil && (ctx.Err() != nil || time.Since(keeper.looked) >= bookmarkPeriod) {
			keeper.save(before, log.Next())
		}
	}
	every(ctx, monitorPeriod, read)
	read() // The next run begins where this one ends.
}

// blame counts failures against the disks that had those kernel names before the
// first of them, and have them still. A name is soon reused, and pulling a disk
// out fails its requests too.
func (c *Core) blame(failures []kernellog.IOError, before *inventory.Snapshot) {
	var watched []inventory.Disk
	if len(failures) > 0 {
		watched = c.View().watched()
	}
	c.diagnose(func(all diagnoses) {
		for _, f := range failures {
			i := slices.IndexFunc(watched, func(d inventory.Disk) bool { return d.Name == f.Device })
			if i < 0 {
				continue
			}
			d, err := before.Find(watched[i].ID)
			if err != nil || d.Name != f.Device || c.config.Inventory.Verify(d) != nil {
				continue
			}
			c.diskHealth.measure(d.ID, func(v *Vitals) { v.IOErrors++ })
			found := all[d.ID]
			if found.IOError == "" {
				found.IOError = f.Text
			}
			// Rounded, so that a stream of errors is not a stream of writes.
			found.Until = time.Now().UTC().Truncate(time.Hour).Add(time.Hour + errorMemory)
			all[d.ID] = found
		}
	})
}

// examiner asks drives for their SMART reports.
type examiner struct {
	*Core
	asked      map[blockdev.Node]bool
	complaints map[model.DiskID]string
	// unanswered holds the disks whose smartctl has not ended, and may be beyond killing.
	unanswered sync.Map
}

// watchSMART asks each watched drive when it appears and at every smartPeriod, until ctx ends.
func (c *Core) watchSMART(ctx context.Context) {
	e := &examiner{Core: c, complaints: map[model.DiskID]string{}}
	var seen *inventory.Snapshot
	var round time.Time
	every(ctx, monitorPeriod, func() {
		if time.Since(round) >= smartPeriod {
			round, seen, e.asked = time.Now(), nil, map[blockdev.Node]bool{}
		}
		if now := c.surveyed().snapshot; now != seen {
			seen = now
			for _, d := range c.View().watched() {
				if !e.asked[d.Node] && ctx.Err() == nil {
					e.asked[d.Node] = true
					e.examine(ctx, d)
				}
			}
		}
	})
}

// examine leaves the last diagnosis standing if the drive gives no report.
func (e *examiner) examine(ctx context.Context, d inventory.Disk) {
	switch report, err := e.ask(ctx, d); {
	case err == nil:
		delete(e.complaints, d.ID)
		e.diskHealth.measure(d.ID, func(v *Vitals) { v.SMART = &report })
		e.diagnose(func(all diagnoses) {
			found := all[d.ID]
			found.SMART = report.Failure
			all[d.ID] = found
		})
	case errors.Is(err, inventory.ErrNoSMART), errors.Is(err, smart.ErrAsleep), ctx.Err() != nil:
	default:
		e.diskHealth.measure(d.ID, func(v *Vitals) { v.SMART = nil })
		if e.complaints[d.ID] != err.Error() {
			e.complaints[d.ID] = err.Error()
			e.config.Log.Warn("cannot read a disk's SMART report", "disk", d.ID, "device", d.Path, "error", err)
		}
	}
}

func (e *examiner) ask(ctx context.Context, d inventory.Disk) (smart.Report, error) {
	errSilent := errors.New("smartctl does not answer")
	if _, busy := e.unanswered.LoadOrStore(d.ID, true); busy {
		return smart.Report{}, errSilent
	}
	ctx, cancel := context.WithTimeout(ctx, smartTimeout)
	defer cancel()
	var report smart.Report
	done := make(chan error, 1)
	// Nobody waits for it past the deadline, or a dead disk would keep berth from stopping.
	go func() {
		var err error
		report, err = e.config.Inventory.SMART(ctx, d)
		e.unanswered.Delete(d.ID)
		done <- err
	}()
	select {
	case err := <-done:
		return report, err
	case <-ctx.Done():
		return smart.Report{}, errSilent
	}
}

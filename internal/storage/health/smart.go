package health

import (
	"context"
	"errors"
	"sync"
	"time"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/diskhealth/smart"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
)

// examiner asks drives for their SMART reports.
type examiner struct {
	*Monitor
	asked      map[blockdev.Node]bool
	complaints map[model.DiskID]string
	// unanswered holds the disks whose smartctl has not ended, and may be beyond killing.
	unanswered sync.Map
}

// WatchSMART asks each watched drive when it appears and at every smartPeriod, until ctx ends.
func (m *Monitor) WatchSMART(ctx context.Context) {
	e := &examiner{Monitor: m, complaints: map[model.DiskID]string{}}
	var seen *inventory.Snapshot
	var round time.Time
	async.Every(ctx, monitorPeriod, func() {
		if time.Since(round) >= smartPeriod {
			round, seen, e.asked = time.Now(), nil, map[blockdev.Node]bool{}
		}
		if now := m.Disks.Survey().Snapshot; now != seen {
			seen = now
			for _, d := range m.watched() {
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
		e.measure(d.ID, func(v *Vitals) { v.SMART = &report })
		e.diagnose(func(all Diagnoses) {
			found := all[d.ID]
			found.SMART = report.Failure
			all[d.ID] = found
		})
	case errors.Is(err, inventory.ErrNoSMART), errors.Is(err, smart.ErrAsleep), ctx.Err() != nil:
	default:
		e.measure(d.ID, func(v *Vitals) { v.SMART = nil })
		if e.complaints[d.ID] != err.Error() {
			e.complaints[d.ID] = err.Error()
			e.Log.Warn("cannot read a disk's SMART report", "disk", d.ID, "device", d.Path, "error", err)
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
		report, err = e.Inventory.SMART(ctx, d)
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

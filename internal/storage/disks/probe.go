package disks

import (
	"context"
	"maps"
	"slices"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
)

// Round is closed when a round of probes has ended.
type Round chan struct{}

// Wait returns once the round or ctx has ended.
func (r Round) Wait(ctx context.Context) error {
	select {
	case <-r:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Probe starts probing the selected, unowned disks that are new or stale. With
// a nil stale, all that are not takeable are. Each verdict counts as soon as it is in.
// It also examines the recorded disks that are stale, or have been attached again.
func (m *Manager) Probe(stale map[model.DiskID]bool) Round {
	view, done := m.View(), make(Round)
	var due []inventory.Disk
	for _, d := range view.Snapshot.Disks {
		_, known := view.Verdicts[d.ID]
		again := stale[d.ID] || stale == nil && !view.eligible(d)
		if (!known || again) && view.PoolOf(d.ID) != nil && Unowned(view.State, d) {
			due = append(due, d)
		}
	}
	for _, d := range recorded(view) {
		if _, err := Identify(view.Snapshot, view.State.Disks[d.ID]); Unexamined(err) || stale[d.ID] || stale == nil && err != nil {
			due = append(due, d)
		}
	}
	probe := func(_ int, d inventory.Disk) {
		if m.lookAt(m.life, d); !Unowned(m.Ledger.State(), d) {
			return
		}
		if release, err := m.Lock(m.life, d.ID); err == nil {
			m.probeLocked(m.life, d)
			release()
		}
	}
	m.edit(func(*View) bool {
		if m.life.Err() == nil {
			m.probes.Go(func() { inventory.SideBySide(due, probe); close(done) })
		} else {
			close(done)
		}
		return false
	})
	return done
}

// probeLocked probes a disk whose lock the caller holds, unless it has an owner by now.
func (m *Manager) probeLocked(ctx context.Context, d inventory.Disk) {
	if Unowned(m.Ledger.State(), d) {
		m.judge(ctx, d)
	}
}

func (m *Manager) judge(ctx context.Context, d inventory.Disk) {
	// The disk may have been attached again since it was queued.
	if now, err := m.Survey().Snapshot.Find(d.ID); err == nil {
		d = now
	}
	verdict := m.Inventory.Probe(ctx, d)
	if ctx.Err() != nil {
		return
	}
	m.edit(func(v *View) bool {
		news := v.Verdicts[d.ID] != verdict
		v.Verdicts[d.ID] = verdict
		return news
	})
}

// Probe gives v fresh verdicts, of its own, on those of the disks that are unowned.
func (v *View) Probe(ctx context.Context, disks []inventory.Disk) {
	disks = slices.DeleteFunc(slices.Clone(disks), func(d inventory.Disk) bool { return !Unowned(v.State, d) })
	verdicts := make([]inventory.Verdict, len(disks))
	inventory.SideBySide(disks, func(i int, d inventory.Disk) { verdicts[i] = probeFor(ctx, v, d) })
	fresh := map[model.DiskID]inventory.Verdict{}
	maps.Copy(fresh, v.Verdicts)
	for i, verdict := range verdicts {
		if verdict.State != "" {
			fresh[disks[i].ID] = verdict
		}
	}
	v.Verdicts = fresh
}

// probeFor keeps out of the way of a grant, whose mkfs would find the disk busy.
func probeFor(ctx context.Context, v *View, d inventory.Disk) (verdict inventory.Verdict) {
	if v.manager != nil {
		release, err := v.manager.Lock(ctx, d.ID)
		if err != nil {
			return verdict
		}
		defer release()
		if !Unowned(v.manager.Ledger.State(), d) {
			return verdict
		}
	}
	return v.Inventory.Probe(ctx, d)
}

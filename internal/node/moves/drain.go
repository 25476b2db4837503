package moves

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/report"
)

// drain is what this run has done for the drain of a whole disk, or of one beneath file pools.
type drain struct {
	journal *journal
	// failure keeps it from stopping pods again and again. The Mover's mu guards it.
	failure error
}

func (m *Mover) drainOf(id model.DiskID) *drain {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.drains[id] == nil {
		m.drains[id] = &drain{journal: new(journal)}
	}
	return m.drains[id]
}

func (m *Mover) failureOf(id model.DiskID) (err error) {
	d := m.drainOf(id)
	m.edit(func() { err = d.failure })
	return err
}

func (m *Mover) draining(id model.DiskID) bool {
	d, _ := m.core.Disks.View().DrainOf(id)
	return d.Begun
}

func (m *Mover) movesOff(id model.DiskID) []*move {
	return slices.DeleteFunc(m.all(), func(mv *move) bool { return mv.Disk != id })
}

// vacant says whether a disk has no volume, and no move off it is under way.
func (m *Mover) vacant(id model.DiskID) bool {
	return len(m.movesOff(id))+len(m.core.Disks.View().VolumesOn(id)) == 0
}

// Drain empties a disk of any kind of pool, and tells of that until it is done. It plans everything first, and
// fails with model.ErrRefused unless all has a place to go. If ctx ends, the drain goes on.
func (m *Mover) Drain(ctx context.Context, request control.DrainRequest, tell func(control.MoveEvent)) error {
	d, found, err := m.core.Disks.FindDrain(request.Disk)
	if err != nil {
		return err
	}
	if !found {
		return DrainInPlace(ctx, m.core.Drains, request, tell)
	}
	if err := m.beginDrain(ctx, d, request); err != nil {
		return err
	}
	if err := m.follow(ctx, m.drainOf(d.ID).journal, func() (bool, error) { return m.emptied(d.ID, request.Disk) }, tell); err != nil {
		return err
	}
	if !d.Files {
		return DrainInPlace(ctx, m.core.Drains, control.DrainRequest{Disk: request.Disk}, tell)
	}
	view := m.core.View()
	if err := checkAccounted(view); err != nil {
		return fmt.Errorf("%s may not be empty: %w", request.Disk, err)
	}
	tell(control.MoveEvent{Outcome: fmt.Sprintf("disk %s drained: it holds no volume", request.Disk)})
	tell(control.MoveEvent{Note: model.AfterFileDrain(view.PoolsOn(d.ID))})
	if slices.Contains(view.Under(view.Root.Path), d.ID) {
		tell(control.MoveEvent{Note: fmt.Sprintf("berth's root, %s, is on that disk too", view.Root.Path)})
	}
	return nil
}

// checkAccounted fails if a volume's file is away, since nothing then says which disk has it.
func checkAccounted(view *report.View) error {
	for _, record := range view.State.SortedVolumes() {
		if _, err := view.Of(record).Locate(record); err != nil && record.Directory != "" && record.Phase == ledger.Ready {
			return fmt.Errorf("the file of volume %s may be on it: %w", record.Name, err)
		}
	}
	return nil
}

// beginDrain records a drain and sets its space aside, or does neither.
func (m *Mover) beginDrain(ctx context.Context, d disks.Drain, request control.DrainRequest) error {
	m.planning.Lock()
	defer m.planning.Unlock()
	m.adopt()
	view, before := m.core.View(), d
	if d.To = cmp.Or(request.Pool, d.To); request.Pool != "" {
		if err := checkPool(view, request.Pool); err != nil {
			return err
		}
	}
	if err := view.CheckDrain(d); err != nil {
		return err
	}
	refuse := func(why error) error { return fmt.Errorf("%s %w: %w", request.Disk, model.ErrRefused, why) }
	if under := m.movesOff(d.ID); len(under) > 0 && d.To != "" && d.To != under[0].Pool {
		return refuse(fmt.Errorf("its volumes are already moving, to pool %q; follow that drain, or --cancel it", under[0].Pool))
	}
	p, err := m.planRest(view, d)
	if err == nil && d.Files {
		err = checkAccounted(view)
	}
	if err != nil {
		return refuse(err)
	}
	d.To = p.pool
	if err := m.core.Disks.BeginDrain(ctx, d); err != nil {
		return err
	}
	if m.failureOf(d.ID) != nil || !before.Begun || m.vacant(d.ID) {
		m.edit(func() { delete(m.drains, d.ID) })
		m.core.Disks.Obstruct(d.ID, nil)
	}
	if len(p.demands) > 0 {
		if _, err := m.begin(ctx, p, record{Disk: d.ID, BytesPerSecond: request.BytesPerSecond}); err != nil && before.Begun {
			return errors.Join(refuse(err), m.core.Disks.BeginDrain(context.WithoutCancel(ctx), before))
		} else if err != nil {
			return errors.Join(refuse(err), m.core.Disks.CancelDrain(context.WithoutCancel(ctx), d))
		}
	}
	for _, mv := range m.movesOff(d.ID) {
		mv.limit(request.BytesPerSecond)
	}
	m.startDrain(d.ID)
	return nil
}

// planRest plans for the volumes of a disk that nothing else is moving, making or erasing.
func (m *Mover) planRest(view *report.View, d disks.Drain) (plan, error) {
	var rest []ledger.Volume
	for _, record := range view.VolumesOn(d.ID) {
		switch {
		case record.Phase != ledger.Ready || m.Moving(record.Name):
		case record.Of != "":
			return plan{}, fmt.Errorf("it holds %s, a copy that a move has left; see berth volumes, and berth volume discard", record.Name)
		default:
			rest = append(rest, record)
		}
	}
	return planDrain(view, d, rest)
}

// emptied says whether a drain has ended, and how.
func (m *Mover) emptied(id model.DiskID, name string) (bool, error) {
	switch failure := m.failureOf(id); {
	case m.life.Err() != nil:
		return true, errStopping
	case !m.draining(id):
		return true, fmt.Errorf("the drain of %s was %w", name, model.ErrCancelled)
	case failure != nil:
		return true, fmt.Errorf("the drain of %s has stopped, and the disk takes no new volume; run it again, or with --cancel: %w", name, failure)
	}
	return m.core.Jobs.Find(model.JobDrain, string(id)) == nil && m.vacant(id), nil
}

// startDrain gives a drain its job, if it has work.
func (m *Mover) startDrain(id model.DiskID) {
	var totalBytes int64
	m.core.Jobs.Start(jobs.Spec{
		Kind: model.JobDrain, Key: string(id), Subject: "disk " + string(id), Unbounded: true,
		Due: func() bool {
			return m.life.Err() == nil && m.draining(id) && m.failureOf(id) == nil && !m.vacant(id)
		},
		Cancel: func(ctx context.Context) error { return m.CancelDrain(ctx, string(id)) },
		Run: func(ctx context.Context, progress jobs.Progress) error {
			var leftBytes int64
			for _, record := range m.core.Disks.View().VolumesOn(id) {
				leftBytes += record.SizeBytes
			}
			totalBytes = max(totalBytes, leftBytes)
			progress(totalBytes-leftBytes, totalBytes)
			err := m.planMore(ctx, id)
			if m.failureOf(id) == nil && m.draining(id) {
				m.core.Disks.Obstruct(id, err)
			}
			if err != nil {
				m.drainOf(id).journal.show("waiting: "+err.Error(), 0, 0)
				return err
			}
			return async.Sleep(ctx, 5*pollPeriod)
		},
	})
}

// planMore starts what empties a disk, and a move for whatever on it has none.
func (m *Mover) planMore(ctx context.Context, id model.DiskID) error {
	m.planning.Lock()
	defer m.planning.Unlock()
	view := m.core.View()
	d, _ := view.DrainOf(id)
	for _, record := range view.VolumesOn(id) {
		if mv := m.moveOf(record.Handle()); mv != nil {
			if mv.start(); mv.Disk != id {
				m.drainOf(id).journal.show(fmt.Sprintf("waiting for the move of %s", subjectOf(record.Model(""))), 0, 0)
			}
		}
	}
	if under := m.movesOff(id); len(under) > 0 {
		under[0].start()
		return nil
	}
	if !d.Begun || m.failureOf(id) != nil {
		return nil
	}
	p, err := m.planRest(view, d)
	if err != nil || len(p.demands) == 0 {
		return err
	}
	mv, err := m.begin(ctx, p, record{Disk: id})
	if err == nil {
		mv.start()
	}
	return err
}

// noteEnd follows a drain's move, before that is unlisted.
func (m *Mover) noteEnd(id model.DiskID, err error) {
	if d := m.drainOf(id); err != nil && !errors.Is(err, model.ErrCancelled) {
		m.edit(func() { d.failure = err })
		m.core.Disks.Obstruct(id, errors.New(strings.ReplaceAll(err.Error(), "\n", "; ")))
	}
}

// CancelDrain lets a disk take volumes again, and undoes the moves off it that are not committed.
func (m *Mover) CancelDrain(ctx context.Context, name string) error {
	d, _, err := m.core.Disks.FindDrain(name)
	if err != nil {
		return err
	}
	m.planning.Lock()
	m.adopt()
	err = m.core.Drains.Cancel(ctx, name)
	m.planning.Unlock()
	if err != nil || d.ID == "" {
		return err
	}
	for _, mv := range m.movesOff(d.ID) {
		err = errors.Join(err, mv.withdraw(ctx))
	}
	return err
}

// ErrNoMoves refuses the flags of a move for a drain that makes none.
var ErrNoMoves = badInput("--pool and --bandwidth are only for a whole disk that holds a volume, or a disk beneath a file pool")

// DrainInPlace drains a disk that needs no move: one of an lvm pool, or a whole disk that no volume has.
func DrainInPlace(ctx context.Context, drains storage.Drains, request control.DrainRequest, tell func(control.MoveEvent)) error {
	if request.Pool != "" || request.BytesPerSecond != 0 {
		return ErrNoMoves
	}
	if err := drains.Start(ctx, request.Disk); err != nil {
		return err
	}
	if err := drains.Follow(ctx, request.Disk, func(d model.Disk) { tell(control.MoveEvent{Note: d.Reason}) }); err != nil {
		return err
	}
	tell(control.MoveEvent{Outcome: fmt.Sprintf("disk %s drained: it can be pulled", request.Disk)})
	return nil
}

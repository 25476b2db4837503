package moves

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/storage/jobs"
)

// Move begins a move, or finds the one that is under way, and tells of it until it has ended. It returns nil only
// once the old copy is verified and erased. If ctx ends, the move goes on. It also answers a dry run and a cancellation.
func (m *Mover) Move(ctx context.Context, request control.MoveRequest, tell func(control.MoveEvent)) error {
	mv, v, err := m.take(ctx, request, tell)
	switch {
	case err != nil || mv == nil:
		return err
	case request.Cancel:
		if err := mv.abort(ctx); err != nil {
			return err
		}
		tell(control.MoveEvent{Outcome: fmt.Sprintf("the move of %s is cancelled: it stays in pool %s", subjectOf(v), v.Pool)})
		return nil
	}
	mv.start()
	if err := m.follow(ctx, mv.journal, mv.result, tell); err != nil {
		return err
	}
	for _, left := range snapshotsIn(m.core.View(), v.Name, v.Pool) {
		if v.Pool != mv.Pool {
			tell(control.MoveEvent{Note: fmt.Sprintf("%s is still in pool %q; berth volume move volume/%s moves it", subjectOf(left.Model("")), left.Pool, left.Name)})
		}
	}
	return nil
}

// take returns the move that a request is about, which it may have just made, and its volume. A dry run has no move.
func (m *Mover) take(ctx context.Context, request control.MoveRequest, tell func(control.MoveEvent)) (*move, model.Volume, error) {
	m.planning.Lock()
	defer m.planning.Unlock()
	m.adopt()
	view := m.core.View()
	found, err := resolve(view, request)
	v := found.Model("")
	if err != nil {
		return nil, v, err
	}
	mv := m.moveOf(v.Name)
	if mv == nil {
		// Its snapshots may still be on their way.
		for _, other := range m.all() {
			if other.Disk == "" && other.part(0).Volume == v.Name {
				mv = other
			}
		}
	}
	switch {
	case mv != nil:
		return mv, v, mv.join(v, request)
	case request.Cancel:
		return nil, v, badInput("%s is not moving; it is in pool %q", subjectOf(v), v.Pool)
	case request.DryRun:
		return nil, v, Preview(view, m.pods, request, tell)
	}
	p, err := planMove(view, found, request.Pool)
	if err != nil {
		return nil, v, err
	}
	if mv, err = m.begin(ctx, p, record{BytesPerSecond: request.BytesPerSecond}); err != nil {
		return nil, v, fmt.Errorf("%s cannot move: %w", subjectOf(v), err)
	}
	return mv, v, nil
}

// join checks a request about a move that is under way, and gives that its limit.
func (mv *move) join(v model.Volume, request control.MoveRequest) error {
	switch first := mv.part(0).Volume; {
	case mv.Disk != "":
		return fmt.Errorf("%s is already moving, for a drain; see berth disk drain %s", subjectOf(v), mv.Disk.Short())
	case first != v.Name:
		return fmt.Errorf("%s is already moving, with volume/%s", subjectOf(v), first)
	case request.Cancel:
	case request.DryRun || request.Pool != "" && request.Pool != mv.Pool:
		return fmt.Errorf("%s is already moving, to pool %q; follow that move, or --cancel it", subjectOf(v), mv.Pool)
	default:
		mv.limit(request.BytesPerSecond)
	}
	return nil
}

// limit replaces the move's, unless it is zero.
func (mv *move) limit(bytesPerSecond int64) {
	if bytesPerSecond != 0 {
		mv.m.edit(func() { mv.BytesPerSecond = bytesPerSecond })
		mv.m.save()
	}
}

// begin sets space aside for all of a plan or for none, and lists its move. It needs m.planning.
func (m *Mover) begin(ctx context.Context, p plan, r record) (*move, error) {
	if _, err := m.core.Volumes.Reserve(ctx, p.demands); err != nil {
		return nil, err
	}
	r.Pool = p.pool
	for _, d := range p.demands {
		r.Parts = append(r.Parts, part{Volume: d.Incoming.Of, Transfer: d.Incoming.Transfer})
	}
	mv := m.add(r)
	m.save()
	for i := range p.volumes {
		mv.journal.note(p.describe(i, "moves"))
	}
	for _, note := range p.notes {
		mv.journal.note(note)
	}
	return mv, nil
}

func (mv *move) result() (ended bool, _ error) {
	select {
	case <-mv.done:
		if mv.m.life.Err() == nil || mv.err == nil {
			return true, mv.err
		}
	case <-mv.m.life.Done():
	default:
		return false, nil
	}
	return true, errStopping
}

var errStopping = errors.New("berth is stopping; it takes the move up again when it next runs")

func (mv *move) wait(ctx context.Context) error {
	select {
	case <-mv.done:
	case <-mv.m.life.Done():
	case <-ctx.Done():
		return ctx.Err()
	}
	_, err := mv.result()
	return err
}

// withdraw has the parts that are not committed undone, and waits for that.
func (mv *move) withdraw(ctx context.Context) error {
	var open []part
	mv.m.edit(func() {
		mv.cancel()
		open = slices.DeleteFunc(slices.Clone(mv.Parts), func(p part) bool { return p.committed })
	})
	if mv.start(); len(open) == 0 {
		return nil
	}
	err := mv.wait(ctx)
	if ctx.Err() != nil || errors.Is(err, errStopping) {
		return err
	}
	for _, p := range open {
		if c := mv.m.copiesOf(p); c.sole() {
			return fmt.Errorf("the move of %s is not undone: %w", subjectOf(c.any()), errSole(c))
		}
	}
	return nil
}

// abort cancels a move that is no drain's, and fails if its volume has moved all the same.
func (mv *move) abort(ctx context.Context) error {
	if err := mv.withdraw(ctx); err != nil || !mv.part(0).committed {
		return err
	}
	return fmt.Errorf("it is too late to cancel: %s is in pool %q now, and only snapshots that had yet to follow stay behind", subjectOf(mv.m.copiesOf(mv.part(0)).any()), mv.Pool)
}

// CancelJob cancels the move or the drain that a Move job is part of. It is false for any other job.
func (m *Mover) CancelJob(ctx context.Context, id string) (known bool, _ error) {
	switch mv := m.find(func(p part) bool { return jobs.ID(model.JobMove, p.Transfer) == id }); {
	case mv == nil:
		return false, nil
	case mv.Disk != "":
		return true, m.CancelDrain(ctx, string(mv.Disk))
	case mv.part(0).committed && jobs.ID(model.JobMove, mv.part(0).Transfer) != id:
		return true, mv.withdraw(ctx)
	default:
		return true, mv.abort(ctx)
	}
}

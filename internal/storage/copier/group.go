package copier

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"
)

var errLeftEarly = errors.New("one of the copies has ended before the others were captured")

// Group gives several copies one moment. Each member waits until all have caught up, and once it has captured its
// source keeps the writer held until all have. The copies are of one moment only if every one of them succeeds.
type Group struct {
	ctx    context.Context
	fail   context.CancelCauseFunc
	before func(context.Context) error

	copied, caughtUp, ready, captured, left barrier
	// moment is set before captured opens.
	moment time.Time
}

type barrier struct {
	missing atomic.Int64
	open    chan struct{}
}

// NewGroup returns a group of that many members, and the context for their work, which ends when one fails. It calls
// before once, with no writer held, when little is left to copy. The caller ends the group with Fail, also after success.
func NewGroup(ctx context.Context, size int, before func(context.Context) error) (*Group, context.Context) {
	g := &Group{before: before}
	g.ctx, g.fail = context.WithCancelCause(ctx)
	for _, b := range []*barrier{&g.copied, &g.caughtUp, &g.ready, &g.captured, &g.left} {
		b.missing.Store(int64(size))
		b.open = make(chan struct{})
	}
	return g, g.ctx
}

// Fail lets every writer go on. The first cause is that of the group's context.
func (g *Group) Fail(cause error) { g.fail(cause) }

// Left is closed once every member has left, and so no writer is held.
func (g *Group) Left() <-chan struct{} { return g.left.open }

// pass waits for all the members. The last to come calls last, if there is one.
func (g *Group) pass(b *barrier, last func() error) error {
	if b.missing.Add(-1) == 0 && g.ctx.Err() == nil {
		if last != nil {
			if err := last(); err != nil {
				g.fail(err)
				return err
			}
		}
		close(b.open)
	}
	select {
	case <-b.open:
	case <-g.ctx.Done():
	}
	return context.Cause(g.ctx)
}

// Member is one copy's part in a Group. A Copy plays it, and whatever captures a source in another way calls Await,
// Captured and Leave in that order. A nil Member is a copy on its own, and waits for nothing.
type Member struct {
	group   *Group
	moment  time.Time
	leaving sync.Once
}

// Member returns the next member. Whoever asks for it calls its Leave in the end, however its copy has ended.
func (g *Group) Member() *Member { return &Member{group: g} }

// Await returns when it is time to hold the writer. It calls catchUp, which may be nil, after each long wait.
func (m *Member) Await(catchUp func() error) error {
	if m == nil {
		return nil
	}
	g := m.group
	if err := g.pass(&g.copied, nil); err != nil {
		return err
	}
	if catchUp == nil {
		catchUp = func() error { return nil }
	}
	if err := catchUp(); err != nil {
		return err
	}
	if err := g.pass(&g.caughtUp, func() error { return g.before(g.ctx) }); err != nil {
		return err
	}
	if err := catchUp(); err != nil {
		return err
	}
	return g.pass(&g.ready, nil)
}

// Captured is called while the writer is still held, and returns when it may go on.
func (m *Member) Captured() error {
	if m == nil {
		return nil
	}
	g := m.group
	err := g.pass(&g.captured, func() error { g.moment = time.Now(); return nil })
	if err == nil {
		m.moment = g.moment
	}
	return err
}

// Moment returns when all the sources were as their copies are. It is zero until Captured has succeeded.
func (m *Member) Moment() time.Time {
	if m == nil {
		return time.Time{}
	}
	return m.moment
}

// Leave says that the writer is not held, and will not be again. A failure fails the group. It may be repeated.
func (m *Member) Leave(failure error) {
	if m == nil {
		return
	}
	if failure != nil {
		m.group.fail(failure)
	} else if m.moment.IsZero() {
		m.group.fail(errLeftEarly)
	}
	m.leaving.Do(func() {
		if m.group.left.missing.Add(-1) == 0 {
			close(m.group.left.open)
		}
	})
}

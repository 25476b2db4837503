package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/transfer"
)

const (
	// verifyPeriod is how often both ends of a standby are read in full.
	verifyPeriod = 24 * time.Hour
	// A refresh that fails is tried again at doubling intervals between these.
	firstRefreshRetry = 500 * time.Millisecond
	lastRefreshRetry  = time.Minute
)

// Protection asks for a volume's standby to be refreshed.
type Protection struct {
	// ID names the standby, and is the key of its hashes.
	ID, Volume string
	// Set is equal in those that are to show one moment. Their standbys are on one node.
	Set string
	// Interval is the time from the start of one refresh to that of the next. With none, only Refresh makes one.
	Interval time.Duration
	// Target is nil while it is not known, and is compared with ==.
	Target transfer.Target
	// Problem is reported in place of a success.
	Problem string
}

// SourceStatus is how a volume's refreshes have gone since berth started.
type SourceStatus struct {
	Protection
	Claim model.Binding
	// Reason says why the last one has failed.
	Reason string
	// SentBytes is what all have sent, and Compared how often all of the volume was read again since writes may have been missed.
	SentBytes int64
	Compared  int
	// Held is the longest that the last one held the writer.
	Held time.Duration
}

// refresher keeps the schedule of one set. Only a change of its members makes another.
type refresher struct {
	*Standbys
	set     string
	members []*source
	wake    chan struct{}
	// turn is held by a refresh.
	turn chan struct{}
	stop func()
}

// Protect replaces what is asked for. From then on each volume is tracked, and is staged only as Confirm allows.
func (s *Standbys) Protect(ctx context.Context, wishes []Protection) (err error) {
	sets, sources := map[string][]*source{}, map[string]*source{}
	s.mu.Lock()
	for _, wish := range slices.SortedFunc(slices.Values(wishes), func(a, b Protection) int { return cmp.Compare(a.Volume, b.Volume) }) {
		src := s.sources[wish.Volume]
		if src == nil || src.id != wish.ID {
			src = &source{s: s, id: wish.ID, name: wish.Volume, trail: &trail{m: s.m, written: map[blockdev.Span]bool{}}}
		}
		if old := src.status.Protection; old != wish && s.refreshers[old.Set] != nil {
			async.Wake(s.refreshers[old.Set].wake)
		}
		if src.attempt != nil && src.status.Target != wish.Target {
			src.attempt.cancel(errInterrupted)
		}
		src.status.Protection = wish
		sets[wish.Set], sources[wish.Volume] = append(sets[wish.Set], src), src
	}
	before, ended := s.sources, slices.Collect(maps.Values(s.refreshers))
	ended = slices.DeleteFunc(ended, func(r *refresher) bool { return slices.Equal(r.members, sets[r.set]) })
	s.mu.Unlock()
	for _, r := range ended {
		r.stop()
	}
	s.mu.Lock()
	s.sources = sources
	maps.DeleteFunc(s.refreshers, func(_ string, r *refresher) bool { return slices.Contains(ended, r) })
	for set, members := range sets {
		if s.refreshers[set] == nil {
			r := &refresher{Standbys: s, set: set, members: members, wake: make(chan struct{}, 1), turn: make(chan struct{}, 1)}
			s.refreshers[set], r.stop = r, async.Start(s.m.life, r.run)
		}
	}
	s.mu.Unlock()
	for name, src := range before {
		if sources[name] != src {
			src.close()
		}
	}
	for _, src := range sources {
		if src.wish().Target != nil {
			err = errors.Join(err, src.guard(ctx))
		}
	}
	s.OnChange()
	return err
}

// guard makes it durable that the volume has a standby, before that shows any moment.
func (src *source) guard(ctx context.Context) error {
	if src.guarded.Load() {
		return nil
	}
	m := src.s.m
	release, err := m.locks.Lock(ctx, src.name)
	if err != nil {
		return err
	}
	defer release()
	if v := src.record(); v.Phase != ledger.Ready || v.Role != "" {
		return nil // No refresh reads it.
	}
	err = m.Transfers.assume(ctx, src.name, func(ledger.State) error { return nil }, func(v *ledger.Volume) { v.HadStandby = true }, failpoint.StandbyOpened)
	src.guarded.Store(err == nil)
	return err
}

// Sources returns the status of each volume that is protected, by name.
func (s *Standbys) Sources() (list []SourceStatus) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(s.sources)) {
		status := s.sources[name].status
		status.Claim, status.Reason = s.sources[name].record().Model("").Binding(), cmp.Or(status.Problem, status.Reason)
		list = append(list, status)
	}
	return list
}

// Refresh brings a set's standbys up to date now. With verify, it first reads all of both ends again.
func (s *Standbys) Refresh(ctx context.Context, set string, verify bool) error {
	s.mu.Lock()
	r := s.refreshers[set]
	s.mu.Unlock()
	if r == nil {
		return fmt.Errorf("the set %q is %w", set, model.ErrNotFound)
	}
	return r.refresh(ctx, verify)
}

func (r *refresher) interval() (least time.Duration) {
	for _, src := range r.members {
		if interval := src.wish().Interval; interval != 0 {
			least = min(cmp.Or(least, interval), interval)
		}
	}
	return least
}

func (r *refresher) run(ctx context.Context) {
	var last time.Time
	for retry := time.Duration(0); ctx.Err() == nil; {
		var due <-chan time.Time
		if interval := r.interval(); interval != 0 && retry != 0 {
			due = time.After(min(retry, interval))
		} else if interval != 0 {
			due = time.After(time.Until(last.Add(interval)))
		}
		select {
		case <-ctx.Done():
			return
		case <-r.wake:
			retry = min(retry, time.Millisecond)
			continue
		case <-due:
		}
		start := time.Now()
		switch err := r.refresh(ctx, false); {
		case err == nil:
			last, retry = start, 0
		case errors.Is(err, errInterrupted):
			retry = firstRefreshRetry
		default:
			retry = min(max(2*retry, firstRefreshRetry), lastRefreshRetry)
		}
	}
}

func (s *Standbys) source(name string) *source {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sources[name]
}

// attach is the pool's Attach, which a volume's trail follows. It needs the volume's capture and lock.
func (s *Standbys) attach(ctx context.Context, v ledger.Volume) (string, func(), error) {
	if src := s.source(v.Name); src != nil && v.FSType != "" { // A raw one is only reported as having no standby.
		return src.trail.attach(ctx, v)
	}
	return s.m.pools.Of(v).Attach(ctx, v)
}

// detach is the pool's Detach, likewise.
func (s *Standbys) detach(ctx context.Context, v ledger.Volume) error {
	do := func() error { return s.m.pools.Of(v).Detach(v) }
	if src := s.source(v.Name); src != nil {
		return src.trail.detach(ctx, v, do)
	}
	return do()
}

// letGo returns once nothing of a standby's has the volume open. It needs the volume's capture or lock, which keep it so.
func (s *Standbys) letGo(ctx context.Context, v ledger.Volume) {
	src := s.source(v.Name)
	if src == nil {
		return
	}
	s.mu.Lock()
	running := src.attempt
	s.mu.Unlock()
	if running != nil {
		running.cancel(errInterrupted)
		<-running.done
	}
	_ = src.trail.detach(ctx, v, func() error { return nil })
}

// idle is the pool's Idle, to which a refresh gives way. It needs the volume's capture or lock.
func (m *Manager) idle(ctx context.Context, v ledger.Volume) error {
	m.Standbys.letGo(ctx, v)
	return m.pools.Of(v).Idle(ctx, v)
}

package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"
	"sync/atomic"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
)

// groupsAtOnce bounds the groups that are being taken. Their members wait for each other, so they cannot wait for a turn as jobs.
const groupsAtOnce = jobs.PerKind / 2

var errHalfTaken = errors.New("it is left of a group of snapshots that was not finished")

// member is a copy's part in a group, which holds its source's lock in captures.
type member struct {
	*copier.Member
	// several says that there are others, so that the source's writer must be held.
	several bool
	// read says that it no longer needs its source. It may be repeated.
	read func()
}

// SnapshotTogether takes snapshots of several volumes at one moment, unless that is done, and returns them in the
// order of the requests. It takes all or none: after a failure, a crash or the end of ctx, none is left.
//
// It calls before once, with nothing frozen, just before the moment, and fails if that does. If it has come that far,
// it calls after as soon as all are thawed. Either may be nil. It fails as Snapshot does, and with model.ErrConflict
// if a name is that of a snapshot which is not of this group.
func (m *Manager) SnapshotTogether(ctx context.Context, requests []model.SnapshotRequest, before func(context.Context) error, after func()) ([]model.Volume, error) {
	var names, sources []string
	for _, r := range requests {
		if slices.Contains(names, r.Name) || slices.Contains(sources, r.Source) {
			return nil, fmt.Errorf("%w group of snapshots: it has snapshot %q or volume %q twice", model.ErrInvalid, r.Name, r.Source)
		}
		names, sources = append(names, r.Name), append(sources, r.Source)
	}
	if len(requests) == 0 {
		return nil, fmt.Errorf("%w group of snapshots: it has no volume", model.ErrInvalid)
	}
	// A repeated call waits here for the first.
	unlist, err := m.grouping.Lock(ctx, names...)
	if err != nil {
		return nil, err
	}
	defer unlist()
	if taken, err := m.takenTogether(requests); taken != nil || err != nil {
		return taken, err
	}
	select {
	case m.groups <- struct{}{}:
		defer func() { <-m.groups }()
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	if err := m.takeTogether(ctx, requests, names, sources, before, after); err != nil {
		return nil, err
	}
	taken, err := m.takenTogether(requests)
	if taken == nil && err == nil {
		err = fmt.Errorf("snapshot %q: %w", names[0], model.ErrNotFound) // It has been deleted since.
	}
	return taken, err
}

// takenTogether returns a group's snapshots, or nil if none has been taken. Those of one group have the very same time.
func (m *Manager) takenTogether(requests []model.SnapshotRequest) (taken []model.Volume, _ error) {
	volumes := m.Ledger.State().Volumes
	for _, r := range requests {
		v := volumes.Get(r.Name)
		if v.Phase != ledger.Ready {
			continue
		}
		if v.SnapshotAt == 0 || v.Source != r.Source || v.SnapshotAt != volumes.Get(requests[0].Name).SnapshotAt {
			return nil, fmt.Errorf("volume %q %w, with another source or of another moment", r.Name, model.ErrConflict)
		}
		taken = append(taken, v.Model(m.NodeID))
	}
	if taken != nil && len(taken) < len(requests) {
		return nil, fmt.Errorf("snapshot %q %w, and others of its group do not", taken[0].Name, model.ErrConflict)
	}
	return taken, nil
}

func (m *Manager) takeTogether(ctx context.Context, requests []model.SnapshotRequest, names, sources []string, before func(context.Context) error, after func()) error {
	uncapture, err := m.captures.Lock(ctx, sources...)
	if err != nil {
		return err
	}
	uncapture = sync.OnceFunc(uncapture)
	defer uncapture()
	release, err := m.locks.Lock(ctx, slices.Concat(names, sources)...)
	if err != nil {
		return err
	}
	records, err := m.reserveTogether(ctx, requests)
	if err != nil {
		release()
		return err
	}
	var prepared bool
	group, running := copier.NewGroup(ctx, len(records), func(ctx context.Context) error {
		if prepared = true; before == nil {
			return nil
		}
		return before(ctx)
	})
	defer group.Fail(nil)

	var (
		reading          atomic.Int64
		copying, waiting sync.WaitGroup
		failures         = make([]error, len(records))
		decided          = make(chan struct{})
	)
	reading.Store(int64(len(records)))
	copying.Add(len(records))
	for i := range records {
		part := member{group.Member(), len(records) > 1, sync.OnceFunc(func() {
			if reading.Add(-1) == 0 {
				uncapture()
			}
		})}
		var ending sync.Once
		end := func(failure error) {
			ending.Do(func() { failures[i] = failure; part.Leave(failure); copying.Done() })
		}
		job := m.Jobs.Start(jobs.Spec{
			Kind: model.JobSnapshot, Key: names[i], Subject: subjectOf(records[i]), Unbounded: true,
			Run: func(ctx context.Context, progress jobs.Progress) error {
				defer context.AfterFunc(ctx, func() { group.Fail(context.Cause(ctx)) })()
				return m.copy(running, &records[i], progress, part)
			},
			Cancel: func(context.Context) error { m.cancelled.Store(names[i], true); return nil },
			End:    func(failure error) error { end(failure); <-decided; return err },
		})
		waiting.Go(func() { end(job.Wait(context.WithoutCancel(ctx))) }) // After the runner's Close, End is not called.
	}
	release()

	if <-group.Left(); prepared && after != nil {
		after()
	}
	copying.Wait()
	uncapture()
	err = m.concludeTogether(context.WithoutCancel(ctx), names, records, failures, context.Cause(running))
	close(decided)
	waiting.Wait()
	return err
}

// reserveTogether records a group's snapshots as such. It needs their locks, and those of their sources.
func (m *Manager) reserveTogether(ctx context.Context, requests []model.SnapshotRequest) ([]ledger.Volume, error) {
	var demands []placement.Demand
	for _, r := range requests {
		source, err := m.Get(r.Source)
		if err != nil {
			return nil, err
		}
		v := m.Ledger.State().Volumes.Get(r.Name)
		if findCopy(m.Jobs, r.Name) != nil || v.Phase == ledger.Ready {
			return nil, fmt.Errorf("volume %q %w, and is not of this group", r.Name, model.ErrConflict)
		}
		if v.Together && v.Phase == ledger.Reserved {
			if err := m.remove(ctx, v); err != nil {
				return nil, fmt.Errorf("snapshot %q: %w: %w", r.Name, errHalfTaken, err)
			}
		}
		demands = append(demands, r.Demand(source.Origin()))
	}
	records, err := m.reserve(ctx, demands)
	if err != nil {
		return nil, err
	}
	// Nothing is copied yet, so a crash before this undoes them all the same.
	if err = m.editAll(records, func(record *ledger.Volume, _ ledger.Volume) { record.Together = true }); err != nil {
		for _, v := range records {
			err = errors.Join(err, m.remove(context.WithoutCancel(ctx), v))
		}
	}
	return records, err
}

// concludeTogether makes all of a group's snapshots ready in one commit, or undoes them all.
func (m *Manager) concludeTogether(ctx context.Context, names []string, records []ledger.Volume, failures []error, failure error) error {
	release, err := m.locks.Lock(ctx, names...)
	if err != nil {
		return err
	}
	defer release()
	if failure = cmp.Or(failure, errors.Join(failures...)); failure == nil {
		failpoint.CreateMade.Reach()
		failure = m.editAll(records, func(record *ledger.Volume, v ledger.Volume) {
			record.Phase, record.Due, record.Together = ledger.Ready, v.Due, false
		})
	}
	if failure == nil {
		failpoint.CreateCommitted.Reach()
		for _, v := range records {
			failure = cmp.Or(failure, m.pools.Of(v).Committed(ctx, v, m.Ledger.State().Volumes.Get(v.Name)))
		}
	}
	if failure == nil {
		return nil
	}
	for i, v := range records {
		if errors.Is(failures[i], fs.ErrExist) { // Another's storage is in the way.
			failure = errors.Join(failure, m.edit(ctx, v.Name, nil))
		} else {
			failure = errors.Join(failure, m.remove(ctx, v))
		}
	}
	return failure
}

// editAll changes the records of several volumes in one commit.
func (m *Manager) editAll(volumes []ledger.Volume, change func(record *ledger.Volume, v ledger.Volume)) error {
	return m.Ledger.Commit(func(state ledger.State) error {
		for _, v := range volumes {
			record, exists := state.Volumes.Lookup(v.Name)
			if !exists {
				return fmt.Errorf("volume %q: %w", v.Name, model.ErrNotFound)
			}
			change(&record, v)
			state.Volumes.Put(record)
		}
		return nil
	})
}

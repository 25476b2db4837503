package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// Snapshot copies a volume as it is at one moment, unless that is done. The snapshot outlives the volume, and
// Delete erases it. It is a job, and fails as Create does, and with model.ErrInUse if the volume's writer cannot be held back.
func (m *Manager) Snapshot(ctx context.Context, r model.SnapshotRequest) (model.Volume, error) {
	// One that exists says what its source was, which may have grown or gone since.
	known, err := m.Get(r.Name)
	if err != nil {
		if known, err = m.Get(r.Source); err != nil {
			return model.Volume{}, err
		}
	}
	origin := known.Origin()
	origin.Name = r.Source
	return m.Create(ctx, r.Demand(origin))
}

// findCopy returns the job that is making a volume, or nil.
func findCopy(runner *jobs.Runner, name string) *jobs.Job {
	return cmp.Or(runner.Find(model.JobSnapshot, name), runner.Find(model.JobClone, name), runner.Find(model.JobRestore, name))
}

// startCopy gives a Reserved copy a job, unless it has one. It needs the copy's lock. The
// copy's record is its reference to its source, which cannot be deleted until it has ended.
func (m *Manager) startCopy(v ledger.Volume) *jobs.Job {
	kind := model.JobClone
	if v.SnapshotAt != 0 {
		kind = model.JobSnapshot
	} else if m.Ledger.State().Volumes.Get(v.Source).SnapshotAt != 0 || placement.Outside(v.Source) {
		kind = model.JobRestore
	}
	return m.Jobs.Start(jobs.Spec{
		Kind: kind, Key: v.Name, Subject: subjectOf(v),
		Run:    func(ctx context.Context, progress jobs.Progress) error { return m.copy(ctx, &v, progress, member{}) },
		Cancel: func(context.Context) error { return nil }, // A copy that is not finished is undone after a crash too.
		End: func(failure error) error {
			ctx := context.WithoutCancel(m.life)
			release, err := m.locks.Lock(ctx, v.Name)
			if err != nil {
				return err
			}
			defer release()
			if err = m.conclude(ctx, v, failure); !errors.Is(failure, model.ErrCancelled) {
				return err
			}
			if m.cancelled.Store(v.Name, true); m.Ledger.State().Volumes.Get(v.Name).Phase == ledger.Reserved {
				return errors.New("the copy has stopped, and could not be undone: " + err.Error())
			}
			return err
		},
	})
}

// copy makes a Reserved copy, and notes in v what is due in it. Its part is zero unless it is one of a group.
func (m *Manager) copy(ctx context.Context, v *ledger.Volume, progress jobs.Progress, part member) error {
	if placement.Outside(v.Source) {
		return m.populate(ctx, v, progress)
	}
	backend := m.pools.Of(*v)
	// A snapshot never changes, so any number of copies read it at once.
	captured := func() {}
	switch {
	case part.Member != nil:
		captured = part.read
	case v.Together:
		return errHalfTaken
	case m.Ledger.State().Volumes.Get(v.Source).SnapshotAt == 0:
		release, err := m.captures.Lock(ctx, v.Source)
		if err != nil {
			return err
		}
		captured = sync.OnceFunc(release)
	}
	defer captured()
	// A snapshot may have waited long for its turn, and its time must not be earlier than its data.
	if finished, err := backend.Finished(*v); !finished && err == nil {
		if err := m.date(v, time.Now()); err != nil {
			return err
		}
	}
	source := m.Ledger.State().Volumes.Get(v.Source)
	source.Rebinding = true // Its label may come to name another claim while it is read.
	v.Due = ledger.Due{Format: source.Due.Format, Permit: source.Due.Permit, Identity: true, Fill: source.Due.Fill || v.SizeBytes > source.SizeBytes}
	read := func(do func() error) error {
		defer captured()
		if source.Phase != ledger.Ready || source.GrowBytes != 0 || source.SizeBytes > v.SizeBytes {
			return fmt.Errorf("its source %q has grown or gone since it was asked for", v.Source)
		}
		defer failpoint.CopyThawed.Reach()
		return do()
	}
	return backend.Copy(ctx, *v, pool.Source{
		Volume: source, Progress: progress, Grouped: part.Member != nil, Several: part.several,
		Hold: func(freeze bool, capture func() error) (ledger.Volume, error) {
			err := read(func() error { return m.hold(ctx, source, part, freeze, capture) })
			if part.Leave(err); err == nil && part.Member != nil {
				err = m.date(v, part.Moment())
			}
			return *v, err
		},
		Transfer: func(to copier.Sink) (ledger.Volume, error) {
			err := read(func() error {
				result, err := m.capture(ctx, source, copier.Copy{To: to, Size: source.SizeBytes, Member: part.Member, Progress: progress})
				if err != nil || result.Moment.IsZero() {
					return err
				}
				return m.date(v, result.Moment)
			})
			return *v, err
		},
	})
}

// date records the moment that a Reserved copy shows, if it is a snapshot.
func (m *Manager) date(v *ledger.Volume, moment time.Time) error {
	if v.SnapshotAt == 0 {
		return nil
	}
	err := m.Ledger.EditVolume(v.Name, func(record *ledger.Volume) { record.SnapshotAt = moment.UnixNano() })
	if err == nil {
		v.SnapshotAt = moment.UnixNano()
	}
	return err
}

func openRoot(b pool.Locator, v ledger.Volume) (*filesystem.Root, error) {
	device, err := pool.DeviceOf(b, v)
	if err != nil {
		return nil, err
	}
	return filesystem.OpenRoot(device)
}

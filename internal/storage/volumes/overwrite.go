package volumes

import (
	"context"
	"errors"
	"fmt"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
)

// ResumeRollbacks gives each unfinished rollback a job, unless it has one.
func (m *Manager) ResumeRollbacks() {
	for v := range m.Ledger.State().Volumes.All() {
		if v.Rollback.To == "" {
			continue
		}
		m.IfIdle(v.Name, func(v ledger.Volume) {
			if _, fenced := m.fences.Load(v.Name); !fenced {
				m.startRollback(v)
			}
		})
	}
}

// startRollback needs the volume's lock, so whoever has that and finds no job knows that nothing writes the volume.
func (m *Manager) startRollback(v ledger.Volume) {
	record := func() ledger.Volume { return m.Ledger.State().Volumes.Get(v.Name) }
	m.Jobs.Start(jobs.Spec{
		Kind: model.JobRollback, Key: v.Name, Subject: subjectOf(v),
		Due: func() bool { now := record(); return now.Phase == ledger.Ready && now.Rollback.To != "" },
		Run: func(ctx context.Context, progress jobs.Progress) error {
			if !record().Rollback.Written {
				if err := m.overwrite(ctx, v.Name, progress); err != nil {
					return err
				}
			}
			return m.changeLocked(ctx, v.Name, func(v ledger.Volume) error { return m.endRollback(ctx, v) })
		},
	})
}

func (m *Manager) changeLocked(ctx context.Context, name string, change func(ledger.Volume) error) error {
	release, err := m.locks.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer release()
	return change(m.Ledger.State().Volumes.Get(name))
}

// overwrite gives a volume its snapshot's bytes, and zeros after them. It compares both, and writes
// only the chunks that differ, so it can begin again whatever a crash has left.
func (m *Manager) overwrite(ctx context.Context, name string, progress jobs.Progress) error {
	state := m.Ledger.State()
	v := state.Volumes.Get(name)
	snapshot := state.Volumes.Get(v.Rollback.To)
	if v.Rollback.To == ledger.RollbackInDoubt {
		return errors.New("this root is a copy or a backup, so the rollback may have ended long ago: copy what you need from the disk, and roll back again")
	}
	if snapshot.Phase != ledger.Ready {
		return fmt.Errorf("snapshot %q is %w; bring it back, or roll back to another", v.Rollback.To, model.ErrMissing)
	}
	v.Rebinding, snapshot.Rebinding = true, true // A label may come to name another claim meanwhile.
	from, err := m.pools.Of(snapshot).Open(ctx, snapshot, blockdev.ReadOnly)
	if err != nil {
		return fmt.Errorf("snapshot %q cannot be read: %w", snapshot.Name, err)
	}
	defer from.Close()
	backend := m.pools.Of(v)
	if err := m.changeLocked(ctx, name, func(v ledger.Volume) error { return backend.WriteLabel(ctx, v, v) }); err != nil {
		return err
	}
	failpoint.RollbackLabelled.Reach()
	to, err := backend.Open(ctx, v, blockdev.ReadWrite)
	if err != nil {
		return err
	}
	defer to.Close()
	if err := (copier.Copy{From: padded{from, snapshot.SizeBytes}, To: failing{to}, Size: v.SizeBytes, Progress: progress}).Over(ctx, to); err != nil {
		return err
	}
	err = m.changeLocked(ctx, name, func(ledger.Volume) error {
		return m.Ledger.EditVolume(name, func(v *ledger.Volume) { v.Rollback.Written, v.Due = true, dueAfterRollback(*v, snapshot) })
	})
	if err == nil {
		failpoint.RollbackWritten.Reach()
	}
	return err
}

// endRollback lets a volume that is Written be staged. It needs the volume's lock.
func (m *Manager) endRollback(ctx context.Context, v ledger.Volume) error {
	backend, ended := m.pools.Of(v), v
	ended.Rollback.To, ended.Rollback.Written = "", false
	// Detach has a whole disk note what it now holds.
	if err := errors.Join(backend.Detach(v), backend.WriteLabel(ctx, v, ended)); err != nil {
		return err
	}
	failpoint.RollbackUnlabelled.Reach()
	m.Log.Info("rolled a volume back", "volume", v.Name, "snapshot", v.Rollback.To)
	return m.edit(ctx, v.Name, func(v *ledger.Volume) { v.Rollback = ended.Rollback })
}

// padded is a Source that reads zeros past its size.
type padded struct {
	copier.Source
	size int64
}

func (p padded) ReadAt(data []byte, offset int64) (int, error) {
	own := max(0, min(int64(len(data)), p.size-offset))
	if clear(data[own:]); own > 0 {
		if n, err := p.Source.ReadAt(data[:own], offset); err != nil {
			return n, err
		}
	}
	return len(data), nil
}

// failing is a Sink in the middle of whose writes a test can kill berth.
type failing struct{ copier.Sink }

func (f failing) WriteAt(data []byte, offset int64) (int, error) {
	defer failpoint.RollbackAdvanced.Reach()
	return f.Sink.WriteAt(data, offset)
}

package volumes

import (
	"context"
	"errors"

	"berth.io/berth/internal/host/cgroup/iolimit"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/fsck"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// Thaw lets writes go on in the source of each unfinished copy or transfer, or of a standby, which a crash may have left frozen. No copy may be running.
func Thaw(view pool.View) (err error) {
	for v := range view.State.Volumes.All() {
		source, exists := view.State.Volumes.Lookup(v.Source)
		if v.Sending || v.HadStandby {
			source = v
		}
		if v.Sending || v.HadStandby || exists && v.Copying() {
			if root, unmounted := openRoot(view.Of(source), source); unmounted == nil {
				err = errors.Join(err, root.Thaw(), root.Close())
			}
		}
	}
	return err
}

// Recover finishes or undoes what a crash interrupted. It comes before any other call.
func (m *Manager) Recover(ctx context.Context) {
	for _, v := range m.Ledger.State().SortedVolumes() {
		var err error
		switch {
		case v.Copying():
			err = m.recoverCopy(ctx, v)
		case v.Phase == ledger.Reserved && v.Receiving(): // Its transfer makes it, which may take long.
		case v.Phase == ledger.Reserved:
			err = m.build(ctx, v)
		case v.Phase == ledger.Deleting:
			err = m.erase(ctx, v)
		case v.GrowBytes != 0:
			err = m.grow(ctx, v)
		case v.Rebinding:
			err = m.finishRebinding(ctx, v)
		}
		if err == nil && v.Sending {
			err = m.Transfers.noteSending(v.Name)
		}
		if err != nil {
			m.Log.Error("cannot finish an interrupted change", "volume", v.Name, "phase", v.Phase, "error", err)
		}
	}
	m.Transfers.recover(ctx)
}

// recoverCopy undoes a copy that is not all there. The moment that it was to capture has passed, so only its caller may ask again.
func (m *Manager) recoverCopy(ctx context.Context, v ledger.Volume) error {
	if finished, err := m.pools.Of(v).Finished(v); err != nil {
		return err
	} else if finished && !v.Together {
		failure := m.copy(context.WithoutCancel(ctx), &v, func(int64, int64) {}, member{})
		return m.conclude(ctx, v, failure)
	}
	return m.remove(ctx, v)
}

// Tend finishes the changes of claim whose storage was away, and sets staged volumes'
// I/O limits again, since the pods' cgroup may be new. Check reports what stays undone.
func (m *Manager) Tend(ctx context.Context) {
	for v := range m.Ledger.State().Volumes.All() {
		if !v.Rebinding && v.Limits == (placement.IOLimits{}) {
			continue
		}
		m.IfIdle(v.Name, func(v ledger.Volume) {
			if v.Phase != ledger.Ready {
				return
			}
			_ = m.finishRebinding(ctx, v)
			if device, err := pool.DeviceOf(m.pools.Of(v), v); err == nil && pool.InUse(device) {
				_ = iolimit.Host.Set(device.Number, v.Limits)
			}
		})
	}
}

// RepairFilesystems repairs the volumes that are marked as having errors, as far as staging them would.
func (m *Manager) RepairFilesystems(ctx context.Context) (repairs []model.Repair) {
	for _, record := range m.Ledger.State().SortedVolumes() {
		if record.Phase != ledger.Ready || record.Role != "" || !errors.Is(fsck.VolumeErrors(m.pools.Of(record), record), fsck.ErrMarked) {
			continue
		}
		if report, err := m.repairFilesystem(ctx, record.Name); err != nil {
			m.Log.Warn("cannot repair a filesystem", "volume", record.Name, "error", err)
		} else {
			repairs = append(repairs, model.Repair{Subject: "volume " + record.Name, Done: "repaired its filesystem: " + report})
		}
	}
	return repairs
}

func (m *Manager) repairFilesystem(ctx context.Context, name string) (report string, err error) {
	l, err := m.Lock(ctx, name)
	if err != nil {
		return "", err
	}
	defer l.Unlock()
	path, release, err := l.attach(ctx)
	if err != nil {
		return "", err
	}
	if report, err = filesystem.Repair(ctx, l.FSType, path); errors.Is(err, filesystem.ErrDamaged) {
		err = errors.Join(err, l.done(ctx, func(due *ledger.Due) { due.Repair = true }))
	}
	release()
	return report, errors.Join(err, l.Detach(ctx))
}

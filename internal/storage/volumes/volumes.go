// Package volumes takes a volume through its life: reserved, made or copied, staged, grown and
// deleted. It records each change before a pool carries it out, owns the volumes' locks, and
// never asks which kind a pool is.
package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"
	"time"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/keylock"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// buildTimeout bounds mkfs, which goes on when an impatient caller gives up.
const buildTimeout = 30 * time.Minute

// Manager owns a node's volumes and their locks. It is safe for concurrent use.
type Manager struct {
	disks.Env
	// Transfers moves volumes, and copies them to and from other nodes.
	Transfers *Transfers
	// Standbys keeps copies of other nodes' volumes, and refreshes those of this node's.
	Standbys *Standbys
	// Track starts to track the writes to a device. Tests replace it before any copy.
	Track func(device blockdev.Number, size int64) (Tracker, error)

	pools pool.Set
	// life bounds the checks of filesystems.
	life context.Context

	// grouping has the names of the snapshots that are being taken together, and groups a place for each such group. Both come before captures.
	grouping keylock.Locks[string]
	groups   chan struct{}
	// captures is held by a copy from the start of its job until it has read its live source,
	// and by each LockedVolume. It comes before locks.
	captures keylock.Locks[string]
	// locks is held for each change of a volume, and never while one is copied. It comes before a disk's lock.
	locks keylock.Locks[string]
	// cancelled has the names of the copies that an operator has cancelled, until they are deleted.
	cancelled sync.Map
	// contents has the Content of each volume that is about to be populated.
	contents sync.Map
	// fences has the names of the volumes whose pods a rollback is stopping, each with that of its snapshot.
	fences sync.Map
	// imports is held for the import of a claim. Nobody waits for it.
	imports keylock.Locks[model.Binding]
}

// New returns the Manager of the volumes in those pools, which lasts as long as life.
func New(life context.Context, manager *disks.Manager, pools pool.Set) *Manager {
	m := &Manager{Env: manager.Env, Track: track, pools: pools, life: life, groups: make(chan struct{}, groupsAtOnce)}
	m.Transfers, m.Standbys = newTransfers(m), newStandbys(m)
	return m
}

// Get returns one volume as the ledger has it, or model.ErrNotFound.
func (m *Manager) Get(name string) (model.Volume, error) {
	v, exists := m.Ledger.State().Volumes.Lookup(name)
	if !exists {
		return model.Volume{}, fmt.Errorf("volume %q: %w", name, model.ErrNotFound)
	}
	return v.Model(m.NodeID), nil
}

// Create reserves the volume unless that is done, and formats it or copies its source unless
// that is done. If it cannot be made, its reservation ends too. It fails as Reserve does, among other errors.
//
// A copy is a job, which goes on if ctx ends, and which the same call joins again. Once that has
// been cancelled, Create fails with model.ErrCancelled until the name is deleted or berth restarts.
func (m *Manager) Create(ctx context.Context, demand placement.Demand) (model.Volume, error) {
	job, err := m.begin(ctx, demand)
	if job != nil {
		if err = job.Wait(ctx); err != nil {
			err = fmt.Errorf("create volume %q: %w", demand.Name, err)
		}
	}
	if err != nil {
		return model.Volume{}, err
	}
	// It may have been deleted since.
	if v := m.Ledger.State().Volumes.Get(demand.Name); v.Phase == ledger.Ready {
		return v.Model(m.NodeID), nil
	}
	return model.Volume{}, fmt.Errorf("volume %q: %w", demand.Name, model.ErrNotFound)
}

// begin makes the volume, or returns the job that does.
func (m *Manager) begin(ctx context.Context, demand placement.Demand) (*jobs.Job, error) {
	release, err := m.locks.Lock(ctx, slices.Compact([]string{demand.Name, cmp.Or(demand.Source, demand.Name)})...)
	if err != nil {
		return nil, err
	}
	defer release()
	// A job that has just undone its copy must not be taken for the next one's.
	if _, err := m.Get(demand.Name); err != nil {
		if job := findCopy(m.Jobs, demand.Name); job != nil {
			_ = job.Wait(ctx) // It needs no lock by now.
		}
	}
	records, err := m.reserve(ctx, []placement.Demand{demand})
	if err != nil {
		return nil, err
	}
	switch v := records[0]; {
	case v.Phase != ledger.Reserved:
		err = m.pools.Of(v).Committed(ctx, v, v)
	case v.Copying():
		return m.startCopy(v), nil
	default:
		err = m.build(ctx, v)
	}
	if err != nil {
		return nil, fmt.Errorf("create volume %q: %w", demand.Name, err)
	}
	return nil, nil
}

// build makes a Reserved volume that has no source. It needs the volume's lock.
func (m *Manager) build(ctx context.Context, v ledger.Volume) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), buildTimeout)
	defer cancel()
	return m.conclude(ctx, v, m.pools.Of(v).Create(ctx, v))
}

// conclude commits a Reserved volume that has been made, or undoes one that has failed to be. It needs the volume's lock.
func (m *Manager) conclude(ctx context.Context, v ledger.Volume, failure error) error {
	switch _, retry := errors.AsType[pool.Retry](failure); {
	case retry:
		return failure
	case errors.Is(failure, fs.ErrExist):
		return errors.Join(failure, m.edit(ctx, v.Name, nil))
	case failure != nil:
		return errors.Join(failure, m.remove(ctx, v))
	}
	failpoint.CreateMade.Reach()
	return m.edit(ctx, v.Name, func(record *ledger.Volume) { record.Phase, record.Due = ledger.Ready, v.Due })
}

// edit commits a change to a volume's record, or with nil its removal, and tells its pool. It needs the volume's lock.
func (m *Manager) edit(ctx context.Context, name string, change func(*ledger.Volume)) (err error) {
	before := m.Ledger.State().Volumes.Get(name)
	if change != nil {
		err = m.Ledger.EditVolume(name, change)
	} else {
		err = m.Ledger.Commit(func(state ledger.State) error { state.DropVolume(name); return nil })
	}
	if err != nil {
		return err
	}
	var after ledger.Volume
	if change != nil {
		after = m.Ledger.State().Volumes.Get(name)
	}
	if before.Phase == ledger.Reserved && after.Phase == ledger.Ready {
		failpoint.CreateCommitted.Reach()
	}
	return m.pools.Of(before).Committed(ctx, before, after)
}

// IfIdle implements pool.Volumes.
func (m *Manager) IfIdle(name string, do func(ledger.Volume)) {
	if release, busy := m.locks.Try(name); busy == nil {
		defer release()
		do(m.Ledger.State().Volumes.Get(name))
	}
}

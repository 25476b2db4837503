package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/transfer"
)

// smallSector is the sector size of a file volume that records none.
const smallSector = 512

var errSuperseded = errors.New("the copy has begun again, or has ended")

// Receiver fills an Incoming copy. It implements transfer.Target.
type Receiver struct {
	t    *Transfers
	name string
	size int64

	// unsynced is the first failure to sync.
	unsynced atomic.Pointer[error]

	// mu is shared by writes, and guards the rest.
	mu      sync.RWMutex
	bytes   pool.Bytes
	replica *copier.Replica
	session transfer.Session
}

// Receive makes the Incoming copy of a demand unless that is done, and returns its Receiver for a
// source of that size. After a restart it first reads all that has arrived. It fails as Create does.
func (t *Transfers) Receive(ctx context.Context, d placement.Demand, sourceBytes int64) (*Receiver, error) {
	id := d.Incoming.Transfer
	t.mu.Lock()
	r := t.receivers[id]
	t.mu.Unlock()
	if r != nil {
		return r, nil
	}
	volumes := t.m.Ledger.State().Volumes
	before, exists := volumes.Lookup(d.Name)
	if exists && (!before.Arriving() || before.Committing()) {
		return nil, fmt.Errorf("volume %q %w", d.Name, model.ErrConflict)
	}
	if v, here := volumes.Lookup(d.Incoming.Of); here && v.Epoch >= d.Incoming.Epoch {
		return nil, fmt.Errorf("volume %q %w: it has moved here", v.Name, model.ErrConflict)
	}
	if _, err := t.m.Create(ctx, d); err != nil {
		return nil, err
	}
	v := t.m.Ledger.State().Volumes.Get(d.Name)
	if sourceBytes <= 0 || sourceBytes > v.SizeBytes {
		return nil, fmt.Errorf("%w copy: it has %d bytes, and its source %d", model.ErrInvalid, v.SizeBytes, sourceBytes)
	}
	bytes, err := t.m.pools.Of(v).Open(ctx, v, blockdev.ReadWrite)
	if err != nil {
		return nil, err
	}
	soilable, may := t.m.pools.Of(v).(pool.Soilable)
	replica, err := copier.NewReplica(ctx, bytes, sourceBytes, id, before.Phase != ledger.Ready && (!may || !soilable.Soiled(v)))
	if err != nil {
		return nil, errors.Join(err, bytes.Close())
	}
	r = &Receiver{t: t, name: v.Name, size: sourceBytes, bytes: bytes, replica: replica}
	t.mu.Lock()
	t.receivers[id] = r
	t.mu.Unlock()
	failpoint.MoveOpened.Reach()
	return r, nil
}

func (r *Receiver) record() ledger.Volume { return r.t.m.Ledger.State().Volumes.Get(r.name) }

// Begin implements transfer.Target.
func (r *Receiver) Begin(ctx context.Context, session transfer.Session, offer transfer.Offer, read func(io.Reader) error) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.replica == nil {
		return errSuperseded
	}
	if offer.SizeBytes != r.size {
		return fmt.Errorf("%w copy: its source has %d bytes, and had %d when the copy was asked for", model.ErrInvalid, offer.SizeBytes, r.size)
	}
	edit := func(change func(*ledger.Volume)) error { return r.edit(ctx, failpoint.MoveOpened, change) }
	if err := matchSectors(r.record(), r.bytes, offer.SectorBytes, edit); err != nil {
		return err
	}
	r.session = session
	return read(r.replica.Sums())
}

// matchSectors gives a file its source's sectors where its content counts in them, and refuses a device that has others.
func matchSectors(v ledger.Volume, bytes pool.Bytes, sectorBytes uint32, edit func(func(*ledger.Volume)) error) error {
	if sectorBytes == sectorOf(v, bytes) || v.FSType != "" && !v.Encrypted {
		return nil
	}
	if err := checkSectors(v, sectorBytes, bytes.SectorBytes()); err != nil {
		return err
	}
	return edit(func(v *ledger.Volume) {
		if v.SectorBytes = sectorBytes; sectorBytes == smallSector {
			v.SectorBytes = 0
		}
	})
}

func sectorOf(v ledger.Volume, bytes pool.Bytes) uint32 {
	return cmp.Or(bytes.SectorBytes(), v.SectorBytes, smallSector)
}

// checkSectors refuses a raw or encrypted copy whose sectors cannot be its source's. Those of a file, which are zero, can be of either common size.
func checkSectors(v ledger.Volume, source, own uint32) error {
	if source == own || own == 0 && (source == smallSector || source == 8*smallSector) {
		return nil
	}
	return fmt.Errorf("%w copy: its source has sectors of %d bytes, and pool %q would give it others, on which its content may be unreadable", model.ErrInvalid, source, v.Pool)
}

func (r *Receiver) edit(ctx context.Context, recorded failpoint.Point, change func(*ledger.Volume)) error {
	release, err := r.t.m.locks.Lock(ctx, r.name)
	if err != nil {
		return err
	}
	defer release()
	if v := r.record(); v.Phase != ledger.Ready || !v.Arriving() {
		return errSuperseded
	}
	return r.t.assume(ctx, r.name, func(ledger.State) error { return nil }, change, recorded)
}

func (r *Receiver) check(session transfer.Session) error {
	if r.replica == nil || session != r.session {
		return errSuperseded
	}
	return nil
}

// Write implements transfer.Target.
func (r *Receiver) Write(_ context.Context, session transfer.Session, offset, length int64, data io.Reader) error {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if err := r.check(session); err != nil {
		return err
	}
	if r.record().Role != model.Incoming {
		return fmt.Errorf("%w copy: its source has changed since it was complete", model.ErrInvalid)
	}
	defer failpoint.MoveWritten.Reach()
	return r.replica.Receive(data, offset, length)
}

// Sync implements transfer.Target.
func (r *Receiver) Sync(_ context.Context, session transfer.Session) error {
	r.mu.RLock()
	defer r.mu.RUnlock()
	if err := r.check(session); err != nil {
		return err
	}
	return r.sync()
}

// sync makes a failure final, since the next would succeed although writes are lost.
func (r *Receiver) sync() error {
	if err := r.bytes.Sync(); err != nil {
		r.unsynced.CompareAndSwap(nil, &err)
	}
	if err := r.unsynced.Load(); err != nil {
		return fmt.Errorf("%w copy: %w", model.ErrInvalid, *err)
	}
	return nil
}

// Finish implements transfer.Target.
func (r *Receiver) Finish(ctx context.Context, session transfer.Session, summary transfer.Summary) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err := r.check(session); err != nil {
		return err
	}
	if r.replica.Digest() != summary.Digest {
		return errors.New("what has arrived is not what was sent")
	}
	if err := r.sync(); err != nil {
		return err
	}
	return r.edit(context.WithoutCancel(ctx), failpoint.MoveReceived, func(v *ledger.Volume) {
		v.Role, v.Due, v.HadStandby = model.Received, summary.Due, summary.HadStandby
		v.Due.Fill = v.Due.Fill || v.SizeBytes > r.size
		if v.Of == "" {
			v.Due.Identity, v.Due.Repair = true, false
		}
		if v.SnapshotAt != 0 {
			v.SnapshotAt = cmp.Or(summary.SnapshotAt, v.SnapshotAt)
		}
	})
}

func (r *Receiver) close() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.replica != nil {
		r.replica.Close()
		_ = r.bytes.Close() // Finish has synced what matters.
		r.replica = nil
	}
}

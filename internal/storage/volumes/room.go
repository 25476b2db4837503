package volumes

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// room is the volumes that have a standby's journal, one after the other, as a journal.Room.
type room struct {
	m  *Manager
	id string

	mu    sync.RWMutex
	parts []roomPart
	size  int64
}

type roomPart struct {
	pool.Bytes
	size int64
}

// openRoom opens the parts that the ledger has. There may be none.
func (m *Manager) openRoom(ctx context.Context, id string) (*room, error) {
	r := &room{m: m, id: id}
	for r.record(len(r.parts)).Phase == ledger.Ready {
		if err := r.openNext(ctx); err != nil {
			r.close()
			return nil, fmt.Errorf("open its journal: %w", err)
		}
	}
	return r, nil
}

func (r *room) record(part int) ledger.Volume {
	return r.m.Ledger.State().Volumes.Get(model.JournalName(r.id, part))
}

func (r *room) openNext(ctx context.Context) error {
	v := r.record(len(r.parts))
	bytes, err := r.m.pools.Of(v).Open(ctx, v, blockdev.ReadWrite)
	if err == nil {
		r.parts, r.size = append(r.parts, roomPart{bytes, v.SizeBytes}), r.size+v.SizeBytes
	}
	return err
}

// Reserve adds parts in the pool of the first.
func (r *room) Reserve(bytes int64) error {
	r.mu.RLock()
	enough := r.size >= bytes
	if r.mu.RUnlock(); enough {
		return nil
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for r.size < bytes {
		v := r.m.Ledger.State().Volumes.Get(model.StandbyName(r.id))
		standby := placement.Demand{ClaimNamespace: v.ClaimNamespace, ClaimName: v.ClaimName, Bytes: v.SizeBytes, Incoming: placement.Incoming{Transfer: r.id}}
		d := model.JournalDemand(standby, r.record(0).Pool, len(r.parts))
		// A crash may have left one that is half made, or half erased.
		err := r.m.removeCopy(r.m.life, d.Name)
		if err == nil {
			_, err = r.m.Create(r.m.life, d)
		}
		if err == nil {
			err = r.openNext(r.m.life)
		}
		if err != nil {
			return fmt.Errorf("more has changed than its journal holds, and that cannot grow: %v", err) //nolint:errorlint // No cause is final.
		}
	}
	return nil
}

// trim gives back the parts beyond that size. Nothing else may use the room meanwhile.
func (r *room) trim(ctx context.Context, bytes int64) error {
	for last := len(r.parts) - 1; last > 0 && r.size-r.parts[last].size >= bytes; last-- {
		_ = r.parts[last].Close() // Nothing in it is wanted.
		r.parts, r.size = r.parts[:last], r.size-r.parts[last].size
		if err := r.m.removeCopy(ctx, model.JournalName(r.id, last)); err != nil {
			return err
		}
	}
	return nil
}

func (r *room) each(data []byte, offset int64, do func(pool.Bytes, []byte, int64) (int, error)) (done int, _ error) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	for _, part := range r.parts {
		if length := min(int64(len(data)-done), part.size-offset); length > 0 {
			n, err := do(part, data[done:][:length], offset)
			if done += n; err != nil {
				return done, err
			}
		}
		offset = max(0, offset-part.size)
	}
	if done < len(data) {
		return done, io.ErrUnexpectedEOF
	}
	return done, nil
}

func (r *room) ReadAt(data []byte, offset int64) (int, error) {
	return r.each(data, offset, pool.Bytes.ReadAt)
}

func (r *room) WriteAt(data []byte, offset int64) (int, error) {
	return r.each(data, offset, pool.Bytes.WriteAt)
}

func (r *room) Sync() (err error) {
	r.mu.RLock()
	defer r.mu.RUnlock()
	for _, part := range r.parts {
		err = errors.Join(err, part.Sync())
	}
	return err
}

func (r *room) close() {
	for _, part := range r.parts {
		_ = part.Close() // The journal has synced what matters.
	}
}

// removeCopy erases a standby or a part of a journal, if there is one of that name.
func (m *Manager) removeCopy(ctx context.Context, name string) error {
	release, err := m.locks.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer release()
	v, exists := m.Ledger.State().Volumes.Lookup(name)
	switch {
	case !exists:
		return nil
	case !v.StandsBy():
		return fmt.Errorf("%q is %w by a move", name, model.ErrInUse)
	}
	if err := m.Transfers.checkCurrent(v); err != nil {
		return err
	}
	return m.remove(ctx, v)
}

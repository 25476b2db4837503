// Package ledger records who owns which disk and volume on one node, durably.
// It refuses any change that would give a disk two owners, and never touches
// the storage that it describes.
package ledger

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"go.etcd.io/bbolt"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/model"
)

// Ledger is an open ledger file. It is safe for concurrent use.
type Ledger struct {
	db      *bbolt.DB
	state   atomic.Pointer[State]
	changed atomic.Pointer[chan struct{}]

	// writing is held for a commit, and guards digest and broken.
	writing sync.Mutex
	digest  digest
	broken  error

	// mirroring is held while the mirror is read or saved, and guards mirrored.
	mirroring sync.Mutex
	mirror    Mirror
	mirrored  Owners
}

// Create writes a ledger that holds state. The file appears whole or not at all.
func Create(path string, state State) error {
	if err := state.Validate(); err != nil {
		return err
	}
	draft := path + ".new"
	if err := files.Remove(draft); err != nil {
		return err
	}
	db, err := bbolt.Open(draft, 0o600, nil)
	if err != nil {
		return fmt.Errorf("create the ledger %s: %w", path, err)
	}
	for _, name := range state.Volumes.Names() {
		state.Volumes.changed[name] = true
	}
	err = db.Update(func(tx *bbolt.Tx) error { return store(tx, State{}, state, new(digest)) })
	if err := errors.Join(err, db.Close()); err != nil {
		return fmt.Errorf("create the ledger %s: %w", path, err)
	}
	if err := os.Rename(draft, path); err != nil {
		return err
	}
	return durable.SyncDir(filepath.Dir(path))
}

// Open opens a ledger for writing, once Read has found it sound. The caller
// keeps other writers away.
func Open(path string, mirror Mirror) (*Ledger, error) {
	state, sum, err := read(path)
	if err != nil {
		return nil, err
	}
	db, err := bbolt.Open(path, 0o600, &bbolt.Options{Timeout: 10 * time.Second})
	if err != nil {
		return nil, fmt.Errorf("open the ledger %s: %w", path, err)
	}
	l := &Ledger{db: db, digest: sum, mirror: mirror}
	l.changed.Store(new(make(chan struct{})))
	l.state.Store(&state)
	return l, nil
}

// State returns the last commit. It is shared, so nobody changes it.
func (l *Ledger) State() State { return *l.state.Load() }

// Changed returns a channel that is closed at the next commit or Announce. Call it before reading what it is to watch.
func (l *Ledger) Changed() <-chan struct{} { return *l.changed.Load() }

// Announce wakes those who wait on Changed, for a change that the ledger does not record.
func (l *Ledger) Announce() { close(*l.changed.Swap(new(make(chan struct{})))) }

// Until calls look now and after each change, until it is done or fails, or ctx ends.
func (l *Ledger) Until(ctx context.Context, look func() (done bool, _ error)) error {
	for {
		changed := l.Changed()
		if done, err := look(); done || err != nil {
			return err
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// PutDisk commits a disk's record.
func (l *Ledger) PutDisk(d Disk) error {
	return l.EditDisk(d.ID, func(record *Disk) { *record = d })
}

// EditDisk commits a change to a disk's record.
func (l *Ledger) EditDisk(id model.DiskID, edit func(*Disk)) error {
	return l.Commit(func(state State) error {
		record := state.Disks[id]
		edit(&record)
		state.PutDisk(record)
		return nil
	})
}

// EditDisks calls edit with each disk that has a record, and commits the changes together.
func (l *Ledger) EditDisks(edit func(*Disk)) error {
	return l.Commit(func(state State) error {
		for id, record := range state.Disks {
			if edit(&record); record != state.Disks[id] {
				state.PutDisk(record)
			}
		}
		return nil
	})
}

// EditVolume commits a change to a volume's record.
func (l *Ledger) EditVolume(name string, edit func(*Volume)) error {
	return l.Commit(func(state State) error {
		record := state.Volumes.Get(name)
		edit(&record)
		state.Volumes.Put(record)
		return nil
	})
}

// Commit lets change edit a copy of the state, and stores all of its edits or
// none, durably, before it returns. Commits run one at a time.
func (l *Ledger) Commit(change func(State) error) error {
	l.writing.Lock()
	defer l.writing.Unlock()
	if l.broken != nil {
		return l.broken
	}
	old := l.State()
	next := State{Generation: old.Generation + 1, Volumes: old.Volumes.Clone(), Disks: maps.Clone(old.Disks)}
	if err := change(next); err != nil {
		return err
	}
	suspects := maps.Values(next.Volumes.only(next.Volumes.changed))
	if !maps.Equal(old.Disks, next.Disks) {
		suspects = next.Volumes.All()
	} else if len(next.Volumes.changed) == 0 {
		return nil
	}
	if err := next.validate(suspects); err != nil {
		return fmt.Errorf("the ledger refuses the change: %w", err)
	}
	sum := l.digest
	if err := l.db.Update(func(tx *bbolt.Tx) error { return store(tx, old, next, &sum) }); err != nil {
		err = fmt.Errorf("write the ledger %s: %w", l.db.Path(), err)
		if !l.holds(l.digest) {
			l.broken = fmt.Errorf("%w; the change may have been recorded all the same, so restart berth", err)
		}
		return err
	}
	l.digest = sum
	l.state.Store(&next)
	l.Announce()
	return nil
}

// holds says whether the file's last commit has that digest.
func (l *Ledger) holds(want digest) bool {
	return l.db.View(func(tx *bbolt.Tx) error {
		if h, err := loadHeader(tx); err != nil || h.Digest != want.String() {
			return ErrCorrupt
		}
		return nil
	}) == nil
}

// Close closes the file.
func (l *Ledger) Close() error { return l.db.Close() }

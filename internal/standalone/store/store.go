// Package store keeps a standalone node's objects, in memory and in one bbolt
// file. It never looks at what an object means.
package store

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"berth.io/berth/internal/durable"
	"berth.io/berth/internal/manifest"
)

// format is the version of the file's layout: each object as JSON, under its key.
const format = "1"

const (
	metaBucket   = "meta"
	formatKey    = "format"
	objectBucket = "objects"
)

// Store is a set of objects that changes one transaction at a time.
type Store struct {
	db      *bolt.DB
	lasting func(manifest.Key) bool
	writing sync.Mutex
	current atomic.Pointer[version]
}

type version struct {
	objects Objects
	// outdated is closed once there is a newer version.
	outdated chan struct{}
}

// Open reads the store at path, making it if there is none. Changes to objects
// that are not lasting stay in memory, and leave the file's copy as it is.
func Open(path string, lasting func(manifest.Key) bool) (*Store, error) {
	objects, err := Load(path)
	if err != nil {
		return nil, err
	}
	db, err := bolt.Open(path, 0o600, &bolt.Options{Timeout: time.Second})
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	s := &Store{db: db, lasting: lasting}
	s.current.Store(&version{objects, make(chan struct{})})
	if err := durable.SyncDir(filepath.Dir(path)); err != nil {
		return nil, errors.Join(err, db.Close())
	}
	return s, nil
}

// Load reads the store at path, and changes nothing. A missing one is empty, and
// one that is open is durable.ErrLocked.
func Load(path string) (objects Objects, err error) {
	objects = Objects{}
	if info, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) || err == nil && info.Size() == 0 {
		return objects, nil
	}
	// bbolt panics on a damaged page, and faults on a missing one.
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if damage := recover(); damage != nil {
			err = fmt.Errorf("it is damaged: %v", damage)
		}
		if err != nil {
			err = fmt.Errorf("read %s: %w", path, err)
		}
	}()
	db, err := bolt.Open(path, 0, &bolt.Options{ReadOnly: true, Timeout: time.Second})
	if errors.Is(err, bolterrors.ErrTimeout) {
		return nil, durable.ErrLocked
	} else if err != nil {
		return nil, err
	}
	defer db.Close()
	return objects, db.View(func(tx *bolt.Tx) error { return load(tx, objects) })
}

func load(tx *bolt.Tx, objects Objects) error {
	meta := tx.Bucket([]byte(metaBucket))
	if meta == nil {
		return nil
	}
	if found := string(meta.Get([]byte(formatKey))); found != format {
		return fmt.Errorf("its format is %q, and this berth reads %q: use the berth that wrote it, or a newer one", found, format)
	}
	return tx.Bucket([]byte(objectBucket)).ForEach(func(key, value []byte) error {
		object, err := decode(value)
		if err != nil {
			return fmt.Errorf("%s: %w", key, err)
		}
		objects.Put(object)
		return nil
	})
}

// Close closes the file.
func (s *Store) Close() error { return s.db.Close() }

// Snapshot returns the objects as they are now.
func (s *Store) Snapshot() Objects { return s.current.Load().objects }

// Watch is Snapshot, with a channel that is closed at the next change.
func (s *Store) Watch() (Objects, <-chan struct{}) {
	v := s.current.Load()
	return v.objects, v.outdated
}

// Update lets change put and delete objects in a copy of the set, and then makes
// that the store's, durably. If either fails, nothing has changed.
func (s *Store) Update(change func(Objects) error) error { return s.update(change, s.lasting) }

// Note is Update for changes that need not outlast this process.
func (s *Store) Note(change func(Objects) error) error {
	return s.update(change, func(manifest.Key) bool { return false })
}

func (s *Store) update(change func(Objects) error, lasting func(manifest.Key) bool) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	old := s.current.Load()
	next := old.objects.Clone()
	if err := change(next); err != nil {
		return err
	}
	changed, writes := false, Objects{}
	for _, side := range []Objects{old.objects, next} {
		for key := range side {
			if old.objects[key] != next[key] {
				changed = true
				if lasting(key) {
					writes[key] = next[key]
				}
			}
		}
	}
	if len(writes) > 0 {
		if err := s.db.Update(func(tx *bolt.Tx) error { return write(tx, writes) }); err != nil {
			return fmt.Errorf("write %s: %w", s.db.Path(), err)
		}
	}
	if changed {
		s.current.Store(&version{next, make(chan struct{})})
		close(old.outdated)
	}
	return nil
}

// write deletes the keys whose object is nil.
func write(tx *bolt.Tx, writes Objects) error {
	bucket := tx.Bucket([]byte(objectBucket))
	if bucket == nil {
		meta, err := tx.CreateBucket([]byte(metaBucket))
		if err != nil {
			return err
		}
		if bucket, err = tx.CreateBucket([]byte(objectBucket)); err != nil {
			return err
		}
		if err := meta.Put([]byte(formatKey), []byte(format)); err != nil {
			return err
		}
	}
	for key, object := range writes {
		name := []byte(key.Kind + "/" + key.Namespace + "/" + key.Name)
		data, err := json.Marshal(object)
		if object == nil {
			err = bucket.Delete(name)
		} else if err == nil {
			err = bucket.Put(name, data)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

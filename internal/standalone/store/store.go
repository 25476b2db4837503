// Package store keeps a standalone node's objects, in memory and in one bbolt
// file. It never looks at what an object means.
package store

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"
	"golang.org/x/sys/unix"
	"k8s.io/apimachinery/pkg/util/sets"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/model/manifest"
)

// Store is a set of objects that changes one transaction at a time.
type Store struct {
	path    string
	lasting func(manifest.Key) bool
	current atomic.Pointer[version]

	// writing guards the rest.
	writing sync.Mutex
	db      *bolt.DB
	// file is what the file holds, and left how it looked after the last write.
	file Contents
	left os.FileInfo
}

type version struct {
	objects Objects
	// outdated is closed once there is a newer version.
	outdated chan struct{}
}

// Open reads the store at path, making a Partial one if there is none. Changes to
// objects that are not lasting stay in memory, and leave the file's copy as it is.
func Open(path string, lasting func(manifest.Key) bool) (*Store, error) {
	contents, err := Read(path)
	if errors.Is(err, fs.ErrNotExist) || err == nil && contents.State == Partial && contents.Objects.Len() == 0 {
		contents.State = Partial
		err = Create(path, contents)
	}
	if err != nil {
		return nil, err
	}
	s := &Store{path: path, lasting: lasting, file: contents}
	s.current.Store(&version{contents.Objects.With(), make(chan struct{})})
	if err := s.open(); err != nil {
		return nil, err
	}
	return s, nil
}

func (s *Store) open() error {
	db, err := bolt.Open(s.path, 0o600, &bolt.Options{Timeout: time.Second})
	if errors.Is(err, bolterrors.ErrTimeout) {
		err = durable.ErrLocked
	}
	if err != nil {
		return fmt.Errorf("open %s: %w", s.path, err)
	}
	s.db = db
	s.left, _ = os.Stat(s.path) // Without it, the file is written afresh.
	return nil
}

// Load returns the objects at path, and changes nothing. A missing store is empty, and
// one that is open is durable.ErrLocked.
func Load(path string) (Objects, error) {
	file, err := os.Open(path)
	if errors.Is(err, fs.ErrNotExist) {
		return Objects{}, nil
	} else if err != nil {
		return Objects{}, err
	}
	defer file.Close()
	if errors.Is(unix.Flock(int(file.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK) {
		return Objects{}, durable.ErrLocked
	}
	contents, err := Read(path)
	return contents.Objects, err
}

// State returns the file's state.
func (s *Store) State() State {
	s.writing.Lock()
	defer s.writing.Unlock()
	return s.file.State
}

// Complete adds objects to the file, lasting or not, and makes it Complete, in one commit.
func (s *Store) Complete(more ...manifest.Object) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	next := Contents{s.file.Objects.With(more...), Complete}
	if err := s.commit(next.write); err != nil {
		return err
	}
	s.file = next
	s.publish(s.Snapshot().With(more...))
	return nil
}

// Restore writes the file afresh if it is missing, damaged or another's work, and
// reports whether it was. Unless thorough, it goes by the file's metadata, and reads nothing.
func (s *Store) Restore(thorough bool) (bool, error) {
	s.writing.Lock()
	defer s.writing.Unlock()
	if !s.touched() {
		if !thorough {
			return false, nil
		}
		if _, err := Read(s.path); !errors.Is(err, ErrDamaged) {
			return false, nil
		}
	}
	return true, s.rewrite()
}

// touched says whether something else has changed the file. bbolt maps it into
// memory, so it would crash on one that is cut short.
func (s *Store) touched() bool {
	now, err := os.Stat(s.path)
	return err != nil || !os.SameFile(now, s.left) || now.Size() != s.left.Size() || !now.ModTime().Equal(s.left.ModTime())
}

func (s *Store) rewrite() error {
	next := s.file
	if next.State == Unverified {
		next.State = Partial
	}
	if err := Create(s.path, next); err != nil {
		return err
	}
	s.file = next
	_ = s.db.Close() // Its file is gone.
	return s.open()
}

func (s *Store) commit(change func(*bolt.Tx) error) error {
	if s.touched() {
		if err := s.rewrite(); err != nil {
			return err
		}
	}
	err := s.db.Update(change)
	s.left, _ = os.Stat(s.path) // Without it, the file is written afresh.
	if err != nil {
		return fmt.Errorf("write %s: %w", s.path, err)
	}
	return nil
}

// Close closes the file, and leaves it sound.
func (s *Store) Close() error {
	_, err := s.Restore(true)
	return errors.Join(err, s.db.Close())
}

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

// Edit is Update for a change that cannot fail.
func (s *Store) Edit(change func(Objects)) error { return s.Update(infallible(change)) }

// Note is Edit for changes that need not outlast this process.
func (s *Store) Note(change func(Objects)) error {
	return s.update(infallible(change), func(manifest.Key) bool { return false })
}

func infallible(change func(Objects)) func(Objects) error {
	return func(objects Objects) error { change(objects); return nil }
}

func (s *Store) update(change func(Objects) error, lasting func(manifest.Key) bool) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	old := s.Snapshot()
	next := old.With()
	next.written = sets.New[manifest.Key]()
	if err := change(next); err != nil {
		return err
	}
	changed := slices.DeleteFunc(next.written.UnsortedList(), func(key manifest.Key) bool { return old.At(key) == next.At(key) })
	if len(changed) == 0 {
		return nil
	}
	if saved := slices.DeleteFunc(changed, func(key manifest.Key) bool { return !lasting(key) }); len(saved) > 0 {
		if err := s.commit(func(tx *bolt.Tx) error { return write(tx, next, saved) }); err != nil {
			return err
		}
		for _, key := range saved {
			s.file.Objects.set(key, next.At(key))
		}
	}
	next.written = nil
	s.publish(next)
	return nil
}

func (s *Store) publish(objects Objects) {
	close(s.current.Swap(&version{objects, make(chan struct{})}).outdated)
}

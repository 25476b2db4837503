package rootdir

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// At returns the root at a path, with no identity.
func At(path string) Root { return Root{Ref: Ref{Path: path}} }

// File returns the path of one of storage's own files.
func (r Root) File(name string) string { return filepath.Join(r.Path, "storage", name) }

// IdentityPath returns where the Root is stored.
func (r Root) IdentityPath() string { return r.File("root.json") }

// LedgerPath returns where the ledger is.
func (r Root) LedgerPath() string { return r.File("ledger.db") }

// PoolsPath returns where the Pools in force are stored.
func (r Root) PoolsPath() string { return r.File("pools.json") }

// Mirror returns the mirror that the root itself keeps.
func (r Root) Mirror() ledger.FileMirror {
	return ledger.FileMirror(filepath.Join(r.Path, "owners.json"))
}

// LinkDir returns the directory of the links to pods' disks.
func (r Root) LinkDir() string { return filepath.Join(r.Path, "disks") }

// Link returns the path that leads to a disk while a pod or a claim holds it.
func (r Root) Link(id model.DiskID) string { return filepath.Join(r.LinkDir(), id.Short()) }

// Lock makes the root if need be, and keeps other processes from it until the file is closed.
func (r Root) Lock() (*os.File, error) {
	if err := os.MkdirAll(r.Path, 0o755); err != nil {
		return nil, err
	}
	if err := errors.Join(os.MkdirAll(r.File(""), 0o700), durable.SyncDir(r.Path)); err != nil {
		return nil, err
	}
	// A child that the last holder was forking keeps the lock until it execs or dies.
	for pause := time.Millisecond; ; pause *= 2 {
		lock, err := durable.Lock(r.File("lock"))
		if !errors.Is(err, durable.ErrLocked) {
			return lock, err
		}
		if pause > time.Second/2 {
			return nil, fmt.Errorf("the storage under %s is %w", r.Path, durable.ErrLocked)
		}
		time.Sleep(pause)
	}
}

// SetAside gives a corrupt file a name that nothing reads.
func SetAside(path string) (kept string, _ error) {
	kept = path + ".corrupt-" + time.Now().UTC().Format("20060102T150405.000000000Z")
	if err := os.Rename(path, kept); err != nil {
		return "", err
	}
	return kept, durable.SyncDir(filepath.Dir(path))
}

// SameFile says whether both paths lead to one file.
func SameFile(a, b string) bool {
	first, errA := os.Stat(a)
	second, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(first, second)
}

// StampOf returns the zero Stamp for a file that is not there.
func StampOf(path string) durable.Stamp {
	stamp, _ := durable.StampOf(path)
	return stamp
}

package file

import (
	"cmp"
	"crypto/rand"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/rootdir"
)

// directoryRecord is what a root remembers of a file pool's directory, so that
// it knows the directory from a bare mount point even while it holds no volume.
type directoryRecord struct {
	// ID is its marker's.
	ID    string        `json:"id,omitempty"`
	Stamp durable.Stamp `json:"stamp,omitzero"`
	// OnRoot says that it was on the root's own mount, so it cannot have been unmounted.
	OnRoot bool `json:"onRoot,omitempty"`
	// NoFallocate says that its filesystem was tried, and set no space aside.
	NoFallocate bool `json:"noFallocate,omitempty"`
	// Foreign says that it was found to be another root's. That root may have moved since.
	Foreign bool `json:"foreign,omitempty"`
}

type storedDirectories struct {
	Version int `json:"version"`
	// Directories has those under the root by their relative paths.
	Directories map[string]directoryRecord `json:"directories"`
	// Eviction lets a command measure the pools as the node does.
	Eviction *model.Eviction `json:"eviction,omitempty"`
}

// Options are a node's settings for its file pools.
type Options struct {
	// Eviction is what they leave free. The default is what it last was on this root.
	Eviction *model.Eviction
	// HostRoot is the machine's /, if berth is in a container.
	HostRoot string
	// Repaired is told of what is put right unasked.
	Repaired func(subject, done string)
}

// Directories knows which directories are a root's, and keeps its directories.json. It is safe for concurrent use.
type Directories struct {
	disks.Host
	Options
	// marking is held while a directory is marked or the file is written, and guards probed.
	marking sync.Mutex
	// probed holds the IDs of the directories in which this process has tried fallocate.
	probed map[string]bool
	loops  sync.Map
	// unshared has the IDs of the copies that are being written into drafts which share no block.
	unshared sync.Map
	// stored is replaced, never changed.
	stored atomic.Pointer[storedDirectories]
}

// DirectoriesPath returns where a root records its directories.
func DirectoriesPath(root rootdir.Root) string { return root.File("directories.json") }

func loadDirectories(root rootdir.Root) (stored storedDirectories, _ error) {
	if err := ledger.ReadFile(DirectoriesPath(root), &stored, &stored.Version, nil); err != nil {
		return storedDirectories{}, err
	}
	return stored, nil
}

// CheckDirectories says why a root's record of its directories cannot be read, if it cannot.
func CheckDirectories(root rootdir.Root) error {
	_, err := loadDirectories(root)
	return err
}

// RecallDirectories does without a file that is lost or corrupt, since the markers say most of it again.
// The result is usable, and knows no directory, even with an error.
func RecallDirectories(host disks.Host, options Options) (*Directories, error) {
	d := &Directories{Host: host, Options: options, probed: map[string]bool{}}
	stored, err := loadDirectories(host.Root)
	if d.stored.Store(&stored); errors.Is(err, fs.ErrNotExist) || errors.Is(err, ledger.ErrCorrupt) {
		err = nil
	}
	return d, err
}

// directoriesOf returns those of file pools and file volumes, each with its pool.
func directoriesOf(pools []v1alpha1.Pool, state ledger.State) map[string]string {
	directories := map[string]string{}
	for record := range state.Volumes.All() {
		if record.Kind == placement.File {
			directories[record.Directory] = record.Pool
		}
	}
	for _, p := range pools {
		if p.Spec.File != nil {
			directories[filepath.Clean(p.Spec.File.Directory)] = p.Name
		}
	}
	return directories
}

func (d *Directories) directoryKey(directory string) string {
	if relative, ok := rootdir.Within(d.Root.Path, directory); ok {
		return relative
	}
	return directory
}

func (d *Directories) directoryRecord(directory string) (record directoryRecord, recorded bool) {
	record, recorded = d.stored.Load().Directories[d.directoryKey(directory)]
	return record, recorded
}

// editDirectories needs the marking lock. A full root keeps the change in memory, until a later call can store it.
func (d *Directories) editDirectories(edit func(map[string]directoryRecord)) error {
	next := *d.stored.Load()
	records := map[string]directoryRecord{}
	maps.Copy(records, next.Directories)
	edit(records)
	next.Version, next.Directories, next.Eviction = ledger.Version, records, cmp.Or(d.Eviction, next.Eviction)
	d.stored.Store(&next)
	return ledger.WriteFile(DirectoriesPath(d.Root), next)
}

// Release forgets those that neither these Pools nor any volume has, so that other roots may take them.
func (d *Directories) Release(pools []v1alpha1.Pool, state ledger.State) {
	d.marking.Lock()
	defer d.marking.Unlock()
	kept := map[string]bool{}
	for directory := range directoriesOf(pools, state) {
		kept[d.directoryKey(directory)] = true
	}
	if err := d.editDirectories(func(records map[string]directoryRecord) {
		maps.DeleteFunc(records, func(key string, _ directoryRecord) bool { return !kept[key] })
	}); err != nil {
		d.Log.Warn("cannot record the pools' directories", "error", err)
	}
}

// markDirectory makes a directory and marks it as this root's, or says why it may not.
func (d *Directories) markDirectory(directory string, volumes ledger.Volumes) error {
	d.marking.Lock()
	defer d.marking.Unlock()
	err := d.checkDirectory(directory, volumes)
	if err == nil {
		err = makeDirectory(directory)
	}
	if err == nil {
		var lock *os.File
		if lock, err = lockDirectory(directory); err != nil {
			return err
		}
		defer lock.Close()
		// Another root may have been quicker.
		if err = d.checkDirectory(directory, volumes); err == nil {
			return d.writeMarker(directory, volumes)
		}
	}
	if errors.Is(err, ErrForeign) {
		return errors.Join(err, d.editDirectories(func(records map[string]directoryRecord) {
			records[d.directoryKey(directory)] = directoryRecord{Foreign: true}
		}))
	}
	return err
}

func makeDirectory(directory string) error {
	if _, err := os.Stat(directory); err == nil {
		return nil
	}
	if err := os.MkdirAll(directory, 0o700); err != nil {
		return err
	}
	return durable.SyncDir(filepath.Dir(directory))
}

func (d *Directories) writeMarker(directory string, volumes ledger.Volumes) error {
	record, _ := d.directoryRecord(directory)
	old, unread := readMarker(directory)
	stamp := rootdir.StampOf(directory)
	marker := poolMarker{ID: cmp.Or(old.ID, rand.Text()), RootID: d.Root.ID, RootPath: d.Root.Path, Node: cmp.Or(d.NodeID, old.Node), Boot: d.Boot}
	if err := storeMarker(directory, marker); err != nil {
		return err
	}
	if errors.Is(unread, ledger.ErrCorrupt) || unread != nil && record.ID != "" {
		d.Repaired("directory "+directory, "its marker was lost or corrupt, and is written again")
	}
	if !d.probed[marker.ID] || record.ID != marker.ID {
		d.probed[marker.ID], record.NoFallocate = true, lacksFallocate(directory)
	}
	if record.ID != marker.ID || record.Stamp != stamp {
		record.OnRoot = onRootMount(d.Root.Path, directory)
	}
	record.ID, record.Stamp, record.Foreign = marker.ID, stamp, false
	if err := d.editDirectories(func(records map[string]directoryRecord) { records[d.directoryKey(directory)] = record }); err != nil {
		return err
	}
	return consumeConsent(directory, volumes)
}

// consumeConsent takes an operator's word for it that the volumes which the directory lacks are lost.
func consumeConsent(directory string, volumes ledger.Volumes) error {
	if !files.Exists(consentPath(directory)) {
		return nil
	}
	for v := range volumes.All() {
		if v.Directory == directory && v.Phase == ledger.Ready {
			if err := markLost(v); err != nil {
				return err
			}
		}
	}
	return errors.Join(os.Remove(consentPath(directory)), durable.SyncDir(directory))
}

package storage

import (
	"cmp"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"sync"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/file"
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
	Eviction *Eviction `json:"eviction,omitempty"`
}

// directoryRecords is a root's directories.json. It is safe for concurrent use.
type directoryRecords struct {
	// marking makes changes take turns.
	marking sync.Mutex
	// probed holds the IDs of the directories in which this process has tried fallocate.
	probed map[string]bool

	mu     sync.Mutex
	stored storedDirectories
}

func (c Config) directoriesPath() string { return filepath.Join(c.stateDir(), "directories.json") }

func loadDirectories(config Config) (stored storedDirectories, _ error) {
	text, err := os.ReadFile(config.directoriesPath())
	if err != nil {
		return stored, err
	}
	switch err = json.Unmarshal(text, &stored); {
	case stored.Version > ledger.Version:
		return storedDirectories{}, fmt.Errorf("%s was %w", config.directoriesPath(), ledger.ErrNewer)
	case err != nil:
	case stored.Version < 1:
		err = errors.New("it has no version")
	default:
		return stored, nil
	}
	return storedDirectories{}, fmt.Errorf("%s is %w: %w", config.directoriesPath(), ledger.ErrCorrupt, err)
}

// recallDirectories does without a file that is lost or corrupt, since the markers say most of it again.
func recallDirectories(config Config) (err error) {
	config.directories.stored, err = loadDirectories(config)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, ledger.ErrCorrupt) {
		return nil
	}
	return err
}

func (d *directoryRecords) snapshot() storedDirectories {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.stored
}

func (c Config) directoryKey(directory string) string {
	if relative, ok := within(c.Root, directory); ok {
		return relative
	}
	return directory
}

func (c Config) directoryRecord(directory string) (record directoryRecord, recorded bool) {
	record, recorded = c.directories.snapshot().Directories[c.directoryKey(directory)]
	return record, recorded
}

// editDirectories needs the marking lock. A full root keeps the change in memory, until a later call can store it.
func (c *Core) editDirectories(edit func(map[string]directoryRecord)) error {
	d := c.config.directories
	next := d.snapshot()
	records := map[string]directoryRecord{}
	maps.Copy(records, next.Directories)
	edit(records)
	next.Version, next.Directories, next.Eviction = ledger.Version, records, cmp.Or(c.config.Eviction, next.Eviction)
	d.mu.Lock()
	d.stored = next
	d.mu.Unlock()
	return saveJSON(c.config.directoriesPath(), next)
}

// saveJSON writes only what is new.
func saveJSON(path string, value any) error {
	text, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	text = append(text, '\n')
	if old, err := os.ReadFile(path); err == nil && string(old) == string(text) {
		return nil
	}
	return durable.WriteFile(path, text, 0o600)
}

// releaseDirectories forgets those that neither these Pools nor any volume has, so that other roots may take them.
func (c *Core) releaseDirectories(pools []v1alpha1.Pool) {
	c.config.directories.marking.Lock()
	defer c.config.directories.marking.Unlock()
	kept := map[string]bool{}
	for directory := range directoriesOf(pools, c.ledger.State()) {
		kept[c.config.directoryKey(directory)] = true
	}
	if err := c.editDirectories(func(records map[string]directoryRecord) {
		maps.DeleteFunc(records, func(key string, _ directoryRecord) bool { return !kept[key] })
	}); err != nil {
		c.config.Log.Warn("cannot record the pools' directories", "error", err)
	}
}

// markDirectories marks the directories of these Pools and of all file volumes. Each pool's space reports a failure.
func (c *Core) markDirectories(pools []v1alpha1.Pool, create bool) {
	for directory := range directoriesOf(pools, c.ledger.State()) {
		if _, err := os.Stat(directory); create || err == nil {
			_ = c.markDirectory(directory)
		}
	}
}

// markDirectory makes a directory and marks it as this root's, or says why it may not.
func (c *Core) markDirectory(directory string) error {
	config, volumes := c.config, c.ledger.State().Volumes
	config.directories.marking.Lock()
	defer config.directories.marking.Unlock()
	err := config.checkDirectory(directory, volumes)
	if err == nil {
		err = makeDirectory(directory)
	}
	if err == nil {
		var lock *os.File
		if lock, err = file.LockDirectory(directory); err != nil {
			return err
		}
		defer lock.Close()
		// Another root may have been quicker.
		if err = config.checkDirectory(directory, volumes); err == nil {
			return c.writeMarker(directory, volumes)
		}
	}
	if errors.Is(err, file.ErrForeign) {
		return errors.Join(err, c.editDirectories(func(records map[string]directoryRecord) {
			records[config.directoryKey(directory)] = directoryRecord{Foreign: true}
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

func (c *Core) writeMarker(directory string, volumes map[string]ledger.Volume) error {
	config := c.config
	record, _ := config.directoryRecord(directory)
	old, unread := file.ReadMarker(directory)
	stamp := stampOf(directory)
	marker := file.Marker{ID: old.ID, RootID: config.root.ID, RootPath: config.Root, Node: cmp.Or(config.NodeID, old.Node), Boot: config.boot}
	if marker.ID == "" {
		marker.ID = rand.Text()
	}
	if err := file.WriteMarker(directory, marker); err != nil {
		return err
	}
	if errors.Is(unread, ledger.ErrCorrupt) || unread != nil && record.ID != "" {
		c.repaired("directory "+directory, "its marker was lost or corrupt, and is written again")
	}
	if probed := config.directories.probed; !probed[marker.ID] || record.ID != marker.ID {
		probed[marker.ID], record.NoFallocate = true, file.LacksFallocate(directory)
	}
	if record.ID != marker.ID || record.Stamp != stamp {
		record.OnRoot = onRootMount(config.Root, directory)
	}
	record.ID, record.Stamp, record.Foreign = marker.ID, stamp, false
	if err := c.editDirectories(func(records map[string]directoryRecord) { records[config.directoryKey(directory)] = record }); err != nil {
		return err
	}
	return consumeConsent(directory, volumes)
}

// consumeConsent takes an operator's word for it that the volumes which the directory lacks are lost.
func consumeConsent(directory string, volumes map[string]ledger.Volume) error {
	if !consented(directory) {
		return nil
	}
	for _, v := range volumes {
		if v.Directory == directory && v.Phase == ledger.Ready {
			if err := file.MarkLost(v); err != nil {
				return err
			}
		}
	}
	return errors.Join(os.Remove(file.ConsentPath(directory)), durable.SyncDir(directory))
}

func consented(directory string) bool {
	_, err := os.Lstat(file.ConsentPath(directory))
	return err == nil
}

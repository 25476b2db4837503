package storage

import (
	"errors"
	"fmt"
	"io/fs"
	"os"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// stateFile is a file under the root that a Core can write again from what it knows.
type stateFile struct {
	subject, path string
	// read fails with ledger.ErrCorrupt if the file is damaged.
	read  func() error
	write func(*Core) error
}

func (c Config) stateFiles() []stateFile {
	return []stateFile{
		{"root", c.identityPath(), func() error { _, err := loadRoot(c); return err }, func(core *Core) error {
			return saveRoot(c, core.config.root.settled())
		}},
		{"pools", c.poolsPath(), func() error { _, err := loadPools(c); return err }, func(core *Core) error {
			core.configuring.Lock()
			defer core.configuring.Unlock()
			if len(core.Pools()) == 0 {
				return nil
			}
			return savePools(c, core.Pools())
		}},
		{"directories", c.directoriesPath(), func() error { _, err := loadDirectories(c); return err }, func(core *Core) error {
			c.directories.marking.Lock()
			defer c.directories.marking.Unlock()
			return core.editDirectories(func(map[string]directoryRecord) {})
		}},
		{"new disks", c.readingsPath(), func() error { _, err := loadReadings(c); return err }, (*Core).writeReadings},
		{"failing disks", c.failingPath(), func() error { _, err := loadFailing(c); return err }, func(core *Core) error {
			core.diskHealth.diagnosing.Lock()
			defer core.diskHealth.diagnosing.Unlock()
			if len(core.diskHealth.diagnoses) == 0 {
				return nil
			}
			return saveJSON(c.failingPath(), core.diskHealth.diagnoses)
		}},
	}
}

func (v *View) checkStateFiles() (found findings) {
	for _, f := range v.config.stateFiles() {
		if err := f.read(); errors.Is(err, ledger.ErrCorrupt) {
			found.add(f.subject, fmt.Errorf("%w; a running node, its next start or berth check --repair replaces it", err))
		}
	}
	return found
}

// setAsideCorrupt moves the corrupt state files out of the way. The Pools stay
// while there is no ledger, since only they then say which disks may hold data.
func (c *Core) setAsideCorrupt() error {
	for _, f := range c.config.stateFiles() {
		damage := f.read()
		if !errors.Is(damage, ledger.ErrCorrupt) {
			continue
		}
		if _, err := os.Stat(c.config.ledgerPath()); err != nil && f.path == c.config.poolsPath() {
			return fmt.Errorf("%w; berth check --repair sets it aside", damage)
		}
		if kept, err := setAside(f.path); err != nil {
			c.config.Log.Error("cannot set a corrupt file aside", "damage", damage, "error", err)
		} else {
			c.repaired(f.subject, "it was corrupt, and is kept as "+kept)
		}
	}
	return nil
}

// restoreStateFiles writes again those that have been lost or damaged since the start.
func (c *Core) restoreStateFiles() {
	_ = c.setAsideCorrupt() // It fails only if the ledger is gone too, which Check reports.
	for _, f := range c.config.stateFiles() {
		if _, err := os.Lstat(f.path); errors.Is(err, fs.ErrNotExist) {
			_ = f.write(c) // The next round tries again.
		}
	}
}

// repaired logs something that the Core has put right unasked, and keeps it for Repair to report.
func (c *Core) repaired(subject, done string) {
	c.config.Log.Warn(done, "subject", subject)
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.started {
		c.repairs = append(c.repairs, model.Repair{subject, done})
	}
}

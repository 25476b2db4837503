package storage

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// storedReadings is a root's blank.json: how far new disks have been read, and where data was found.
type storedReadings struct {
	Version int                                `json:"version"`
	Disks   map[model.DiskID]inventory.Reading `json:"disks"`
}

func (c Config) readingsPath() string { return filepath.Join(c.stateDir(), "blank.json") }

func loadReadings(config Config) (map[model.DiskID]inventory.Reading, error) {
	text, err := os.ReadFile(config.readingsPath())
	if err != nil {
		return nil, err
	}
	var stored storedReadings
	switch err = json.Unmarshal(text, &stored); {
	case stored.Version > ledger.Version:
		return nil, fmt.Errorf("%s was %w", config.readingsPath(), ledger.ErrNewer)
	case err != nil:
	case stored.Version < 1:
		err = errors.New("it has no version")
	default:
		return stored.Disks, nil
	}
	return nil, fmt.Errorf("%s is %w: %w", config.readingsPath(), ledger.ErrCorrupt, err)
}

// recallReadings does without a file that it cannot use, and says whether that
// may have named a disk with data. Every disk is read again in either case.
func recallReadings(config Config) (damaged bool) {
	readings, err := loadReadings(config)
	config.Inventory.AddReadings(readings)
	return errors.Is(err, ledger.ErrCorrupt) || errors.Is(err, ledger.ErrNewer)
}

// suspectAll keeps every selected disk that has no record from any use, until it has been read in full.
func suspectAll(config Config, s survey, state ledger.State) (suspects []inventory.Disk) {
	for _, d := range s.snapshot.Disks {
		if _, recorded := state.Disks[d.ID]; !recorded && s.poolOf(d.ID) != nil {
			config.Inventory.NoteSuspect(d)
			suspects = append(suspects, d)
		}
	}
	return suspects
}

func (c *Core) writeReadings() error {
	c.savingReadings.Lock()
	defer c.savingReadings.Unlock()
	readings := c.config.Inventory.Readings()
	if _, err := os.Lstat(c.config.readingsPath()); err != nil && len(readings) == 0 {
		return nil
	}
	return saveJSON(c.config.readingsPath(), storedReadings{ledger.Version, readings})
}

func (c *Core) saveReadings() {
	if err := c.writeReadings(); err != nil {
		c.config.Log.Warn("cannot record how far disks have been read", "error", err)
	}
}

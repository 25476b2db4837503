package disks

import (
	"errors"
	"os"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// storedReadings is a root's blank.json: how far new disks have been read, and where data was found.
type storedReadings struct {
	Version int                                `json:"version"`
	Disks   map[model.DiskID]inventory.Reading `json:"disks"`
}

// ReadingsPath returns where the readings are stored.
func (h Host) ReadingsPath() string { return h.Root.File("blank.json") }

// LoadReadings returns the stored readings.
func (h Host) LoadReadings() (map[model.DiskID]inventory.Reading, error) {
	var stored storedReadings
	if err := ledger.ReadFile(h.ReadingsPath(), &stored, &stored.Version, nil); err != nil {
		return nil, err
	}
	return stored.Disks, nil
}

// RecallReadings does without a file that it cannot use, and says whether that
// may have named a disk with data. Every disk is read again in either case.
func (h Host) RecallReadings() (damaged bool) {
	readings, err := h.LoadReadings()
	h.Inventory.AddReadings(readings)
	return errors.Is(err, ledger.ErrCorrupt) || errors.Is(err, ledger.ErrNewer)
}

// WriteReadings stores the readings. Once there is a Manager, only that does.
func (h Host) WriteReadings() {
	readings := h.Inventory.Readings()
	if _, err := os.Lstat(h.ReadingsPath()); err != nil && len(readings) == 0 {
		return
	}
	if err := ledger.WriteFile(h.ReadingsPath(), storedReadings{ledger.Version, readings}); err != nil {
		h.Log.Warn("cannot record how far disks have been read", "error", err)
	}
}

// SaveReadings is WriteReadings, one call at a time.
func (m *Manager) SaveReadings() {
	m.saving.Lock()
	defer m.saving.Unlock()
	m.WriteReadings()
}

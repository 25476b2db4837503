// Package health finds failing disks, by the kernel's log and by SMART. A failing disk takes no
// new data. The package never takes a disk from its holder.
package health

import (
	"sync"
	"time"

	"berth.io/berth/internal/host/diskhealth/smart"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
)

// Vitals is what has been measured of a disk since berth started.
type Vitals struct {
	// SMART is the drive's latest report, or nil if it has given none.
	SMART *smart.Report
	// IOErrors counts the failed requests that the kernel has logged.
	IOErrors uint64
}

// Monitor watches a node's disks. It is safe for concurrent use.
type Monitor struct {
	disks.Host
	Disks *disks.Manager
	// watched returns the disks whose health matters.
	watched func() []inventory.Disk

	// diagnosing guards diagnoses, and is held while they are put in force and saved.
	diagnosing sync.Mutex
	diagnoses  Diagnoses

	// mu guards vitals. No other lock is taken under it.
	mu     sync.Mutex
	vitals map[model.DiskID]Vitals
}

// New returns a Monitor that goes on from what Recall has returned.
func New(manager *disks.Manager, recalled Diagnoses, watched func() []inventory.Disk) *Monitor {
	return &Monitor{Host: manager.Host, Disks: manager, watched: watched, diagnoses: recalled, vitals: map[model.DiskID]Vitals{}}
}

// Vitals returns what has been measured of a disk. A nil Monitor has measured nothing.
func (m *Monitor) Vitals(id model.DiskID) Vitals {
	if m == nil {
		return Vitals{}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.vitals[id]
}

func (m *Monitor) measure(id model.DiskID, edit func(*Vitals)) {
	m.mu.Lock()
	defer m.mu.Unlock()
	vitals := m.vitals[id]
	edit(&vitals)
	m.vitals[id] = vitals
}

const (
	// monitorPeriod is how often the kernel's log is read, and new disks are looked for.
	monitorPeriod = time.Second
	// smartPeriod is how often each drive is asked, and smartTimeout how long the others wait for it.
	smartPeriod  = 10 * time.Minute
	smartTimeout = 30 * time.Second
	// errorMemory is how long an I/O error counts against a disk, at least.
	errorMemory = 24 * time.Hour
)

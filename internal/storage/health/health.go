// Package health finds failing disks, by the kernel's log and by SMART. A failing disk takes no
// new data. The package never takes a disk from its holder.
package health

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"strings"
	"sync"
	"time"

	"berth.io/berth/internal/host/diskhealth/smart"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/rootdir"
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

// diagnosis is why a disk is failing. It outlasts a restart, which would
// otherwise clear a disk that is asleep or idle.
type diagnosis struct {
	SMART string `json:"smart,omitempty"`
	// IOError is the first of a run of errors, which counts until Until.
	IOError string    `json:"ioError,omitempty"`
	Until   time.Time `json:"until,omitzero"`
}

func (d diagnosis) String() string {
	var signs []string
	if d.SMART != "" {
		signs = append(signs, "SMART says that "+d.SMART)
	}
	if d.IOError != "" {
		signs = append(signs, "the kernel logged: "+d.IOError)
	}
	return strings.Join(signs, "; ")
}

// Diagnoses says why each failing disk is.
type Diagnoses map[model.DiskID]diagnosis

func (all Diagnoses) reasons() map[model.DiskID]string {
	reasons := map[model.DiskID]string{}
	for id, d := range all {
		reasons[id] = d.String()
	}
	return reasons
}

// expire drops the I/O errors that are too old to count, and the disks with nothing else against them.
func (all Diagnoses) expire(now time.Time) {
	for id, d := range all {
		if !now.Before(d.Until) {
			d = diagnosis{SMART: d.SMART}
		}
		if all[id] = d; d == (diagnosis{}) {
			delete(all, id)
		}
	}
}

// Path returns where a root keeps its Diagnoses.
func Path(root rootdir.Root) string { return root.File("failing.json") }

// Load returns the stored Diagnoses.
func Load(root rootdir.Root) (stored Diagnoses, _ error) {
	text, err := os.ReadFile(Path(root))
	if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(text, &stored); err != nil {
		return nil, fmt.Errorf("%s is %w: %w", Path(root), ledger.ErrCorrupt, err)
	}
	return stored, nil
}

// Recall tells the inventory which disks were failing when berth last
// ran. They can be found out again, so a bad file stops nothing.
func Recall(host disks.Host) Diagnoses {
	stored, err := Load(host.Root)
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) {
		host.Log.Warn("cannot recall which disks were failing", "file", Path(host.Root), "error", err)
	}
	all := Diagnoses{}
	maps.Copy(all, stored)
	all.expire(time.Now())
	host.Inventory.SetFailing(all.reasons())
	return all
}

// diagnose lets edit change the diagnoses, and puts them in force.
func (m *Monitor) diagnose(edit func(Diagnoses)) {
	m.diagnosing.Lock()
	defer m.diagnosing.Unlock()
	old, next := m.diagnoses, maps.Clone(m.diagnoses)
	edit(next)
	if next.expire(time.Now()); maps.Equal(old, next) {
		return
	}
	m.diagnoses = next
	// This comes first: the disk that is failing may be the one that the file is on.
	if !maps.Equal(old.reasons(), next.reasons()) {
		m.Inventory.SetFailing(next.reasons())
		m.Disks.Follow(inventory.Update{})
	}
	if err := ledger.WriteFile(Path(m.Root), next); err != nil {
		m.Log.Error("cannot record which disks are failing", "error", err)
	}
}

// Save stores the Diagnoses again, if there are any.
func (m *Monitor) Save() {
	m.diagnosing.Lock()
	defer m.diagnosing.Unlock()
	if len(m.diagnoses) > 0 {
		_ = ledger.WriteFile(Path(m.Root), m.diagnoses) // The caller tries again while the file is missing.
	}
}

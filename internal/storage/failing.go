package storage

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"berth.io/berth/internal/host/diskhealth/smart"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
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

type diagnoses map[model.DiskID]diagnosis

func (all diagnoses) reasons() map[model.DiskID]string {
	reasons := map[model.DiskID]string{}
	for id, d := range all {
		reasons[id] = d.String()
	}
	return reasons
}

// expire drops the I/O errors that are too old to count, and the disks with nothing else against them.
func (all diagnoses) expire(now time.Time) {
	for id, d := range all {
		if !now.Before(d.Until) {
			d = diagnosis{SMART: d.SMART}
		}
		if all[id] = d; d == (diagnosis{}) {
			delete(all, id)
		}
	}
}

// Vitals is what has been measured of a disk since berth started.
type Vitals struct {
	// SMART is the drive's latest report, or nil if it has given none.
	SMART *smart.Report
	// IOErrors counts the failed requests that the kernel has logged.
	IOErrors uint64
}

// diskHealth is what a Core knows of its disks' health.
type diskHealth struct {
	// diagnosing guards diagnoses, and is held while they are saved.
	diagnosing sync.Mutex
	diagnoses  diagnoses

	mu     sync.Mutex
	vitals map[model.DiskID]Vitals
}

func (c *diskHealth) measure(id model.DiskID, edit func(*Vitals)) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.vitals == nil {
		c.vitals = map[model.DiskID]Vitals{}
	}
	vitals := c.vitals[id]
	edit(&vitals)
	c.vitals[id] = vitals
}

// Vitals returns what has been measured of a disk, which is nothing in a View from Look.
func (v *View) Vitals(id model.DiskID) Vitals {
	if v.core == nil {
		return Vitals{}
	}
	v.core.diskHealth.mu.Lock()
	defer v.core.diskHealth.mu.Unlock()
	return v.core.diskHealth.vitals[id]
}

func (c Config) failingPath() string { return filepath.Join(c.stateDir(), "failing.json") }

func loadFailing(config Config) (stored diagnoses, _ error) {
	text, err := os.ReadFile(config.failingPath())
	if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(text, &stored); err != nil {
		return nil, fmt.Errorf("%s is %w: %w", config.failingPath(), ledger.ErrCorrupt, err)
	}
	return stored, nil
}

// recallFailing tells the inventory which disks were failing when berth last
// ran. They can be found out again, so a bad file stops nothing.
func recallFailing(config Config) diagnoses {
	stored, err := loadFailing(config)
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, fs.ErrPermission) {
		config.Log.Warn("cannot recall which disks were failing", "file", config.failingPath(), "error", err)
	}
	all := diagnoses{}
	maps.Copy(all, stored)
	all.expire(time.Now())
	config.Inventory.SetFailing(all.reasons())
	return all
}

// diagnose lets edit change the diagnoses, and puts them in force.
func (c *Core) diagnose(edit func(diagnoses)) {
	c.diskHealth.diagnosing.Lock()
	defer c.diskHealth.diagnosing.Unlock()
	old, next := c.diskHealth.diagnoses, maps.Clone(c.diskHealth.diagnoses)
	edit(next)
	if next.expire(time.Now()); maps.Equal(old, next) {
		return
	}
	c.diskHealth.diagnoses = next
	// This comes first: the disk that is failing may be the one that the file is on.
	if !maps.Equal(old.reasons(), next.reasons()) {
		c.config.Inventory.SetFailing(next.reasons())
		c.follow(inventory.Update{})
	}
	if err := saveJSON(c.config.failingPath(), next); err != nil {
		c.config.Log.Error("cannot record which disks are failing", "error", err)
	}
}

// failing says why an attached disk is failing, if it is.
func (s survey) failing(id model.DiskID) string {
	d, _ := s.snapshot.Find(id)
	return d.Failing
}

// watched returns the attached disks whose health matters: those that a Pool
// selects, the ledger records or a file pool lies on, and all beneath them.
func (v *View) watched() []inventory.Disk {
	matters := map[model.DiskID]bool{}
	for directory := range v.directories() {
		for _, id := range v.config.Inventory.Under(v.snapshot, directory) {
			matters[id] = true
		}
	}
	for _, d := range v.snapshot.Disks {
		if _, recorded := v.state.Disks[d.ID]; recorded || v.poolOf(d.ID) != nil {
			for _, id := range append([]model.DiskID{d.ID}, d.Beneath...) {
				matters[id] = true
			}
		}
	}
	return slices.DeleteFunc(slices.Clone(v.snapshot.Disks), func(d inventory.Disk) bool { return !matters[d.ID] })
}

// Watched describes the disks whose health berth watches. It opens no device.
func (v *View) Watched() []model.Disk { return v.describeAll(v.watched(), nil) }

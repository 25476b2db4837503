package health

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"strings"
	"time"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/rootdir"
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

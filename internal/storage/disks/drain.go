package disks

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/poolspec"
	"berth.io/berth/internal/storage/ledger"
)

// A drain of a whole disk, or of a disk beneath file pools, only keeps new volumes away. Moves empty the disk.

// Closed has the disks beneath file pools that are being drained or have been, each with the pool that
// its volumes go to, if that is known. Such a disk is not berth's, so the ledger has no record of it. It is never changed in place.
type Closed map[model.DiskID]string

type storedClosed struct {
	Version int    `json:"version"`
	Disks   Closed `json:"disks"`
}

// ClosedPath returns where Closed is stored.
func (h Host) ClosedPath() string { return h.Root.File("drains.json") }

// LoadClosed returns what is stored.
func (h Host) LoadClosed() (Closed, error) {
	var stored storedClosed
	if err := ledger.ReadFile(h.ClosedPath(), &stored, &stored.Version, nil); err != nil {
		return nil, err
	}
	return stored.Disks, nil
}

// SaveClosed writes its file again, if it has anything to say.
func (m *Manager) SaveClosed() {
	m.closing.Lock()
	defer m.closing.Unlock()
	if closed := m.View().Closed; len(closed) > 0 {
		_ = ledger.WriteFile(m.ClosedPath(), storedClosed{ledger.Version, closed}) // It is called for as long as the file is missing.
	}
}

func (m *Manager) editClosed(change func(Closed)) error {
	m.closing.Lock()
	defer m.closing.Unlock()
	before, next := m.View().Closed, Closed{}
	maps.Copy(next, before)
	if change(next); maps.Equal(before, next) {
		return nil
	}
	if err := ledger.WriteFile(m.ClosedPath(), storedClosed{ledger.Version, next}); err != nil {
		return err
	}
	m.edit(func(v *View) bool { v.Closed = next; return true })
	// A reservation that has not seen the change is in the ledger after this.
	return m.Ledger.Commit(func(ledger.State) error { return nil })
}

// Under returns the disks that hold a directory, or would if it were made.
func (v *View) Under(directory string) []model.DiskID {
	for directory != filepath.Dir(directory) {
		if _, err := os.Stat(directory); !errors.Is(err, os.ErrNotExist) {
			break
		}
		directory = filepath.Dir(directory)
	}
	return v.Inventory.Under(v.Snapshot, directory)
}

// WhyClosed says why a drain keeps new volumes from a directory, or returns "".
func (v *View) WhyClosed(directory string) string {
	if len(v.Closed) == 0 {
		return ""
	}
	for _, id := range v.Under(directory) {
		if _, closed := v.Closed[id]; closed {
			return fmt.Sprintf("it is on a disk that is being drained, or has been; berth disk drain %s --cancel lets it take volumes again", id.Short())
		}
	}
	return ""
}

// PoolsOn returns the file pools whose directories are on a disk.
func (v *View) PoolsOn(id model.DiskID) (names []string) {
	for _, p := range v.Pools {
		if directory := poolspec.Directory(&p); directory != "" && slices.Contains(v.Under(directory), id) {
			names = append(names, p.Name)
		}
	}
	return names
}

// VolumesOn returns, by name, the volume that has a whole disk, or those whose files are on it.
func (v *View) VolumesOn(id model.DiskID) []ledger.Volume {
	on := map[string]bool{"": false}
	return slices.DeleteFunc(v.State.SortedVolumes(), func(record ledger.Volume) bool {
		if _, seen := on[record.Directory]; !seen {
			on[record.Directory] = slices.Contains(v.Inventory.Under(v.Snapshot, record.Directory), id)
		}
		return !on[record.Directory] && v.State.Disks[id].Owner.Volume != record.Name
	})
}

// Drain is the drain of a whole disk, or of one beneath file pools, as it is or would be.
type Drain struct {
	ID model.DiskID
	// Files says that the disk is beneath file pools. berth never wipes it.
	Files bool
	// Begun says that it is recorded, and To is then the pool that it names, if any.
	Begun bool
	To    string
}

// DrainOf returns a disk's drain. It is false for a disk that is neither in a whole pool nor beneath a file pool.
func (v *View) DrainOf(id model.DiskID) (Drain, bool) {
	record, recorded := v.State.Disks[id]
	to, closed := v.Closed[id]
	switch {
	case record.Owner.Group != "":
		return Drain{}, false
	case !recorded && (closed || len(v.PoolsOn(id))+len(v.VolumesOn(id)) > 0):
		return Drain{ID: id, Files: true, Begun: closed, To: to}, true
	case recorded || len(poolspec.Doors(v.PoolOf(id))) > 0:
		return Drain{ID: id, Begun: record.Draining || record.Drained, To: record.DrainTo}, true
	}
	return Drain{}, false
}

// Drains returns those that have begun, but for whole disks that no volume has any more.
func (v *View) Drains() (drains []Drain) {
	for _, id := range slices.Sorted(maps.Keys(v.Closed)) {
		drains = append(drains, Drain{ID: id, Files: true, Begun: true, To: v.Closed[id]})
	}
	for id, record := range v.State.Disks {
		if record.Draining {
			drains = append(drains, Drain{ID: id, Begun: true, To: record.DrainTo})
		}
	}
	return drains
}

// FindDrain is DrainOf for a path, an ID or a short ID, after a new scan.
func (m *Manager) FindDrain(name string) (Drain, bool, error) {
	if err := m.Rescan(); err != nil {
		return Drain{}, false, err
	}
	view := m.View()
	attached, missing, err := view.LookUp([]string{name})
	if err != nil {
		for _, drain := range view.Drains() {
			if name == string(drain.ID) || name == drain.ID.Short() {
				return drain, true, nil
			}
		}
		return Drain{}, false, err
	}
	for _, d := range attached {
		missing = append(missing, ledger.Disk{ID: d.ID})
	}
	drain, found := view.DrainOf(missing[0].ID)
	return drain, found, nil
}

// BeginDrain records a drain, after which no new volume gets the disk or is put on it. A whole disk
// is Drained once no volume has it. It fails with model.ErrRefused, and then nothing has changed.
func (m *Manager) BeginDrain(ctx context.Context, drain Drain) error {
	if drain.Files {
		return m.editClosed(func(closed Closed) { closed[drain.ID] = drain.To })
	}
	if err := m.Take(ctx, []model.DiskID{drain.ID}, func(view *View) error {
		record, recorded := view.State.Disks[drain.ID]
		if record.Drained {
			return nil
		}
		if err := view.CheckDrain(drain); err != nil {
			return err
		}
		if !recorded {
			d, _ := view.Snapshot.Find(drain.ID) // CheckDrain has found it.
			record = view.Record(drain.ID)
			record.Unread = !view.Inventory.Reading(d).Zeros()
		}
		record.Draining, record.DrainTo = true, drain.To
		view.State.PutDisk(record)
		return nil
	}); err != nil {
		return err
	}
	m.Wipes.Start()
	return m.Ledger.SaveMirror(ctx)
}

// CheckDrain says, with model.ErrRefused, why no move could empty a disk.
func (v *View) CheckDrain(drain Drain) error {
	record, recorded := v.State.Disks[drain.ID]
	d, err := v.Snapshot.Find(drain.ID)
	switch {
	case record.Drained:
		return nil
	case errors.Is(err, inventory.ErrNotFound):
		return fmt.Errorf("%s %w: it is not attached, so nothing can be copied from it", drain.ID, model.ErrRefused)
	case err != nil:
		return fmt.Errorf("%s %w: %w", drain.ID, model.ErrRefused, err)
	case drain.Files:
		return nil
	}
	why := ""
	switch now := v.Describe(d); {
	case record.Owner.Volume != "" && now.State != model.DiskSetAside && now.State != model.DiskUnknown:
	case record.Owner.Volume == "" && record.Owner != model.Owner{}, v.isAllocated(d.ID):
		why = now.Reason + ", and only a PersistentVolumeClaim's volume can move; copy what you need, and delete that holder first"
	case now.State == model.DiskKept:
		why = now.Reason + ", which a drain would erase; berth disk wipe does that, or pull it as it is"
	case recorded && now.State != model.DiskWiping, !recorded && now.State != model.DiskPooled:
		why = fmt.Sprintf("it is %s: %s", now.State, now.Reason)
	}
	if why != "" {
		return fmt.Errorf("%s %w: %s", d.Path, model.ErrRefused, why)
	}
	return nil
}

// CancelDrain lets a disk take volumes again. It fails with model.ErrInvalid for a whole disk that has left its pool.
func (m *Manager) CancelDrain(ctx context.Context, drain Drain) error {
	err := m.editClosed(func(closed Closed) { delete(closed, drain.ID) })
	if err == nil && !drain.Files {
		err = m.Ledger.Commit(func(state ledger.State) error {
			record, recorded := state.Disks[drain.ID]
			if record.Drained {
				return fmt.Errorf("%w request: %s is empty already; berth disk wipe returns it to its pool", model.ErrInvalid, drain.ID)
			}
			if record.Draining, record.DrainTo = false, ""; recorded {
				state.PutDisk(record)
			}
			return nil
		})
	}
	if err != nil {
		return err
	}
	m.Obstruct(drain.ID, nil)
	return m.Ledger.SaveMirror(ctx)
}

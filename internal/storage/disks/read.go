package disks

import (
	"context"
	"errors"
	"os"
	"time"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
)

const (
	// idleReads is how many disks are read at once while no pod waits for them.
	idleReads = 2
	// readStep is how often a full read records its progress.
	readStep = 5 * time.Second
)

// Reads reads new disks in full, to prove that they are blank.
type Reads struct{ Env }

// Run reads new disks in full, a few at a time, until ctx ends.
func (r *Reads) Run(ctx context.Context) {
	_ = r.Ledger.Until(ctx, func() (bool, error) { // It fails only as ctx ends.
		view, started := r.Disks.View(), 0
		for _, d := range view.Snapshot.Disks {
			if started < idleReads && view.ToRead(d) {
				if r.Start(d.ID); view.Obstacles[d.ID] == nil {
					started++
				}
			}
		}
		return false, nil
	})
}

// Start gives a job to each of the disks whose read is due.
func (r *Reads) Start(ids ...model.DiskID) {
	for _, id := range ids {
		r.Jobs.Start(jobs.Spec{
			Kind: model.JobRead, Key: string(id), Subject: "disk " + string(id),
			Due: func() bool { _, due := r.due(id); return due },
			Run: func(ctx context.Context, progress jobs.Progress) error { return r.step(ctx, id, progress) },
		})
	}
}

func (r *Reads) due(id model.DiskID) (inventory.Disk, bool) {
	view := r.Disks.View()
	d, err := view.Snapshot.Find(id)
	return d, err == nil && view.ToRead(d)
}

func (r *Reads) step(ctx context.Context, id model.DiskID, progress jobs.Progress) (err error) {
	for end := time.Now().Add(readStep); err == nil && time.Now().Before(end); {
		d, due := r.due(id)
		if !due {
			break
		}
		if record := r.Ledger.State().Disks[id]; record.Owner.Group != "" {
			progress(record.Member.ReadBytes, record.SizeBytes)
			err = r.Disks.Groups.Read(ctx, record, end)
		} else {
			progress(r.Inventory.LastReading(d).ZeroBytes, d.SizeBytes)
			err = r.Inventory.ReadOn(ctx, d)
		}
	}
	if ctx.Err() == nil {
		r.noteRead(id, err)
	}
	return err
}

// noteRead lets no failure outlast a read that is no longer due.
func (r *Reads) noteRead(id model.DiskID, failure error) {
	if _, due := r.due(id); !due {
		failure = nil
	}
	if d, err := r.Disks.Survey().Snapshot.Find(id); err == nil && r.Inventory.LastReading(d).HasData {
		r.Disks.Probe(map[model.DiskID]bool{id: true}) // It may have more to say, as of a new filesystem.
	}
	r.Disks.Obstruct(id, failure)
	r.Disks.SaveReadings()
	r.Ledger.Announce()
}

// Await calls try again for as long as it fails for a read that is about to end.
func (r *Reads) Await(ctx context.Context, try func() error) error {
	for {
		changed := r.Ledger.Changed()
		err := try()
		u, waits := errors.AsType[*Unread](err)
		if !waits {
			return err
		}
		view := r.Disks.View()
		d, away := view.Snapshot.Find(u.ID)
		if r.Start(u.ID); !u.Short() || away != nil {
			return err
		}
		if !view.ToRead(d) {
			return try() // It has just ended, or cannot go on.
		}
		select {
		case <-changed:
		case <-r.Disks.life.Done():
			return err
		case <-ctx.Done():
			return err
		}
	}
}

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

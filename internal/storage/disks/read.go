package disks

import (
	"context"
	"errors"
	"time"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/jobs"
)

const (
	// idleReads is how many disks are read at once while no pod waits for them.
	idleReads = 2
	// readStep is how often a full read records its progress.
	readStep = 5 * time.Second
)

// Reads reads new disks in full, to prove that they are blank.
type Reads struct {
	Env
	Disks *Manager
}

// Run reads new disks in full, a few at a time, until ctx ends.
func (r *Reads) Run(ctx context.Context) {
	for {
		changed, view, started := r.Ledger.Changed(), r.Disks.View(), 0
		for _, d := range view.Snapshot.Disks {
			if started < idleReads && view.ToRead(d) {
				if r.Start(d.ID); view.Obstacles[d.ID] == nil {
					started++
				}
			}
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return
		}
	}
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
		_, due := r.due(id)
		r.noteRead(id, due, err)
	}
	return err
}

// noteRead lets no failure outlast a read that is no longer due.
func (r *Reads) noteRead(id model.DiskID, due bool, failure error) {
	if !due {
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

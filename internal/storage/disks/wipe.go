package disks

import (
	"context"
	"errors"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
)

// errRewritten means that someone has put data where an unfinished wipe left zeros.
var errRewritten = errors.New("it was written to while its wipe was interrupted")

// Wipes zeroes the disks that the ledger says are to be wiped.
type Wipes struct{ Env }

// Start gives a job to each of them that has none.
func (w *Wipes) Start() {
	for id, record := range w.Ledger.State().Disks {
		if record.Content != ledger.Wiping {
			continue
		}
		w.Jobs.Start(jobs.Spec{
			Kind: model.JobWipe, Key: string(id), Subject: "disk " + string(id),
			Due: func() bool { return w.Ledger.State().Disks[id].Content == ledger.Wiping },
			Run: func(ctx context.Context, progress jobs.Progress) error {
				// It may have waited for its turn, and only this record may decide.
				record := w.Ledger.State().Disks[id]
				if record.Content != ledger.Wiping {
					return nil
				}
				err := w.wipe(ctx, record, progress)
				if ctx.Err() == nil {
					w.Disks.Obstruct(id, err)
				}
				return err
			},
		})
	}
}

func (w *Wipes) wipe(ctx context.Context, record ledger.Disk, progress jobs.Progress) error {
	progress(record.WipedBytes, record.SizeBytes)
	failpoint.WipeRecorded.Reach()
	if err := w.Ledger.SaveMirror(ctx); err != nil {
		return err
	}
	err := w.Disks.Finder.zero(ctx, record, func(offset int64) error {
		defer failpoint.WipeAdvanced.Reach()
		w.Disks.Obstruct(record.ID, nil)
		progress(offset, record.SizeBytes)
		return w.Ledger.EditDisk(record.ID, func(d *ledger.Disk) { d.WipedBytes = offset })
	})
	if errors.Is(err, errRewritten) {
		return w.Ledger.EditDisk(record.ID, func(d *ledger.Disk) {
			d.Owner, d.ReservedAt, d.Content, d.WipedBytes, d.SetAside = model.Owner{}, 0, ledger.Used, 0, err.Error()
		})
	}
	if err != nil {
		return err
	}
	failpoint.WipeZeroed.Reach()
	if err := w.finishWipe(ctx, record); err != nil {
		return err
	}
	failpoint.WipeCommitted.Reach()
	w.Log.Info("wiped a disk", "disk", record.ID)
	return w.Ledger.SaveMirror(ctx)
}

// zero zeroes a disk from where its record says, and calls progress with each
// offset from which it could resume. It writes nothing while the disk is in use.
func (f Finder) zero(ctx context.Context, record ledger.Disk, progress func(offset int64) error) error {
	if _, err := f.Vacate(ctx, record); err != nil {
		return err
	}
	d, err := f.Prove(record)
	if err != nil {
		return err
	}
	device, err := f.inventory.Open(d)
	if err != nil {
		return err
	}
	defer device.Close()
	from := min(record.WipedBytes, device.SizeBytes())
	switch zero, err := device.IsZero(0, min(from, units.Mi)); {
	case err != nil:
		return err
	case !zero:
		return errRewritten
	}
	// Even a small disk takes a few steps, so that its progress means something.
	chunk := min(blockdev.ZeroChunk, max(units.Mi, device.SizeBytes()/4/units.Mi*units.Mi))
	if err := device.Zero(ctx, from, chunk, progress); err != nil {
		return err
	}
	f.inventory.NoteZeroed(d)
	return device.RereadPartitions()
}

// finishWipe has the disk's verdict ready before its record goes, so that no
// door sees the disk vanish in between.
func (w *Wipes) finishWipe(ctx context.Context, record ledger.Disk) error {
	release, err := w.Disks.Lock(ctx, record.ID)
	if err != nil {
		return err
	}
	defer release()
	if err := w.Disks.Rescan(); err != nil {
		return err
	}
	s := w.Disks.Survey()
	if d, err := s.Snapshot.Find(record.ID); err == nil && s.PoolOf(d.ID) != nil {
		w.Disks.judge(ctx, d)
	}
	w.Disks.SaveReadings()
	return w.Ledger.EditDisk(record.ID, func(d *ledger.Disk) {
		d.Content, d.WipedBytes, d.Unread, d.Seen.Signatures, d.Seen.HasHead = ledger.Blank, 0, false, "", false
	})
}

package storage

import (
	"context"
	"errors"
	"time"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/whole"
)

// A wipe that cannot run is tried again at doubling intervals between these.
const (
	firstWipeRetry = 50 * time.Millisecond
	lastWipeRetry  = 5 * time.Second
)

// startWipes gives a task to each disk that the ledger says is to be wiped.
func (c *Core) startWipes() {
	for id, record := range c.ledger.State().Disks {
		if record.Content != ledger.Wiping {
			continue
		}
		c.mu.Lock()
		running := c.wiping[id]
		c.wiping[id] = true
		c.mu.Unlock()
		if !running {
			c.spawn(func() { c.keepWiping(id) })
		}
	}
}

func (c *Core) keepWiping(id model.DiskID) {
	for pause := firstWipeRetry; ; pause = min(2*pause, lastWipeRetry) {
		// Under the lock, so that a wipe recorded just now finds this task or starts another.
		c.mu.Lock()
		record := c.ledger.State().Disks[id]
		if record.Content != ledger.Wiping {
			delete(c.wiping, id)
			c.mu.Unlock()
			return
		}
		c.mu.Unlock()
		err := c.wipe(c.life, record)
		if c.life.Err() != nil {
			return
		}
		if c.obstruct(id, err); err != nil {
			select {
			case <-time.After(pause):
			case <-c.life.Done():
				return
			}
		}
	}
}

func (c *Core) wipe(ctx context.Context, record ledger.Disk) error {
	failpoint.WipeRecorded.Reach()
	if err := c.mirror(ctx); err != nil {
		return err
	}
	err := c.whole.Wipe(ctx, record, func(offset int64) error {
		defer failpoint.WipeAdvanced.Reach()
		c.obstruct(record.ID, nil)
		return c.editDisk(record.ID, func(d *ledger.Disk) { d.WipedBytes = offset })
	})
	if errors.Is(err, whole.ErrRewritten) {
		return c.editDisk(record.ID, func(d *ledger.Disk) {
			d.Owner, d.ReservedAt, d.Content, d.WipedBytes, d.SetAside = model.Owner{}, 0, ledger.Used, 0, err.Error()
		})
	}
	if err != nil {
		return err
	}
	failpoint.WipeZeroed.Reach()
	if err := c.finishWipe(ctx, record); err != nil {
		return err
	}
	failpoint.WipeCommitted.Reach()
	c.config.Log.Info("wiped a disk", "disk", record.ID)
	return c.mirror(ctx)
}

// finishWipe has the disk's verdict ready before its record goes, so that no
// door sees the disk vanish in between.
func (c *Core) finishWipe(ctx context.Context, record ledger.Disk) error {
	release, err := c.diskLocks.Lock(ctx, record.ID)
	if err != nil {
		return err
	}
	defer release()
	if err := c.rescan(); err != nil {
		return err
	}
	s := c.surveyed()
	if d, err := s.snapshot.Find(record.ID); err == nil && s.poolOf(d.ID) != nil {
		c.judge(ctx, d)
	}
	c.saveReadings()
	return c.editDisk(record.ID, func(d *ledger.Disk) {
		d.Content, d.WipedBytes, d.Unread, d.Seen.Signatures, d.Seen.HasHead = ledger.Blank, 0, false, "", false
	})
}

func (c *Core) editDisk(id model.DiskID, edit func(*ledger.Disk)) error {
	return c.commit(func(state ledger.State) error {
		record := state.Disks[id]
		edit(&record)
		state.PutDisk(record)
		return nil
	})
}

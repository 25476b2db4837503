package storage

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/whole"
)

const (
	// idleReads is how many disks are read at once while no pod waits for them.
	idleReads = 2
	// readStep is how often a full read records its progress.
	readStep = 5 * time.Second
	// shortRead is the most that a request waits to have read, rather than fail with ErrReading.
	shortRead = units.Gi
)

// unread is an ErrReading that names its disk.
type unread struct {
	id model.DiskID
	// done of size bytes have been read.
	done, size int64
	obstacle   error
}

func (u *unread) Error() string {
	if u.obstacle != nil {
		return fmt.Sprintf("disk %s is %v; waiting: %v", u.id, model.ErrReading, u.obstacle)
	}
	return fmt.Sprintf("disk %s is %v (%d%%)", u.id, model.ErrReading, percent(u.done, u.size))
}

func (*unread) Unwrap() error { return model.ErrReading }

func (u *unread) short() bool { return u.size-u.done <= shortRead && u.obstacle == nil }

func percent(done, size int64) int64 { return min(100, done/max(1, size/100)) }

// waived says whether the disk's Pool accepts data that berth did not write.
func (v *View) waived(id model.DiskID) bool {
	p := v.poolOf(id)
	return p != nil && p.Spec.Disks.AllowUnrecognizedData
}

// checkZeros says why a pod cannot have a blank disk raw yet, if it cannot.
func (v *View) checkZeros(id model.DiskID) error {
	d, err := v.snapshot.Find(id)
	if err != nil {
		return fmt.Errorf("disk %s is %w", id, model.ErrMissing)
	}
	switch r := v.config.Inventory.Reading(d); {
	case r.Zeros(), v.waived(id):
		return nil
	case r.HasData:
		return fmt.Errorf("%s is %w: %s", d.Path, model.ErrUnavailable, v.whyNotBlank(d))
	default:
		return &unread{id, r.ZeroBytes, r.SizeBytes, v.obstacles[id]}
	}
}

// checkRaw says why a new holder cannot have the disk without a filesystem, if it cannot.
func (v *View) checkRaw(record ledger.Disk) error {
	if record.Content == ledger.Blank {
		return v.checkZeros(record.ID)
	}
	if record.Unread {
		return fmt.Errorf("disk %s is %w as a raw device: it keeps a filesystem that was made before the disk was read in full; berth disk wipe frees it",
			record.ID, model.ErrUnavailable)
	}
	return nil
}

// whyNotBlank says what keeps a disk that probes find blank from being taken, or returns "".
func (v *View) whyNotBlank(d inventory.Disk) string {
	r := v.config.Inventory.LastReading(d)
	switch suspicion := v.suspicion(d, r); {
	case r.HasData && (suspicion != "" || !v.waived(d.ID)):
		return fmt.Sprintf("it holds data at byte %d, which this root has no record of; copy what you need from it, and use berth disk wipe", r.DataAt)
	case suspicion != "" && !v.foresees:
		return fmt.Sprintf("it is being read in full (%d%%), since %s", percent(r.ZeroBytes, r.SizeBytes), suspicion)
	}
	return ""
}

// suspicion says why not even a filesystem may be made on a disk before it has been read in full, or returns "".
func (v *View) suspicion(d inventory.Disk, r inventory.Reading) string {
	if _, recorded := v.state.Disks[d.ID]; recorded || r.Zeros() {
		return ""
	}
	if r.Suspect {
		return "it may have had a holder of which this root has lost the record"
	}
	for id, record := range v.state.Disks {
		if record.SizeBytes != d.SizeBytes || record.Content != ledger.Used || record.Label != "" || record.Owner.Group != "" {
			continue
		}
		if _, err := v.snapshot.Find(id); err != nil {
			return "a raw disk of its size is away, and may have come back with a new ID"
		}
	}
	return ""
}

// whyAside is whyNotBlank for a disk that a probe has no more to say against.
func (v *View) whyAside(d inventory.Disk) string {
	if v.seemsBlank(d) || v.verdicts[d.ID].Cause == inventory.UnrecognizedData && v.config.Inventory.LastReading(d).Buried() {
		return v.whyNotBlank(d)
	}
	return ""
}

// fitRead is placement.Fit, but fails with ErrReading rather than give a raw volume a disk
// that has yet to be read. If that is far off, it prefers one that has been.
func (v *View) fitRead(request placement.Request) (placement.Plan, error) {
	capacity := v.Capacity()
	plan, err := placement.Fit(capacity, request)
	for _, planned := range plan.Volumes {
		if err == nil && v.pool(planned.Pool).Spec.Whole != nil && planned.FSType == "" && !planned.Encrypted {
			err = v.checkZeros(model.DiskID(planned.Disk))
		}
	}
	if u, waits := errors.AsType[*unread](err); !waits || u.short() {
		return plan, err
	}
	for i, p := range capacity.Pools {
		if p.Kind == placement.Whole {
			capacity.Pools[i].Disks = slices.DeleteFunc(p.Disks, func(d placement.Disk) bool { return v.checkZeros(model.DiskID(d.ID)) != nil })
		}
	}
	if other, misfit := placement.Fit(capacity, request); misfit == nil {
		return other, nil
	}
	return plan, err
}

// toRead says whether the full read of a disk has yet to end.
func (v *View) toRead(d inventory.Disk) bool {
	record, recorded := v.state.Disks[d.ID]
	p, r := v.poolOf(d.ID), v.config.Inventory.LastReading(d)
	if recorded {
		if _, err := whole.Identify(v.snapshot, record); err != nil || d.Fault != "" {
			return false
		}
	}
	switch {
	case record.Owner.Group != "":
		return v.memberToRead(record)
	case r.Zeros() || r.HasData:
		return false
	case recorded:
		return record.Content == ledger.Blank && record.Owner.Door != "" && !v.waived(d.ID)
	}
	return v.seemsBlank(d) && v.cleared(d.ID) && (v.suspicion(d, r) != "" || p.Spec.Whole != nil && !v.waived(d.ID))
}

// Reading says whether a disk is being read in full.
func (v *View) Reading() bool {
	return slices.ContainsFunc(v.snapshot.Disks, func(d inventory.Disk) bool { return v.obstacles[d.ID] == nil && v.toRead(d) })
}

// keepReading reads new disks in full, a few at a time, until ctx ends.
func (c *Core) keepReading(ctx context.Context) {
	for {
		changed, view, started := c.Changed(), c.View(), 0
		for _, d := range view.snapshot.Disks {
			if started < idleReads && view.toRead(d) {
				if c.startRead(d.ID); view.obstacles[d.ID] == nil {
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

func (c *Core) startReads(ids []model.DiskID) {
	for _, id := range ids {
		c.startRead(id)
	}
}

// startRead reads a disk in the background for as long as that is due.
func (c *Core) startRead(id model.DiskID) {
	due := func() (inventory.Disk, bool) {
		view := c.View()
		d, err := view.snapshot.Find(id)
		return d, err == nil && view.toRead(d)
	}
	c.chore("read "+string(id), func() bool { _, yes := due(); return yes }, func(ctx context.Context) (err error) {
		for end := time.Now().Add(readStep); err == nil && time.Now().Before(end); {
			d, yes := due()
			if !yes {
				break
			}
			if c.ledger.State().Disks[id].Owner.Group != "" {
				err = c.readMember(ctx, d, end)
			} else {
				err = c.config.Inventory.ReadOn(ctx, d)
			}
		}
		if ctx.Err() == nil {
			_, yes := due()
			c.noteRead(id, yes, err)
		}
		return err
	})
}

// noteRead lets no failure outlast a read that is no longer due.
func (c *Core) noteRead(id model.DiskID, due bool, failure error) {
	if !due {
		failure = nil
	}
	if d, err := c.surveyed().snapshot.Find(id); err == nil && c.config.Inventory.LastReading(d).HasData {
		c.probe(map[model.DiskID]bool{id: true}) // It may have more to say, as of a new filesystem.
	}
	c.obstruct(id, failure)
	c.saveReadings()
	c.announce()
}

// whenRead calls try again for as long as it fails for a read that is about to end.
func (c *Core) whenRead(ctx context.Context, try func() error) error {
	for {
		changed := c.Changed()
		err := try()
		u, waits := errors.AsType[*unread](err)
		if !waits {
			return err
		}
		view := c.View()
		d, away := view.snapshot.Find(u.id)
		if c.startRead(u.id); !u.short() || away != nil {
			return err
		}
		if !view.toRead(d) {
			return try() // It has just ended, or cannot go on.
		}
		select {
		case <-changed:
		case <-c.life.Done():
			return err
		case <-ctx.Done():
			return err
		}
	}
}

// checkBlank reports the disks in which a full read has met data.
func (v *View) checkBlank(found *findings) {
	for _, d := range v.snapshot.Disks {
		record, recorded := v.state.Disks[d.ID]
		reason := whyMemberIsAside(record)
		if (!recorded || record.Content == ledger.Blank) && v.poolOf(d.ID) != nil && v.config.Inventory.LastReading(d).Buried() {
			reason = v.whyNotBlank(d)
		}
		if reason != "" {
			found.add("disk "+string(d.ID), errors.New("it is set aside: "+reason))
		}
	}
}

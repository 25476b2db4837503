package storage

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/whole"
)

// lastLook bounds the look that Close takes at the disks.
const lastLook = 3 * time.Second

// disinherited is why a disk is set aside whose holder went while it was Inherited.
const disinherited = "its holder was deleted in a copy or a backup of the root, and its data may be another's; berth disk wipe erases it"

// errOvertaken means that a record changed while its disk was being read.
var errOvertaken = errors.New("the disk's record has changed")

// examined returns a disk's record with what the disk itself now shows.
func examined(ctx context.Context, config Config, state ledger.State, d inventory.Disk, occasion whole.Occasion) (ledger.Disk, error) {
	record := state.Disks[d.ID]
	e := whole.Examination{Occasion: occasion, Record: record, Volume: state.Volumes[record.Owner.Volume], Original: config.root.CopyOf.Path}
	glance := config.Inventory.Glance(d)
	if record.Attachment != whole.Attachment(d) {
		return record, nil // Only an operator, or its volume group, can vouch for it.
	}
	if e.Settled(glance) {
		return e.Unobserved(), nil
	}
	now, err := config.Inventory.Observe(ctx, d, e.Fingerprinted())
	switch {
	case ctx.Err() != nil:
		return record, ctx.Err()
	case err == nil:
		return e.Conclude(now), nil
	case e.Vouched(glance):
		return e.Unobserved(), nil // A bad sector keeps nobody from the rest of their data.
	}
	record.Doubt = ledger.Doubt{Attachment: glance.Attachment, Reason: "it could not be read: " + err.Error()}
	return record, nil
}

// examine records whether a disk is the one that its record is about, and returns that record.
func (c *Core) examine(ctx context.Context, d inventory.Disk, occasion whole.Occasion) (ledger.Disk, error) {
	release, err := c.examining.Lock(ctx, d.ID)
	if err != nil {
		return ledger.Disk{}, err
	}
	defer release()
	for {
		state := c.ledger.State()
		before, recorded := state.Disks[d.ID]
		if !recorded {
			return before, nil
		}
		after, err := examined(ctx, c.config, state, d, occasion)
		if err != nil || after == before {
			return before, err
		}
		err = c.commit(func(now ledger.State) error {
			if now.Disks[d.ID] != before || now.Volumes[before.Owner.Volume] != state.Volumes[before.Owner.Volume] {
				return errOvertaken
			}
			now.PutDisk(after)
			return nil
		})
		// A full root keeps no pod from its disk for the sake of a newer count of writes.
		if before.Seen.WrittenBytes = after.Seen.WrittenBytes; before == after && !errors.Is(err, errOvertaken) {
			return after, nil
		}
		if !errors.Is(err, errOvertaken) {
			return after, err
		}
	}
}

// handOver proves disks that a pod is about to get.
func (c *Core) handOver(ids []model.DiskID) error {
	for _, id := range ids {
		if _, err := c.whole.Prove(c.ledger.State().Disks[id]); err != nil {
			_ = c.link(id) // It removes the link, and fails for the same reason.
			return err
		}
	}
	return nil
}

// recorded returns the attached disks that have a record.
func (v *View) recorded() []inventory.Disk {
	return slices.DeleteFunc(slices.Clone(v.snapshot.Disks), func(d inventory.Disk) bool {
		_, recorded := v.state.Disks[d.ID]
		return !recorded || d.Ambiguous
	})
}

// lookAt examines a disk that nothing waits for.
func (c *Core) lookAt(ctx context.Context, d inventory.Disk) {
	if _, err := c.examine(ctx, d, whole.Found); err != nil && ctx.Err() == nil {
		c.config.Log.Warn("cannot record what a disk holds", "disk", d.ID, "error", err)
	}
}

// takeLastLook notes what pods have written, so that the next boot knows their disks again.
func (c *Core) takeLastLook() {
	ctx, cancel := context.WithTimeout(context.Background(), lastLook)
	defer cancel()
	inventory.SideBySide(c.View().recorded(), func(_ int, d inventory.Disk) { c.lookAt(ctx, d) })
}

// examineRecorded gives a View that has no Core what a start would conclude of its recorded disks.
func (v *View) examineRecorded(ctx context.Context) {
	disks := slices.DeleteFunc(v.recorded(), func(d inventory.Disk) bool {
		_, err := whole.Identify(v.snapshot, v.state.Disks[d.ID])
		return err == nil
	})
	records := make([]ledger.Disk, len(disks))
	inventory.SideBySide(disks, func(i int, d inventory.Disk) {
		records[i], _ = examined(ctx, v.config, v.state, d, whole.Found) // Only ctx makes it fail.
	})
	for _, record := range records {
		v.state.PutDisk(record)
	}
}

// inherit makes every disk of a root that is a copy or a backup prove itself. Such
// a root knows nothing of what has happened since, so it goes on with no wipe or format.
func inherit(state *ledger.State, config Config, s survey) {
	seen := maps.Clone(state.Disks)
	restore(state, state.Owners())
	for id, record := range state.Disks {
		record.Seen, record.Inherited = seen[id].Seen, true
		state.PutDisk(record)
	}
	for _, d := range suspectAll(config, s, *state) {
		if config.root.Arrival == Copied {
			state.PutDisk(ledger.Disk{
				ID: d.ID, Pool: s.poolOf(d.ID).Name, SizeBytes: d.SizeBytes, Content: ledger.Blank, Attachment: whole.Attachment(d), Inherited: true,
			})
		}
	}
}

// inherited says whether what a root knows of whole disks comes from a copy or a
// backup. Release 0.1.0 left nothing to tell a backup by.
func inherited(root Root, state ledger.State, owners ledger.Owners, mirrorErr error) bool {
	if root.Arrival == Copied || owners.Restored {
		return true
	}
	return mirrorErr != nil && root.Arrival == Restored && observed(state)
}

// observed says whether the ledger has anything to prove a disk by.
func observed(state ledger.State) bool {
	return slices.ContainsFunc(state.SortedDisks(), func(d ledger.Disk) bool { return d.Seen.Attachment != "" })
}

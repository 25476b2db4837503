package disks

import (
	"context"
	"errors"
	"slices"
	"time"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// lastLook bounds the look that Close takes at the disks.
const lastLook = 3 * time.Second

// errOvertaken means that a record changed while its disk was being read.
var errOvertaken = errors.New("the disk's record has changed")

// examined returns a disk's record with what the disk itself now shows.
func examined(ctx context.Context, host Host, state ledger.State, d inventory.Disk, occasion Occasion) (ledger.Disk, error) {
	record := state.Disks[d.ID]
	e := Examination{Occasion: occasion, Record: record, Volume: state.Volumes.Get(record.Owner.Volume), Original: host.Root.CopyOf.Path}
	for id, other := range state.Disks {
		e.Twinned = e.Twinned || id != d.ID && other.Label != "" && other.Label == record.Label
	}
	glance := host.Inventory.Glance(d)
	if awaited(record, d) || unprovable(record, d) {
		return record, nil
	}
	if e.Settled(glance) {
		return e.Unobserved(), nil
	}
	now, err := host.Inventory.Observe(ctx, d, e.Fingerprinted())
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
func (m *Manager) examine(ctx context.Context, d inventory.Disk, occasion Occasion) (ledger.Disk, error) {
	release, err := m.examining.Lock(ctx, d.ID)
	if err != nil {
		return ledger.Disk{}, err
	}
	defer release()
	for {
		state := m.Ledger.State()
		before, recorded := state.Disks[d.ID]
		if !recorded {
			return before, nil
		}
		after, err := examined(ctx, m.Host, state, d, occasion)
		if err != nil || after == before {
			return before, err
		}
		err = m.Ledger.Commit(func(now ledger.State) error {
			if now.Disks[d.ID] != before || now.Volumes.Get(before.Owner.Volume) != state.Volumes.Get(before.Owner.Volume) {
				return errOvertaken
			}
			now.PutDisk(after)
			return nil
		})
		// A full root keeps no pod from its disk for the sake of a newer count of writes.
		if before.Seen.WrittenBytes = after.Seen.WrittenBytes; before == after && !errors.Is(err, errOvertaken) {
			return after, nil
		}
		if err == nil {
			m.deactivate(ctx, d, before, after)
		}
		if !errors.Is(err, errOvertaken) {
			return after, err
		}
	}
}

// deactivate takes down a tenant's unused LVM and RAID on a disk that has just been proved after a boot or a replug.
// No pod has had the disk since, so it is udev that activated them, before berth could keep it off.
func (m *Manager) deactivate(ctx context.Context, d inventory.Disk, before, after ledger.Disk) {
	reattached := before.Seen.Attachment != "" && before.Seen.Attachment != after.Seen.Attachment
	if !reattached || before.Inherited || !after.HasTenantsData() {
		return
	}
	if err := m.Inventory.RemoveHolders(ctx, d); err != nil {
		m.Log.Warn("the host has a tenant's LVM or RAID active", "disk", d.ID, "error", err)
	}
}

// HandOver proves disks that a pod is about to get, and then saves the mirror.
func (m *Manager) HandOver(ctx context.Context, ids []model.DiskID) error {
	for _, id := range ids {
		if _, err := m.Finder.Prove(m.Ledger.State().Disks[id]); err != nil {
			_ = m.Links.Update(id) // It removes the link, and fails for the same reason.
			return err
		}
	}
	return m.Ledger.SaveMirror(ctx)
}

// recorded returns the attached disks that have a record.
func recorded(v *View) []inventory.Disk {
	return slices.DeleteFunc(slices.Clone(v.Snapshot.Disks), func(d inventory.Disk) bool {
		_, recorded := v.State.Disks[d.ID]
		return !recorded || d.Ambiguous
	})
}

// lookAt examines a disk that nothing waits for.
func (m *Manager) lookAt(ctx context.Context, d inventory.Disk) {
	if _, err := m.examine(ctx, d, Found); err != nil && ctx.Err() == nil {
		m.Log.Warn("cannot record what a disk holds", "disk", d.ID, "error", err)
	}
}

// ExamineRecorded gives a View that has no Manager what a start would conclude of its recorded disks.
func (v *View) ExamineRecorded(ctx context.Context) {
	disks := slices.DeleteFunc(recorded(v), func(d inventory.Disk) bool {
		_, err := Identify(v.Snapshot, v.State.Disks[d.ID])
		return err == nil
	})
	records := make([]ledger.Disk, len(disks))
	inventory.SideBySide(disks, func(i int, d inventory.Disk) {
		records[i], _ = examined(ctx, v.Host, v.State, d, Found) // Only ctx makes it fail.
	})
	for _, record := range records {
		v.State.PutDisk(record)
	}
}

// Package whole works on disks that are handed out undivided: it finds the disk
// behind a record, formats it, tells whether it is idle, and wipes it. It never
// trusts a kernel name, nor an ID alone.
package whole

import (
	"context"
	"errors"
	"fmt"
	"os"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/host/luks"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// ErrUnconfirmed means that a disk has the recorded ID, and may be another or
// another's. It is also pool.ErrMissing, since the right one is not to be had.
var ErrUnconfirmed = errors.New("unconfirmed")

type unconfirmed struct {
	id     model.DiskID
	reason string
	// unexamined says that nothing speaks against it yet.
	unexamined bool
	// wiping says that a wipe waits for it.
	wiping bool
}

func (u unconfirmed) Error() string {
	if u.unexamined {
		return fmt.Sprintf("disk %s has yet to be examined", u.id)
	}
	if u.wiping {
		return fmt.Sprintf("disk %s is set aside: %s; a wipe is due, so berth disk confirm erases it", u.id, u.reason)
	}
	return fmt.Sprintf("disk %s is set aside: %s; if it is the same disk, with the same holder, berth disk confirm gives it back", u.id, u.reason)
}

func (unconfirmed) Unwrap() []error { return []error{ErrUnconfirmed, model.ErrMissing} }

// Unexamined says whether Identify has failed only because the disk has yet to be examined.
func Unexamined(err error) bool {
	u, _ := errors.AsType[unconfirmed](err)
	return u.unexamined
}

// Backend implements pool.Backend.
type Backend struct {
	Inventory *inventory.Inventory
	// Record returns the ledger's record of a disk.
	Record func(model.DiskID) ledger.Disk
	// Snapshot returns a recent scan, which is only a hint.
	Snapshot func() *inventory.Snapshot
	// Examine records what an Examination of the disk concludes, and returns that
	// record. It is nil in a Backend that only looks.
	Examine func(inventory.Disk, Occasion) (ledger.Disk, error)
}

// Attachment returns what must stay the same for a disk that is known only by
// its slot to be the same disk. It is empty for any other.
func Attachment(d inventory.Disk) string {
	if d.Identity != inventory.BySlot {
		return ""
	}
	return d.Attachment()
}

// Identify returns the disk of a snapshot that a record is about.
func Identify(snapshot *inventory.Snapshot, record ledger.Disk) (inventory.Disk, error) {
	d, err := snapshot.Find(record.ID)
	wiping := record.Content == ledger.Wiping
	switch {
	case errors.Is(err, inventory.ErrNotFound):
		return d, fmt.Errorf("disk %s is %w", record.ID, model.ErrMissing)
	case err != nil:
		return d, err
	case Attachment(d) != record.Attachment:
		return d, unconfirmed{id: d.ID, reason: "it is known only by its slot, and was unplugged or rebooted since berth took it", wiping: wiping}
	case record.Doubt.Attachment == d.Attachment():
		return d, unconfirmed{id: d.ID, reason: record.Doubt.Reason, wiping: wiping}
	case record.Seen.Attachment != d.Attachment() || record.Inherited:
		return d, unconfirmed{id: d.ID, unexamined: true}
	}
	return d, nil
}

// Find returns the disk that a record is about, as it is attached now.
func (b Backend) Find(record ledger.Disk) (inventory.Disk, error) {
	if d, err := Identify(b.Snapshot(), record); err == nil && b.Inventory.Verify(d) == nil {
		return d, nil
	}
	return b.findAfresh(record, Found)
}

// Prove is Find for a disk that berth or a pod is about to write to.
func (b Backend) Prove(record ledger.Disk) (inventory.Disk, error) {
	return b.findAfresh(record, BeforeWrite)
}

// Rest notes what a disk holds once its pod is done with it, so that it can be
// told from another later. One that cannot be read goes without.
func (b Backend) Rest(record ledger.Disk) { _, _ = b.findAfresh(record, AtRest) }

func (b Backend) findAfresh(record ledger.Disk, occasion Occasion) (inventory.Disk, error) {
	snapshot, err := b.Inventory.Scan()
	if err != nil {
		return inventory.Disk{}, err
	}
	d, err := Identify(snapshot, record)
	if b.Examine == nil || err != nil && !errors.Is(err, ErrUnconfirmed) || occasion == Found && !Unexamined(err) {
		return d, err
	}
	if record, err = b.Examine(d, occasion); err != nil {
		return d, err
	}
	return Identify(snapshot, record)
}

// Create implements pool.Backend.
func (b Backend) Create(ctx context.Context, v ledger.Volume) error {
	device, err := b.Attach(v)
	if err != nil {
		return err
	}
	defer device.Close()
	failpoint.CreateOpened.Reach()
	err = pool.Format(ctx, v, device.Name())
	failpoint.CreateFormatted.Reach()
	return err
}

// Locate implements pool.Backend.
func (b Backend) Locate(v ledger.Volume) (string, error) {
	d, err := b.Find(b.Record(v.Disk))
	return d.Path, err
}

// Attach implements pool.Backend. The kernel gives an open device's number to no other disk.
func (b Backend) Attach(v ledger.Volume) (*os.File, error) {
	d, err := b.Prove(b.Record(v.Disk))
	if err != nil {
		return nil, err
	}
	if d.SizeBytes < v.SizeBytes {
		return nil, fmt.Errorf("part of disk %s is %w: it has %d bytes, and had %d", d.ID, model.ErrMissing, d.SizeBytes, v.SizeBytes)
	}
	if number, _ := blockdev.NumberAt(d.Path); number != d.Number {
		return nil, fmt.Errorf("%s is not the node of disk %s", d.Path, d.ID)
	}
	device, err := os.Open(d.Path)
	if err != nil {
		return nil, err
	}
	if err := b.Inventory.Verify(d); err != nil {
		return nil, errors.Join(err, device.Close())
	}
	return device, nil
}

// Device implements pool.Backend.
func (b Backend) Device(v ledger.Volume) (blockdev.Node, error) {
	d, err := b.Find(b.Record(v.Disk))
	return d.Node, err
}

// Detach implements pool.Backend. A disk is its own block device, so there is nothing to undo.
func (b Backend) Detach(v ledger.Volume) error {
	b.Rest(b.Record(v.Disk))
	return nil
}

// Idle implements pool.Backend. A disk that is away counts as idle: its record
// waits for it, and the wipe checks again.
func (b Backend) Idle(ctx context.Context, v ledger.Volume) error {
	d, err := b.Find(b.Record(v.Disk))
	if errors.Is(err, model.ErrMissing) {
		return nil
	}
	if err != nil {
		return err
	}
	// Unused takes an encrypted volume's plain view for something that a tenant has left.
	if v.Encrypted {
		if _, err := luks.Plain(d.Node); !errors.Is(err, luks.ErrClosed) {
			return fmt.Errorf("%s is %w: it is staged, and unlocked", d.Path, model.ErrInUse)
		}
	}
	return b.Unused(ctx, d)
}

// Erase implements pool.Backend. The disk's record outlives the volume's, and
// keeps it from everyone until Wipe has run.
func (Backend) Erase(ledger.Volume) error { return nil }

package disks

import (
	"context"
	"errors"
	"fmt"
	"os"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// ErrUnconfirmed means that a disk has the recorded ID, and may be another or
// another's. It is also model.ErrMissing, since the right one is not to be had.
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

// Attachment returns what must stay the same for a disk that is known only by
// its slot to be the same disk. It is empty for any other.
func Attachment(d inventory.Disk) string {
	if d.Identity != inventory.BySlot {
		return ""
	}
	return d.Attachment()
}

// unprovable says whether a disk that is known only by its slot has been attached again, with no label to prove it by.
func unprovable(record ledger.Disk, d inventory.Disk) bool {
	return Attachment(d) != record.Attachment && (record.Content == ledger.Blank || Examination{Record: record}.label() == "")
}

// awaited says whether a disk that has just been attached must wait for multipathd.
func awaited(record ledger.Disk, d inventory.Disk) bool {
	return d.Awaited != "" && record.Seen.Attachment != d.Attachment()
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
	case awaited(record, d):
		return d, fmt.Errorf("disk %s is %w for now: %s", record.ID, model.ErrMissing, d.Awaited)
	case unprovable(record, d):
		return d, unconfirmed{id: d.ID, reason: "it is known only by its slot, has no UUID of berth's, and was unplugged or rebooted since berth took it", wiping: wiping}
	case record.Doubt.Attachment == d.Attachment():
		return d, unconfirmed{id: d.ID, reason: record.Doubt.Reason, wiping: wiping}
	case record.Seen.Attachment != d.Attachment() || record.Attachment != Attachment(d) || record.Inherited:
		return d, unconfirmed{id: d.ID, unexamined: true}
	}
	return d, nil
}

// Finder finds the disk behind a record, as it is attached now.
type Finder struct {
	inventory *inventory.Inventory
	// snapshot returns a recent scan, which is only a hint.
	snapshot func() *inventory.Snapshot
	// examine records what an Examination of the disk concludes, and returns that
	// record. It is nil in a Finder that only looks.
	examine func(inventory.Disk, Occasion) (ledger.Disk, error)
}

// Find returns the disk that a record is about, as it is attached now.
func (f Finder) Find(record ledger.Disk) (inventory.Disk, error) {
	if d, err := Identify(f.snapshot(), record); err == nil && f.inventory.Verify(d) == nil {
		return d, nil
	}
	return f.findAfresh(record, Found)
}

// Prove is Find for a disk that berth or a pod is about to write to.
func (f Finder) Prove(record ledger.Disk) (inventory.Disk, error) {
	return f.findAfresh(record, BeforeWrite)
}

// Rest notes what a disk holds once its pod is done with it, so that it can be
// told from another later. One that cannot be read goes without.
func (f Finder) Rest(record ledger.Disk) { _, _ = f.findAfresh(record, AtRest) }

func (f Finder) findAfresh(record ledger.Disk, occasion Occasion) (inventory.Disk, error) {
	snapshot, err := f.inventory.Scan()
	if err != nil {
		return inventory.Disk{}, err
	}
	d, err := Identify(snapshot, record)
	if f.examine == nil || err != nil && !errors.Is(err, ErrUnconfirmed) || occasion == Found && !Unexamined(err) {
		return d, err
	}
	if record, err = f.examine(d, occasion); err != nil {
		return d, err
	}
	return Identify(snapshot, record)
}

// Open proves a disk of at least that size, and opens it. The kernel gives an open device's number to no other disk.
func (f Finder) Open(record ledger.Disk, sizeBytes int64) (*os.File, error) {
	return f.open(record, sizeBytes, BeforeWrite)
}

// OpenToRead is Open for a caller that writes nothing, so what was last seen of the disk still holds.
func (f Finder) OpenToRead(record ledger.Disk, sizeBytes int64) (*os.File, error) {
	return f.open(record, sizeBytes, Found)
}

func (f Finder) open(record ledger.Disk, sizeBytes int64, occasion Occasion) (*os.File, error) {
	d, err := f.findAfresh(record, occasion)
	if err != nil {
		return nil, err
	}
	if d.SizeBytes < sizeBytes {
		return nil, fmt.Errorf("part of disk %s is %w: it has %d bytes, and had %d", d.ID, model.ErrMissing, d.SizeBytes, sizeBytes)
	}
	if number, _ := blockdev.NumberAt(d.Path); number != d.Number {
		return nil, fmt.Errorf("%s is not the node of disk %s", d.Path, d.ID)
	}
	device, err := os.Open(d.Path)
	if err != nil {
		return nil, err
	}
	if err := f.inventory.Verify(d); err != nil {
		return nil, errors.Join(err, device.Close())
	}
	return device, nil
}

// Unmounted returns model.ErrInUse if a device is mounted, or is published raw, which nothing need have open.
func Unmounted(device blockdev.Node) error {
	table, err := filesystem.ReadTable()
	if paths := table.Of(device); len(paths) > 0 {
		return fmt.Errorf("%s is %w at %s", device.Path, model.ErrInUse, paths[0])
	}
	return err
}

// Unused returns model.ErrInUse if a process, a mount or a loop device has the
// disk. Idle LVM or RAID devices on top of it do not count.
func (f Finder) Unused(ctx context.Context, d inventory.Disk) error {
	if err := Unmounted(d.Node); err != nil {
		return err
	}
	usage, err := f.inventory.Users(ctx, d)
	switch {
	case err != nil:
		return err
	case len(usage.Processes)+len(usage.Loops) > 0:
		return fmt.Errorf("%s is %w by %s", d.Path, model.ErrInUse, usage)
	case len(usage.Holders) > 0:
		return nil
	}
	// A mount in another namespace shows only here.
	if err = f.inventory.CheckUnclaimed(d); errors.Is(err, blockdev.ErrBusy) {
		return fmt.Errorf("%w: %w", model.ErrInUse, err)
	}
	return err
}

// Vacate is Unused, and then removes what a tenant has stacked on the disk. It
// is for a disk whose holder has gone.
func (f Finder) Vacate(ctx context.Context, record ledger.Disk) (inventory.Disk, error) {
	d, err := f.findAfresh(record, Found)
	if err != nil {
		return d, err
	}
	if err := f.Unused(ctx, d); err != nil {
		return d, err
	}
	return d, f.inventory.RemoveHolders(ctx, d)
}

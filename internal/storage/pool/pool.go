// Package pool says what every kind of pool answers for: its capacity, where its volumes go,
// their storage, its recovery and its checks. No package outside pool asks which kind a pool
// is. A pool acts on storage, and never decides who owns it.
package pool

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/cgroup/iolimit"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/luks"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
)

// TendPeriod is how often pools are looked at, since others can fill or change them.
const TendPeriod = 5 * time.Second

var (
	// ErrUnchanged means that a change failed, and left nothing to finish.
	ErrUnchanged = errors.New("nothing was changed")
	// ErrDeferred means that a volume's storage is away, and that the pool erases it when it is back.
	ErrDeferred = errors.New("it is erased when its storage is back")
)

// Retry is a failure to make a volume that may be all there, so that its reservation stays for another try.
type Retry struct{ Err error }

func (r Retry) Error() string { return r.Err.Error() }
func (r Retry) Unwrap() error { return r.Err }

// Locator finds a volume's storage, and changes nothing.
type Locator interface {
	// Locate returns a file or device that holds the volume, or model.ErrMissing.
	Locate(v ledger.Volume) (string, error)
	// Device returns the volume's block device, or model.ErrDetached.
	Device(v ledger.Volume) (blockdev.Node, error)
	// RepairTarget returns the path at which a person repairs the volume, and what goes before their command.
	RepairTarget(v ledger.Volume) (path, prefix string)
}

// Backend is one kind of pool. Every method may be repeated, also after a crash
// halfway through it. Calls that change one volume never overlap.
type Backend interface {
	Locator
	// Look returns the pool as it is in a view of the disks.
	Look(view *disks.View) Reader
	// Recover records the volumes that describe themselves and that the ledger lacks. It comes before any other change.
	Recover(ctx context.Context) error
	// Run does the pool's own upkeep until ctx ends.
	Run(ctx context.Context) error

	// Create makes a Reserved volume that has no Source, and calls Format on it. After any
	// error but a Retry or fs.ErrExist, which means that another's storage is in the way, it is erased.
	Create(ctx context.Context, v ledger.Volume) error
	// Copy makes a Reserved snapshot, clone or restored volume, which starts with the bytes of its source and reads zeros after
	// them. The source may be in any pool, and the copy outlives it. If it is finished already, Copy does not touch the source.
	Copy(ctx context.Context, v ledger.Volume, source Source) error
	// Finished says whether a Reserved copy is all there. It fails if the copy's place cannot be seen.
	Finished(v ledger.Volume) (bool, error)
	// Attach gives the volume a block device, which stays the volume's until release, by when the caller has mounted it.
	Attach(ctx context.Context, v ledger.Volume) (path string, release func(), _ error)
	// Open returns a Ready volume's bytes, which for an encrypted one are its ciphertext.
	Open(ctx context.Context, v ledger.Volume, access blockdev.Access) (Bytes, error)
	// Retain keeps a staged volume's device from going with its last user, who may close it before release.
	Retain(v ledger.Volume) (release func())
	// Detach undoes Attach.
	Detach(v ledger.Volume) error
	// Idle returns model.ErrInUse unless the volume can be erased.
	Idle(ctx context.Context, v ledger.Volume) error
	// Erase gives back a Deleting volume's storage, or returns ErrDeferred. No later volume can read its data.
	Erase(v ledger.Volume) error
	// Disown records that an operator has given a volume up, and erases nothing.
	Disown(ctx context.Context, v ledger.Volume) error
	// WriteLabel makes whatever a lost ledger is rebuilt from describe the storage of a Ready record as next does.
	WriteLabel(ctx context.Context, v, next ledger.Volume) error
	// Committed follows each commit that changes a volume's record. After is zero if the record is gone.
	Committed(ctx context.Context, before, after ledger.Volume) error
}

// Soilable is a Backend whose new volumes do not always read as zeros.
type Soilable interface {
	// Soiled says whether a volume that has just been made may hold anything else.
	Soiled(v ledger.Volume) bool
}

// Drafter is a Backend whose unfinished copy is a file.
type Drafter interface {
	// AttachDraft gives that a block device, which goes with its last user.
	AttachDraft(v ledger.Volume) (*os.File, error)
}

// Measurable is a Backend that can tell how much of a volume has been written.
type Measurable interface {
	// DataBytes takes time in proportion to the pieces that the volume is in.
	DataBytes(v ledger.Volume) (int64, error)
}

// CountsSectors says whether a volume's content may be unreadable on sectors of another size. berth's own filesystems are readable on any.
func CountsSectors(v ledger.Volume) bool { return v.FSType == "" || v.Encrypted }

// CheckSectors refuses a planned copy whose content counts in other sectors than it gets. Zero is a size that is not known.
func CheckSectors(planned placement.Volume, gets uint32) error {
	if planned.SectorBytes == gets || planned.SectorBytes == 0 || gets == 0 {
		return nil
	}
	return fmt.Errorf("%w volume %q: its source is a raw or encrypted volume with sectors of %d bytes, and pool %q would give it sectors of %d, "+
		"on which its content may be unreadable", model.ErrInvalid, planned.Name, planned.SectorBytes, planned.Pool, gets)
}

// Passthrough says whether a pod can write to a volume with commands that the kernel neither traces nor counts.
func Passthrough(v ledger.Volume) bool {
	return v.Kind == placement.Whole && v.FSType == "" && !v.Encrypted
}

// Bytes is a volume's storage, open for direct I/O.
type Bytes interface {
	copier.Store
	io.Closer
	// SectorBytes is zero for a file, whose record says what its sectors are.
	SectorBytes() uint32
}

// Direct returns the Bytes of a file or device that has just been opened.
func Direct(f *os.File, err error) (Bytes, error) {
	if err != nil {
		return nil, err
	}
	direct, err := copier.Direct(f)
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return direct, nil
}

// ErrOldLedger means that a move has taken a copy further than its record says.
var ErrOldLedger = errors.New("the ledger may be an old one")

// CheckRole returns ErrOldLedger unless a label has its record's role, or the one before that, as after a crash.
func CheckRole(v ledger.Volume, label model.Role) error {
	earlier := map[model.Role]model.Role{model.Incoming: model.Incoming, model.Received: model.Incoming, model.Retired: model.Sealed, model.Standby: model.Standby, model.Journal: model.Journal}
	if label == v.Role || label == earlier[v.Role] || label == model.Standby && v.Role == model.Received || v.Committing() || v.Role != "" && v.Phase != ledger.Ready {
		return nil
	}
	return fmt.Errorf("a move has left it %s, which its record does not say, so %w", cmp.Or(label, "ready for use"), ErrOldLedger)
}

// CheckRollback returns ErrOldLedger if a label shows that a rollback has come further than its record says.
func CheckRollback(v ledger.Volume, label ledger.Rollback) error {
	if v.Rollback.Explains(label) {
		return nil
	}
	return fmt.Errorf("a rollback has come further than its record says, so %w", ErrOldLedger)
}

// ResizableBackend is a Backend that cuts volumes to size, and so can grow them.
type ResizableBackend interface {
	Backend
	// Grow takes a Ready volume, its label and its block device if it has one to
	// GrowBytes. It leaves alone what is inside. After any error but
	// ErrUnchanged it is called again.
	Grow(ctx context.Context, v ledger.Volume) error
}

// Source is what a Backend copies from, by one call of Hold or Transfer. Nothing stages, grows or deletes it until that has returned.
type Source struct {
	ledger.Volume
	// Hold runs capture with the source flushed, and with freeze also frozen if it is mounted. The writer
	// of a raw volume cannot be held back, so capture must be atomic. It returns the copy's record, as Transfer does.
	Hold func(freeze bool, capture func() error) (ledger.Volume, error)
	// Grouped says that Hold and Transfer wait for a group. One of them must then be called, and under no lock.
	// Several says that the group has other copies, until whose capture the source must stay frozen.
	Grouped, Several bool
	// Transfer copies the source's bytes while it is in use. It returns the copy's record, which then has
	// a snapshot's true time. It fails with model.ErrInUse if the source has a writer that cannot be held back.
	Transfer func(to copier.Sink) (ledger.Volume, error)
	// Progress is told how far any other work has come.
	Progress jobs.Progress
}

// Format readies a new volume, whose storage is the device or file at path. An
// encrypted one gets its filesystem when it is first staged, and has a key. One that is Receiving stays blank.
func Format(ctx context.Context, v ledger.Volume, path string) error {
	switch {
	case v.Receiving():
	case v.Encrypted:
		return luks.Clear(path)
	case v.FSType != "":
		return filesystem.Format(ctx, v.FSType, path)
	}
	return nil
}

// Reclaims says whether a volume's pool gets back the blocks that the volume discards.
func Reclaims(v ledger.Volume) bool { return v.LVM.Thin }

// Rediscover returns what may be due in a volume that only a label describes.
func Rediscover(v ledger.Volume, path string) ledger.Due {
	return ledger.Due{Format: v.Encrypted && luks.Virgin(path), Identity: v.Source != "", Fill: true}
}

// Volumes is how a pool's upkeep gets its turn at a volume.
type Volumes interface {
	// IfIdle calls do with the volume's lock and its record, unless another has that lock.
	IfIdle(name string, do func(ledger.Volume))
	Delete(ctx context.Context, name string) error
	// FinishDeletion erases a volume only if it is Deleting.
	FinishDeletion(ctx context.Context, name string) error
}

// DeviceOf returns the pool's device, or the plain view of it if it is encrypted.
func DeviceOf(b Locator, v ledger.Volume) (blockdev.Node, error) {
	device, err := b.Device(v)
	if err != nil || !v.Encrypted {
		return device, err
	}
	if device, err = luks.Plain(device); errors.Is(err, luks.ErrClosed) {
		err = model.ErrDetached
	}
	return device, err
}

// InUse tells a staged volume from an idle whole disk, which has a device all the same.
func InUse(device blockdev.Node) bool {
	mounts, _ := filesystem.ReadTable()
	return len(mounts.Of(device)) > 0
}

// CheckLimits fails if a staged volume's I/O limits are not in force.
func CheckLimits(v ledger.Volume, device blockdev.Node) error {
	if v.Limits == (placement.IOLimits{}) || !InUse(device) {
		return nil
	}
	if err := iolimit.Host.Check(device.Number, v.Limits); err != nil {
		return fmt.Errorf("its I/O limits are not enforced: %w", err)
	}
	return nil
}

// Attached is the result of an Attach that has opened the device.
func Attached(device *os.File, err error) (path string, release func(), _ error) {
	if err != nil {
		return "", nil, err
	}
	return device.Name(), func() { _ = device.Close() }, nil // It was never written.
}

// Package whole gives each volume a disk of its own, undivided. Such a volume cannot grow,
// and only the ledger and its mirror say whose it is.
package whole

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/host/luks"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// locator implements pool.Locator.
type locator struct {
	finder disks.Finder
	state  func() ledger.State
}

func (l locator) record(v ledger.Volume) ledger.Disk { return l.state().Disks[v.Disk] }

func (l locator) find(v ledger.Volume) (inventory.Disk, error) { return l.finder.Find(l.record(v)) }

func (l locator) Locate(v ledger.Volume) (string, error) {
	d, err := l.find(v)
	return d.Path, err
}

func (l locator) Device(v ledger.Volume) (blockdev.Node, error) {
	d, err := l.find(v)
	return d.Node, err
}

func (l locator) RepairTarget(v ledger.Volume) (path, prefix string) {
	path, _ = l.Locate(v) // The caller has found it.
	return path, ""
}

// Pool implements pool.Backend. The zero Pool can only Look.
type Pool struct {
	locator
	disks *disks.Manager
}

// New returns the pool of a node's disks.
func New(manager *disks.Manager) *Pool {
	return &Pool{locator{manager.Finder, manager.Ledger.State}, manager}
}

// Recover implements pool.Backend. The ledger has been compared with the mirror before it was opened.
func (p *Pool) Recover(ctx context.Context) error { return p.disks.Ledger.SaveMirror(ctx) }

// Run implements pool.Backend. Disks are kept by their Manager.
func (*Pool) Run(context.Context) error { return nil }

// Create implements pool.Backend.
func (p *Pool) Create(ctx context.Context, v ledger.Volume) error {
	if err := p.disks.Ledger.SaveMirror(ctx); err != nil {
		return pool.Retry{Err: err}
	}
	device, err := p.finder.Open(p.record(v), v.SizeBytes)
	if err != nil {
		return err
	}
	defer device.Close()
	failpoint.CreateOpened.Reach()
	defer failpoint.CreateFormatted.Reach()
	return pool.Format(ctx, v, device.Name())
}

// Soiled implements pool.Soilable. Only a Pool that allows unrecognized data gives a copy such a disk.
func (p *Pool) Soiled(v ledger.Volume) bool {
	d, err := p.find(v)
	return err != nil || !p.disks.Inventory.Reading(d).Zeros()
}

// Open implements pool.Backend.
func (p *Pool) Open(_ context.Context, v ledger.Volume, access blockdev.Access) (pool.Bytes, error) {
	if access != blockdev.ReadWrite {
		return pool.Direct(p.finder.OpenToRead(p.record(v), v.SizeBytes))
	}
	device, err := p.finder.Open(p.record(v), v.SizeBytes)
	if err != nil {
		return nil, err
	}
	defer device.Close()
	return pool.Direct(os.OpenFile(device.Name(), os.O_RDWR, 0))
}

// Attach implements pool.Backend.
func (p *Pool) Attach(ctx context.Context, v ledger.Volume) (string, func(), error) {
	if err := p.disks.Ledger.SaveMirror(ctx); err != nil && !p.mirrored(ctx, v) {
		return "", nil, err
	}
	device, err := p.finder.Open(p.record(v), v.SizeBytes)
	if err == nil && v.Due.Identity {
		// The record has let go of a UUID that is about to change. If the mirror keeps it, a lost ledger only sets the disk aside.
		_ = p.disks.Ledger.SaveMirror(ctx)
	}
	return pool.Attached(device, err)
}

// mirrored says whether the mirror names the volume's disk already, so that a later change to it can wait.
func (p *Pool) mirrored(ctx context.Context, v ledger.Volume) bool {
	owners, err := p.disks.Ledger.LoadMirror(ctx)
	disk := p.record(v)
	return err == nil && slices.ContainsFunc(owners.Disks, func(d ledger.Disk) bool { return d.ID == disk.ID && d.Owner == disk.Owner }) &&
		slices.ContainsFunc(owners.Volumes, func(m ledger.Volume) bool {
			m.Due.Identity, m.Due.Fill, m.Due.Permit, m.Due.Repair = v.Due.Identity, v.Due.Fill, v.Due.Permit, v.Due.Repair
			return m == v
		})
}

// Retain implements pool.Backend. A disk does not go.
func (*Pool) Retain(ledger.Volume) func() { return func() {} }

// Detach implements pool.Backend. A disk is its own block device, so there is nothing to undo.
func (p *Pool) Detach(v ledger.Volume) error {
	p.finder.Rest(p.record(v))
	return nil
}

// Idle implements pool.Backend. A disk that is away counts as idle: its record
// waits for it, and the wipe checks again.
func (p *Pool) Idle(ctx context.Context, v ledger.Volume) error {
	d, err := p.find(v)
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
	return p.finder.Unused(ctx, d)
}

// Erase implements pool.Backend. The disk's record outlives the volume's, and
// keeps it from everyone until it has been wiped.
func (*Pool) Erase(ledger.Volume) error { return nil }

// Disown implements pool.Backend. The disk loses its holder and is set aside, unless it is staged.
func (p *Pool) Disown(ctx context.Context, v ledger.Volume) error {
	if err := p.Idle(ctx, v); err != nil {
		return fmt.Errorf("set volume %q aside: %w", v.Name, err)
	}
	if err := p.disks.Ledger.Commit(func(state ledger.State) error {
		state.Volumes.Delete(v.Name)
		d := state.Disks[v.Disk]
		d.Owner, d.SetAside = model.Owner{}, fmt.Sprintf("it holds volume %s, which an operator forgot", v.Name)
		state.PutDisk(d)
		return nil
	}); err != nil {
		return err
	}
	return p.disks.Ledger.SaveMirror(ctx)
}

// WriteLabel implements pool.Backend. A tenant has all of the disk, so the mirror stands for its
// label. That follows the ledger, so it says what next does only once Committed has been called.
func (p *Pool) WriteLabel(ctx context.Context, _, _ ledger.Volume) error {
	return p.disks.Ledger.SaveMirror(ctx)
}

// Committed implements pool.Backend.
func (p *Pool) Committed(ctx context.Context, before, after ledger.Volume) error {
	switch {
	case after.Phase == ledger.Deleting:
		return nil
	case after.Name == "":
		p.disks.Wipes.Start()
	case after.Role == model.Incoming:
	case before.Phase == ledger.Reserved, before.Arriving(), before.Due.Format && !after.Due.Format, before.Due.Identity && !after.Due.Identity: // It has a UUID now.
		p.finder.Rest(p.record(after))
	}
	return p.disks.Ledger.SaveMirror(ctx)
}

type reader struct{ pool.Base }

// Look implements pool.Backend.
func (*Pool) Look(view *disks.View) pool.Reader {
	return reader{pool.Base{View: view, Locator: locator{view.Finder(), func() ledger.State { return view.State }}}}
}

func (v reader) Capacity(p v1alpha1.Pool) placement.Pool {
	capacity := placement.Pool{Name: p.Name, Kind: placement.Whole, Via: p.Spec.Whole.Via}
	for _, d := range v.Snapshot.Disks {
		record := v.State.Disks[d.ID]
		switch spare := v.Spare(p.Name, d); {
		case spare && record.Content == ledger.Wiping:
			capacity.Wiping++
		case spare:
			capacity.Disks = append(capacity.Disks, placement.Disk{ID: string(d.ID), Bytes: d.SizeBytes, Kept: record.Content == ledger.Used})
		case v.Unallocated().Spare(p.Name, d):
		case record.Pool != p.Name || record.SetAside != "" || record.Drained || record.Owner.Group != "":
			continue
		case record.Owner.UID != "" && record.ReservedAt == 0 && v.Kubelet.OwnerLeft(record), record.Tenancy.Phase == model.Ended && v.Kubelet.Strayed(record) == nil:
			capacity.Wiping++
		}
		capacity.CapacityBytes += d.SizeBytes
	}
	if capacity.CapacityBytes == 0 {
		capacity.Problem = v.WhyEmpty(p.Name)
	}
	return capacity
}

func (v reader) Proven(planned placement.Volume) error {
	if (planned.FSType != "" || planned.Encrypted) && !planned.IsCopy() {
		return nil
	}
	return v.CheckZeros(model.DiskID(planned.Disk))
}

func (v reader) Place(record *ledger.Volume, planned placement.Volume) ([]model.DiskID, error) {
	record.Disk = model.DiskID(planned.Disk)
	disk := v.Record(record.Disk)
	disk.Owner, disk.Content = model.Owner{Door: v1alpha1.DoorCSI, Volume: record.Name}, ledger.Used
	v.State.PutDisk(disk)
	return []model.DiskID{record.Disk}, pool.CheckSectors(planned, v.SectorBytes(*record))
}

func (reader) Grow(record ledger.Volume, _ placement.Demand) (ledger.Volume, error) {
	return record, fmt.Errorf("it is a whole disk of %s", units.Exact(record.SizeBytes))
}

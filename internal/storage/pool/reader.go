package pool

import (
	"context"
	"errors"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
)

// Reader answers for one kind of pool at one moment. It writes to no disk or file.
type Reader interface {
	Locator
	// Discover adds to its view's state the volumes that describe themselves, as Recover would.
	Discover(ctx context.Context)

	// Capacity returns what a Pool can still give. Reservations count as taken.
	Capacity(p v1alpha1.Pool) placement.Pool
	// Constrain says where a new volume must lie because of its source, or returns a *placement.Misfit.
	Constrain(d placement.Demand) (placement.Demand, error)
	// Proven returns a *disks.Unread if the planned disk has to be read before the volume may have it.
	Proven(planned placement.Volume) error
	// Place fills in a new volume's record, and returns the disks that it takes whole.
	Place(v *ledger.Volume, planned placement.Volume) ([]model.DiskID, error)
	// Grow returns the record of a volume that is promised the demand's size.
	Grow(v ledger.Volume, d placement.Demand) (ledger.Volume, error)
	// FitGrowth returns what would be left of capacity after Grow.
	FitGrowth(capacity placement.Node, v ledger.Volume, d placement.Demand) (placement.Node, error)

	// SectorBytes returns the sector size of a Ready volume, or zero if its storage is away.
	SectorBytes(v ledger.Volume) uint32
	// Disks returns the recorded disks that a volume lies on, and Beneath any others.
	Disks(v ledger.Volume) []model.DiskID
	Beneath(v ledger.Volume) []model.DiskID
	// Watched returns the disks whose health matters to the pools, though none selects them.
	Watched() []model.DiskID
	// Binding returns whom a volume's own label names, if it has one that can be read.
	Binding(v ledger.Volume) (model.Binding, bool)
	// Unerasable says what deleting a volume now would do to its data, or returns "" for erasure.
	Unerasable(v ledger.Volume) string

	// Check returns what is wrong with a Ready volume that Locate finds, and Findings with the rest of the pools.
	Check(v ledger.Volume) []error
	Findings() model.Findings
	// Risk says why writes to a volume fail or soon may, and Risks lists such threats by Pool.
	Risk(v ledger.Volume) error
	Risks() []model.Risk
	// Fill returns the part of the filesystem under a Pool that is used or promised, from 0 to 1.
	Fill(p v1alpha1.Pool) (fill float64, measured bool)
}

// Base is a Reader's view, with the answers of a pool that has nothing of its own to say.
type Base struct {
	*disks.View
	Locator
}

// Discover implements Reader.
func (Base) Discover(context.Context) {}

// Constrain implements Reader.
func (Base) Constrain(d placement.Demand) (placement.Demand, error) { return d, nil }

// Proven implements Reader.
func (Base) Proven(placement.Volume) error { return nil }

// FitGrowth implements Reader.
func (Base) FitGrowth(capacity placement.Node, v ledger.Volume, d placement.Demand) (placement.Node, error) {
	return placement.Grow(capacity, d, v.PromisedBytes())
}

// SectorBytes implements Reader.
func (Base) SectorBytes(ledger.Volume) uint32 { return 0 }

// Disks implements Reader.
func (Base) Disks(v ledger.Volume) []model.DiskID {
	if v.Disk == "" {
		return nil
	}
	return []model.DiskID{v.Disk}
}

// Beneath implements Reader.
func (Base) Beneath(ledger.Volume) []model.DiskID { return nil }

// Watched implements Reader.
func (Base) Watched() []model.DiskID { return nil }

// Binding implements Reader.
func (Base) Binding(ledger.Volume) (model.Binding, bool) { return model.Binding{}, false }

// Unerasable implements Reader.
func (b Base) Unerasable(v ledger.Volume) string {
	switch _, err := b.Locate(v); {
	case !errors.Is(err, model.ErrMissing):
		return ""
	case b.State.Disks[v.Disk].Inherited:
		return "its disk may be another's by now, and is left as it is; see berth disks"
	}
	return "its disk is missing or set aside, and is erased only once it is back; see berth disks"
}

// Check implements Reader.
func (Base) Check(ledger.Volume) []error { return nil }

// Findings implements Reader.
func (Base) Findings() model.Findings { return nil }

// Risk implements Reader.
func (Base) Risk(ledger.Volume) error { return nil }

// Risks implements Reader.
func (Base) Risks() []model.Risk { return nil }

// Fill implements Reader.
func (Base) Fill(v1alpha1.Pool) (float64, bool) { return 0, false }

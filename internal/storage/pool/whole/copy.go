package whole

import (
	"context"
	"errors"
	"strings"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// Copy implements pool.Backend.
func (p *Pool) Copy(ctx context.Context, v ledger.Volume, source pool.Source) error {
	if err := p.disks.Ledger.SaveMirror(ctx); err != nil {
		return err
	}
	to, err := p.Open(ctx, v, blockdev.ReadWrite)
	if err != nil {
		return err
	}
	defer to.Close()
	failpoint.CreateOpened.Reach()
	// The copier writes no zeros.
	if p.Soiled(v) {
		if err := p.zero(ctx, v, source.Progress); err != nil {
			return err
		}
	}
	defer failpoint.CreateFormatted.Reach()
	_, err = source.Transfer(to)
	return err
}

// zero overwrites a disk that has been proved, and is open.
func (p *Pool) zero(ctx context.Context, v ledger.Volume, progress jobs.Progress) error {
	node, err := p.Device(v)
	if err != nil {
		return err
	}
	device, err := blockdev.Open(node, blockdev.ReadWrite)
	if err != nil {
		return err
	}
	return errors.Join(device.Zero(ctx, 0, blockdev.ZeroChunk, func(offset int64) error {
		progress(offset, device.SizeBytes())
		return nil
	}), device.Close())
}

// Finished implements pool.Backend. Nothing on a disk says that its copy is complete, so only the commit does.
func (*Pool) Finished(ledger.Volume) (bool, error) { return false, nil }

func (v reader) SectorBytes(record ledger.Volume) uint32 { return v.sectorsOf(record.Disk) }

func (v reader) sectorsOf(id model.DiskID) uint32 {
	d, _ := v.Snapshot.Find(id) // One that is away has none.
	return uint32(d.SectorBytes)
}

// Constrain keeps a copy to the disks that have its source's sectors, if any has.
func (v reader) Constrain(d placement.Demand) (placement.Demand, error) {
	if d.SectorBytes == 0 {
		return d, nil
	}
	var alike []string
	for _, free := range v.Capacity(*v.Pool(d.Pool)).Disks {
		if v.sectorsOf(model.DiskID(free.ID)) == d.SectorBytes {
			alike = append(alike, free.ID)
		}
	}
	d.On = strings.Join(alike, " ")
	return d, nil
}

package storage

import (
	"context"
	"errors"
	"fmt"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/cgroup/iolimit"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/luks"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// Lease is the sole use of a ready volume, which nothing can delete meanwhile.
type Lease struct {
	model.Volume
	record  ledger.Volume
	core    *Core
	release func()
}

// Lease waits for the volume's turn. It fails with ErrNotFound, also for a snapshot.
func (c *Core) Lease(ctx context.Context, name string) (*Lease, error) {
	release, err := c.volumeLocks.Lock(ctx, name)
	if err != nil {
		return nil, err
	}
	v := c.ledger.State().Volumes[name]
	if v.Phase != ledger.Ready || v.SnapshotAt != 0 {
		release()
		return nil, fmt.Errorf("volume %q: %w", name, model.ErrNotFound)
	}
	return &Lease{Volume: volumeOf(v, c.config.NodeID), record: v, core: c, release: release}, nil
}

// End ends the lease.
func (l *Lease) End() { l.release() }

func (l *Lease) backend() pool.Backend { return l.core.backends.of(l.record) }

// Device returns the block device that pods use. It fails with ErrDetached or ErrMissing.
func (l *Lease) Device() (blockdev.Node, error) { return deviceOf(l.backend(), l.record) }

// deviceOf returns the pool's device, or the plain view of it if it is encrypted.
func deviceOf(b pool.Backend, v ledger.Volume) (blockdev.Node, error) {
	device, err := b.Device(v)
	if err != nil || !v.Encrypted {
		return device, err
	}
	if device, err = luks.Plain(device); errors.Is(err, luks.ErrClosed) {
		err = model.ErrDetached
	}
	return device, err
}

// Unlimit lifts the volume's I/O limits. It comes before the last unmount, after
// which the device's number may be another's.
func (l *Lease) Unlimit() {
	if device, err := l.Device(); err == nil {
		_ = iolimit.Host.Set(device.Number, placement.IOLimits{}) // The next Stage on that device tries again.
	}
}

// Detach undoes Stage, once the volume is unmounted.
func (l *Lease) Detach(ctx context.Context) error {
	defer l.core.refill(l.record)
	defer l.core.resetLoops()
	if err := l.core.unguardVolume(l.record); err != nil {
		return err
	}
	if device, err := l.backend().Device(l.record); err == nil && l.Encrypted {
		if err := luks.Close(ctx, device); err != nil {
			return err
		}
	}
	return l.backend().Detach(l.record)
}

// keepLimits sets a staged volume's limits again, since the pods' cgroup may be new.
func (c *Core) keepLimits(v ledger.Volume) {
	if v.Phase != ledger.Ready || v.Limits == (placement.IOLimits{}) {
		return
	}
	if device, err := deviceOf(c.backends.of(v), v); err == nil && inUseAt(device) {
		_ = iolimit.Host.Set(device.Number, v.Limits) // Listings and Check report a failure.
	}
}

func checkLimits(v ledger.Volume, device blockdev.Node) error {
	if v.Limits == (placement.IOLimits{}) || !inUseAt(device) {
		return nil
	}
	if err := iolimit.Host.Check(device.Number, v.Limits); err != nil {
		return fmt.Errorf("its I/O limits are not enforced: %w", err)
	}
	return nil
}

// inUseAt tells a staged volume from an idle whole disk, which has a device all the same.
func inUseAt(device blockdev.Node) bool {
	mounts, _ := filesystem.ReadTable()
	return len(mounts.Of(device)) > 0
}

package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/host/cgroup/iolimit"
	"berth.io/berth/internal/host/luks"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/guards"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// LockedVolume is the sole use of a ready volume, which nothing can delete, grow or copy meanwhile.
type LockedVolume struct {
	model.Volume
	// Unlock ends that use.
	Unlock func()

	record  ledger.Volume
	manager *Manager
}

// Lock waits for the volume's turn, and for any copy to have read it. It fails with model.ErrNotFound, also for a snapshot.
func (m *Manager) Lock(ctx context.Context, name string) (*LockedVolume, error) {
	uncapture, err := m.captures.Lock(ctx, name)
	if err != nil {
		return nil, err
	}
	release, err := m.locks.Lock(ctx, name)
	if err != nil {
		uncapture()
		return nil, err
	}
	v := m.Ledger.State().Volumes.Get(name)
	l := &LockedVolume{Volume: v.Model(m.NodeID), Unlock: func() { release(); uncapture() }, record: v, manager: m}
	if v.Phase != ledger.Ready || v.SnapshotAt != 0 || v.Receiving() || v.Role == model.Retired {
		l.Unlock()
		return nil, fmt.Errorf("volume %q: %w", name, model.ErrNotFound)
	}
	return l, nil
}

func (l *LockedVolume) backend() pool.Backend { return l.manager.pools.Of(l.record) }

// CheckOpen returns model.ErrInUse if no further pod may have the volume, because a move is cutting over or it is being rolled back.
func (l *LockedVolume) CheckOpen() error {
	if l.Role != "" && l.Reason != "" {
		return fmt.Errorf("volume %q is %w on another node: %s", l.Name, model.ErrInUse, l.Reason)
	}
	if l.Role != "" || l.manager.Transfers.fenced(l.Name) {
		return fmt.Errorf("volume %q is %w: it is moving", l.Name, model.ErrInUse)
	}
	return cmp.Or(l.manager.checkNotRollingBack(l.record), l.manager.Standbys.checkConfirmed(l.record))
}

// attach gives the volume a device to write to.
func (l *LockedVolume) attach(ctx context.Context) (path string, release func(), _ error) {
	if err := l.CheckOpen(); err != nil {
		return "", nil, err
	}
	l.manager.Transfers.each(l.Name, (*Sender).touch)
	return l.manager.Standbys.attach(ctx, l.record)
}

// Device returns the block device that pods use. It fails with model.ErrDetached or model.ErrMissing.
func (l *LockedVolume) Device() (blockdev.Node, error) { return pool.DeviceOf(l.backend(), l.record) }

// GuardedDevice is Device for a raw volume that is about to be published. Its
// number means nothing else until the volume is published nowhere.
func (l *LockedVolume) GuardedDevice() (blockdev.Node, error) {
	device, err := l.Device()
	if err != nil {
		return device, err
	}
	return device, l.manager.Guards.Add(guards.VolumeHolder(l.Name), device.Number, func() error {
		now, err := l.Device()
		if err == nil && now.Number != device.Number {
			err = fmt.Errorf("%s is %w", device.Path, blockdev.ErrChanged)
		}
		return err
	})
}

// Unlimit lifts the volume's I/O limits. It comes before the last unmount, after
// which the device's number may be another's.
func (l *LockedVolume) Unlimit() {
	if device, err := l.Device(); err == nil {
		_ = iolimit.Host.Set(device.Number, placement.IOLimits{}) // The next Stage on that device tries again.
	}
}

// Detach undoes Stage, once the volume is unmounted.
func (l *LockedVolume) Detach(ctx context.Context) error {
	defer l.manager.Transfers.each(l.Name, (*Sender).nudge)
	if err := l.unguard(); err != nil {
		return err
	}
	held := l.removeHolders(ctx)
	if device, err := l.backend().Device(l.record); err == nil && l.Encrypted {
		if err := luks.Close(ctx, device); err != nil {
			return errors.Join(held, err)
		}
	}
	// Its pod can go all the same. Deleting the volume tries again.
	l.postpone("a volume cannot be deleted for now", held)
	return l.manager.Standbys.detach(ctx, l.record)
}

// removeHolders takes down the unused LVM and RAID devices that a tenant or the host's udev has stacked on a raw volume.
func (l *LockedVolume) removeHolders(ctx context.Context) error {
	device, err := l.Device()
	if err != nil || l.FSType != "" {
		return nil //nolint:nilerr // Nothing rests on a volume that has no device.
	}
	return l.manager.Inventory.Host().RemoveHolders(ctx, device)
}

// unguard lets go of the numbers under which a raw volume is no longer published.
func (l *LockedVolume) unguard() error {
	m, v := l.manager, l.record
	if v.FSType != "" {
		return nil
	}
	device, _ := pool.DeviceOf(m.pools.Of(v), v)
	h, keep := guards.VolumeHolder(v.Name), m.Kubelet.Published()[v.Name]
	all, err := m.Guards.List()
	for _, g := range all {
		if h.Has(g) && g.Number != device.Number && m.Kubelet.InPod(v.Name) {
			keep = append(keep, g.Number)
		}
	}
	return errors.Join(err, m.Guards.Remove(h, device.Number, keep...))
}

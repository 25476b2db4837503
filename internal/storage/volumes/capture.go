package volumes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/host/writetrack"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// mounted is a source's filesystem, as the copier's Writer.
type mounted struct{ *filesystem.Root }

// Flush drops the error, which may be of a write that failed long ago. A freeze syncs for itself.
func (m mounted) Flush() { _ = m.Sync() }

func (m mounted) Frozen(do func(already bool) error) error {
	return m.Root.Frozen(func(already bool) error {
		failpoint.CopyFrozen.Reach()
		defer failpoint.CopyCaptured.Reach()
		return do(already)
	})
}

// openWriter opens a source's filesystem if it is mounted. Otherwise it says
// whether the source has a device that something may be writing to, which it flushes.
func openWriter(b pool.Locator, source ledger.Volume) (root *filesystem.Root, attached bool, _ error) {
	device, err := pool.DeviceOf(b, source)
	// Whatever has a snapshot's device open is another copy, and only reads.
	if errors.Is(err, model.ErrDetached) || source.SnapshotAt != 0 {
		return nil, false, nil
	}
	if err != nil {
		return nil, false, err
	}
	if root, err = filesystem.OpenRoot(device); errors.Is(err, filesystem.ErrUnmounted) {
		return nil, true, durable.SyncDir(device.Path) // It flushes a device too.
	}
	return root, false, err
}

// hold implements pool.Source.
func (m *Manager) hold(source ledger.Volume, capture func() error) error {
	root, _, err := openWriter(m.pools.Of(source), source)
	if err != nil {
		return err
	}
	if root == nil {
		return capture()
	}
	defer root.Close()
	return mounted{root}.Frozen(func(bool) error { return capture() })
}

// transfer runs a copy of the source, and returns the moment that it shows. That is zero if the source could not change.
func (m *Manager) transfer(ctx context.Context, source ledger.Volume, open func() (*os.File, error), c copier.Copy) (time.Time, error) {
	backend := m.pools.Of(source)
	root, attached, err := openWriter(backend, source)
	if err != nil {
		return time.Time{}, err
	}
	if root != nil {
		defer root.Close()
	}
	if attached && backend.Idle(ctx, source) != nil { // A device that udev has open is detached late.
		return time.Time{}, fmt.Errorf("volume %q is %w, cannot be frozen, and shares no blocks with its copy: stop its pod first", source.Name, model.ErrInUse)
	}
	from, err := open()
	if err != nil {
		return time.Time{}, err
	}
	defer from.Close()
	if c.From, err = copier.Direct(from); err != nil {
		return time.Time{}, err
	}
	if root == nil {
		_, err := c.Run(ctx)
		return time.Time{}, err
	}
	c.Writer = mounted{root}
	return m.transferInUse(ctx, source, c)
}

func (m *Manager) transferInUse(ctx context.Context, source ledger.Volume, c copier.Copy) (time.Time, error) {
	// This is the pool's own device, so an encrypted volume is tracked as it is read: as ciphertext.
	device, err := m.pools.Of(source).Device(source)
	if err != nil {
		return time.Time{}, err
	}
	if tracker, err := writetrack.Start(device.Number, c.Size, copier.ChunkBytes(c.Size)); err != nil {
		m.Log.Warn("cannot track the writes to a volume", "volume", source.Name, "error", err)
	} else {
		defer tracker.Close()
		c.Tracker = tracker
	}
	result, err := c.Run(ctx)
	if err != nil {
		return time.Time{}, err
	}
	log := m.Log.With("volume", source.Name, "freezes", result.Holds, "longest", result.Held, "rereads", result.Compared)
	switch {
	case result.Untracked:
		log.Warn("copied a volume in use, and froze it while all of its data was read again, since its writes could not be tracked")
	case result.Holds > 1 && result.Held > 2*copier.Patience:
		log.Warn("copied a volume in use, and froze it for long, since it changed quickly or its disk is slow")
	default:
		log.Info("copied a volume in use")
	}
	return result.Moment, nil
}

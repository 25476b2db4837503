package volumes

import (
	"context"
	"errors"
	"fmt"
	"io"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/blockdev"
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
func (m *Manager) hold(ctx context.Context, source ledger.Volume, part member, freeze bool, capture func() error) error {
	backend := m.pools.Of(source)
	root, attached, err := openWriter(backend, source)
	if err != nil {
		return err
	}
	if attached && part.several && m.idle(ctx, source) != nil {
		return fmt.Errorf("volume %q is %w and cannot be frozen, so it cannot be captured at one moment with others: stop its pod first", source.Name, model.ErrInUse)
	}
	var flush func() error
	if root != nil {
		defer root.Close()
		flush = func() error { mounted{root}.Flush(); return nil }
	} else if attached {
		flush = func() error { _, _, err := openWriter(backend, source); return err }
	}
	if err := part.Await(flush); err != nil {
		return err
	}
	held := func(bool) error {
		if err := capture(); err != nil {
			return err
		}
		return part.Captured()
	}
	if root == nil || !freeze {
		return held(false)
	}
	return mounted{root}.Frozen(held)
}

// Tracker is a copier.Tracker that has to be closed.
type Tracker interface {
	copier.Tracker
	io.Closer
}

func track(device blockdev.Number, size int64) (Tracker, error) {
	return writetrack.Start(device, size, copier.ChunkBytes(size))
}

// capture runs a copy of the source. The result has no Moment if the source could not change.
func (m *Manager) capture(ctx context.Context, source ledger.Volume, c copier.Copy) (copier.Result, error) {
	backend := m.pools.Of(source)
	root, attached, err := openWriter(backend, source)
	if err != nil {
		return copier.Result{}, err
	}
	if root != nil {
		defer root.Close()
	}
	if attached && m.idle(ctx, source) != nil { // A device that udev has open is detached late.
		return copier.Result{}, fmt.Errorf("volume %q is %w, cannot be frozen, and shares no blocks with its copy: stop its pod first", source.Name, model.ErrInUse)
	}
	// It is not open before, or it would count as a writer.
	from, err := backend.Open(ctx, source, blockdev.ReadOnly)
	if err != nil {
		return copier.Result{}, fmt.Errorf("its source %q cannot be read: %w", source.Name, err)
	}
	defer from.Close()
	if c.From = from; root == nil {
		return c.Run(ctx)
	}
	c.Writer = mounted{root}
	return m.captureInUse(ctx, source, c)
}

func (m *Manager) captureInUse(ctx context.Context, source ledger.Volume, c copier.Copy) (copier.Result, error) {
	// This is the pool's own device, so an encrypted volume is tracked as it is read: as ciphertext.
	device, err := m.pools.Of(source).Device(source)
	if err != nil {
		return copier.Result{}, err
	}
	if tracker, err := m.Track(device.Number, c.Size); err != nil {
		m.Log.Warn("cannot track the writes to a volume", "volume", source.Name, "error", err)
	} else {
		defer tracker.Close()
		c.Tracker = tracker
	}
	result, err := c.Run(ctx)
	if err != nil {
		return result, err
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
	return result, nil
}

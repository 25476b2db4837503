package volumes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// shape is the part of a record that says which bytes a volume is.
type shape struct {
	id, directory, logical string
	disk                   model.DiskID
	size, epoch, rollbacks int64
}

func shapeOf(v ledger.Volume) shape {
	return shape{v.ID, v.Directory, v.LVM.Name, v.Disk, v.SizeBytes, v.Epoch, v.Rollback.Count}
}

// trail tracks a volume's writes through all the devices that it has, as a copier.Tracker. It keeps a device
// only while that is staged, so the volume can be copied or deleted as any other. It is safe for concurrent use.
type trail struct {
	m *Manager

	mu    sync.Mutex
	shape shape
	// tracker is nil while the volume has no device. release is set while that is kept from going with its last mount.
	tracker Tracker
	device  blockdev.Node
	release func()
	// file is the volume's as it was last seen with no device, which a repair or a rollback may write to.
	file os.FileInfo
	// written has the marks of trackers that have ended, and doubt says that a write may have been missed.
	written map[blockdev.Span]bool
	doubt   bool
	closed  bool
}

// look follows the volume to the device that it has now. It needs the volume's capture.
func (t *trail) look(v ledger.Volume) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.follow(v, false)
}

// follow is told whether the device has only just been made.
func (t *trail) follow(v ledger.Volume, fresh bool) error {
	if t.closed {
		return errInterrupted
	}
	backend := t.m.pools.Of(v)
	device, err := backend.Device(v)
	if t.shape != shapeOf(v) || t.tracker != nil && (err != nil || device != t.device) {
		t.drop()
		t.shape, t.doubt = shapeOf(v), true
	}
	switch {
	case errors.Is(err, model.ErrDetached):
		was := t.file
		if t.noteFile(v); was == nil || t.file == nil || !os.SameFile(was, t.file) || !was.ModTime().Equal(t.file.ModTime()) {
			t.doubt = true
		}
		return nil
	case err != nil:
		t.file = nil
		return err
	}
	if t.file = nil; t.tracker == nil {
		t.doubt = t.doubt || !fresh
		tracker, err := t.m.Track(device.Number, v.SizeBytes)
		if err != nil {
			return fmt.Errorf("its writes cannot be tracked: %w", err)
		}
		t.tracker, t.device = tracker, device
	}
	if plain, err := pool.DeviceOf(backend, v); t.release == nil && err == nil && pool.InUse(plain) {
		t.release = backend.Retain(v)
	}
	return nil
}

func (t *trail) noteFile(v ledger.Volume) {
	t.file = nil
	if path, err := t.m.pools.Of(v).Locate(v); err == nil {
		t.file, _ = os.Stat(path) // Without it, the next look is in doubt.
	}
}

// attach is the pool's Attach. The device is tracked before anything writes to it. It needs the volume's capture.
func (t *trail) attach(ctx context.Context, v ledger.Volume) (path string, release func(), err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	detached := t.follow(v, false) == nil && t.tracker == nil
	backend := t.m.pools.Of(v)
	if path, release, err = backend.Attach(ctx, v); err == nil && t.follow(v, detached) == nil && t.tracker != nil && t.release == nil { // The next refresh reports a failure.
		t.release = backend.Retain(v)
	}
	return path, release, err
}

// detach lets go of the device, and runs do, which may remove it. It needs the volume's lock.
func (t *trail) detach(ctx context.Context, v ledger.Volume, do func() error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	// A device that goes takes the kernel's counters with it.
	collected := t.release != nil && t.m.checkAtRest(ctx, v) == nil && durable.SyncDir(t.device.Path) == nil // It flushes a device too.
	if collected {
		proven, _ := t.tracker.Verify() // One that fails proves nothing.
		t.tracker.Take(func(span blockdev.Span) { t.written[span] = true })
		t.doubt = t.doubt || !proven
	}
	t.unretain()
	err := do()
	if _, absent := t.m.pools.Of(v).Device(v); collected && errors.Is(absent, model.ErrDetached) {
		t.drop()
		t.noteFile(v)
	}
	return err
}

func (t *trail) unretain() {
	if t.release != nil {
		t.release()
	}
	t.release = nil
}

func (t *trail) drop() {
	if t.unretain(); t.tracker != nil {
		_ = t.tracker.Close() // It goes with the process in any case.
	}
	t.tracker = nil
}

func (t *trail) close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.drop()
	t.closed = true
}

// Early is true without a tracker, since the next one's may be.
func (t *trail) Early() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.tracker == nil || t.tracker.Early()
}

func (t *trail) Take(visit func(blockdev.Span)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for span := range t.written {
		visit(span)
	}
	if t.written = map[blockdev.Span]bool{}; t.tracker != nil {
		t.tracker.Take(visit)
	}
}

func (t *trail) Verify() (bool, error) {
	_, proven := t.prove(func() (bool, bool, error) { proven, err := t.tracker.Verify(); return true, proven, err })
	return proven, nil
}

func (t *trail) Settle() (still, proven bool, _ error) {
	still, proven = t.prove(func() (bool, bool, error) { return t.tracker.Settle() })
	return still, proven, nil
}

// prove takes a tracker that fails for one whose device has gone unseen.
func (t *trail) prove(ask func() (still, proven bool, _ error)) (still, proven bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if still, proven = true, true; t.tracker != nil {
		var err error
		if still, proven, err = ask(); err != nil {
			t.drop()
			return true, false
		}
	}
	if still {
		proven, t.doubt = proven && !t.doubt, false
	}
	return still, proven
}

package storage

import (
	"context"
	"errors"
	"fmt"
	"os"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/pool/file"
)

// Snapshot copies a volume as it is at one moment, unless that is done. The
// snapshot outlives the volume, and Delete erases it. It fails as Create does,
// and with ErrInUse if the volume's writer cannot be held back.
func (c *Core) Snapshot(ctx context.Context, r model.SnapshotRequest) (model.Volume, error) {
	release, err := c.volumeLocks.Lock(ctx, r.Name, r.Source)
	if err != nil {
		return model.Volume{}, err
	}
	defer release()
	// One that exists says what its source was, which may have grown or gone since.
	known, err := c.Volume(r.Name)
	if err != nil {
		if known, err = c.Volume(r.Source); err != nil {
			return model.Volume{}, err
		}
	}
	origin := known.Origin()
	origin.Name = r.Source
	return c.create(ctx, r.Demand(origin))
}

// checkSource refuses a copy that cannot be made.
func (v *View) checkSource(d placement.Demand) error {
	if d.Source == "" {
		return nil
	}
	source, target := v.state.Volumes[d.Source], v.pool(d.Pool)
	if source.Phase != ledger.Ready {
		return fmt.Errorf("the source of %q, %q, is %w", d.Name, d.Source, model.ErrNotFound)
	}
	_, err := d.From(volumeOf(source, "").Origin())
	if _, resizable := v.backend(source).(pool.ResizableBackend); !resizable {
		err = fmt.Errorf("its source %q is a whole disk, which has no snapshots or clones", source.Name)
	} else if target != nil && (target.Spec.File != nil) != (source.Kind == placement.File) {
		err = fmt.Errorf("its source %q is in a %s pool, and pool %q is of another kind", source.Name, source.Kind, d.Pool)
	}
	if err != nil {
		return fmt.Errorf("%w volume %q: %w", model.ErrInvalid, d.Name, err)
	}
	return nil
}

// checkUncopied returns ErrInUse if a copy of the volume has yet to be made.
func checkUncopied(state ledger.State, name string) error {
	for _, v := range state.Volumes {
		if v.Source == name && v.Phase == ledger.Reserved {
			return fmt.Errorf("it is %w as the source of %q", model.ErrInUse, v.Name)
		}
	}
	return nil
}

// copy makes a Reserved copy, and notes in v what is due in it. It takes as long
// as the data needs, whatever becomes of its caller.
func (c *Core) copy(v *ledger.Volume) error {
	ctx, cancel := context.WithCancel(c.life)
	c.mu.Lock()
	c.copies[v.Name] = cancel
	c.mu.Unlock()
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		delete(c.copies, v.Name)
		cancel()
	}()
	source := c.ledger.State().Volumes[v.Source]
	v.Due = ledger.Due{Format: source.Due.Format, Identity: true, Fill: source.Due.Fill || v.SizeBytes > source.SizeBytes}
	resizable, ok := c.backends.of(*v).(pool.ResizableBackend)
	if !ok {
		return fmt.Errorf("%w source: a %s pool makes no copies", model.ErrInvalid, v.Kind)
	}
	return resizable.Copy(ctx, *v, pool.Source{Volume: source, Hold: func(capture func(bool) error) error {
		if source.Phase != ledger.Ready || source.GrowBytes != 0 || source.SizeBytes > v.SizeBytes {
			return fmt.Errorf("its source %q has grown or gone since it was asked for", v.Source)
		}
		defer failpoint.CopyThawed.Reach()
		return c.hold(source, capture)
	}})
}

// abandonCopies thaws what is frozen before berth stops. Each copy is undone.
func (c *Core) abandonCopies() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, cancel := range c.copies {
		cancel()
	}
}

// hold implements pool.Source.
func (c *Core) hold(source ledger.Volume, capture func(live bool) error) error {
	device, err := deviceOf(c.backends.of(source), source)
	if errors.Is(err, model.ErrDetached) {
		return capture(false)
	}
	if err != nil {
		return err
	}
	root, err := filesystem.OpenRoot(device)
	if errors.Is(err, filesystem.ErrUnmounted) {
		if err := flush(device.Path); err != nil {
			return err
		}
		return capture(true)
	}
	if err != nil {
		return err
	}
	defer root.Close()
	return root.Frozen(func() error {
		failpoint.CopyFrozen.Reach()
		defer failpoint.CopyCaptured.Reach()
		return capture(false)
	})
}

func flush(device string) error {
	f, err := os.Open(device)
	if err != nil {
		return err
	}
	return errors.Join(f.Sync(), f.Close())
}

// recoverCopy thaws the source, in case its guard was killed too. It undoes a
// copy that is not all there, since making it could hold up the start for hours.
func (c *Core) recoverCopy(ctx context.Context, v ledger.Volume) error {
	if source, exists := c.ledger.State().Volumes[v.Source]; exists {
		if root, err := c.openRoot(source); err == nil {
			if err := errors.Join(root.Thaw(), root.Close()); err != nil {
				return err
			}
		}
	}
	switch unfinished, err := c.unfinished(v); {
	case err != nil:
		return err
	case unfinished:
		return c.remove(ctx, v)
	}
	return c.build(ctx, v)
}

// unfinished fails if the copy's place cannot be seen, since it may then be all there.
func (c *Core) unfinished(v ledger.Volume) (bool, error) {
	if v.Kind == placement.LVM {
		return !c.backends.lvm.Finished(v), c.backends.lvm.Group(v.LVM.Group).Err
	}
	return file.Vacant(v) == nil, c.config.checkDirectory(v.Directory, c.ledger.State().Volumes)
}

func (c *Core) openRoot(v ledger.Volume) (*filesystem.Root, error) {
	device, err := deviceOf(c.backends.of(v), v)
	if err != nil {
		return nil, err
	}
	return filesystem.OpenRoot(device)
}

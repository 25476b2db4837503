package storage

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/file"
)

// buildTimeout bounds mkfs, which goes on when an impatient caller gives up.
const buildTimeout = 30 * time.Minute

// Create reserves the volume unless that is done, and formats it or copies its
// source unless that is done. If it cannot be made, its reservation ends too. It fails
// as Reserve does, among other errors.
func (c *Core) Create(ctx context.Context, demand placement.Demand) (model.Volume, error) {
	names := []string{demand.Name}
	if demand.Source != "" {
		names = append(names, demand.Source)
	}
	release, err := c.volumeLocks.Lock(ctx, names...)
	if err != nil {
		return model.Volume{}, err
	}
	defer release()
	return c.create(ctx, demand)
}

// create needs the locks of the volume and of its source.
func (c *Core) create(ctx context.Context, demand placement.Demand) (model.Volume, error) {
	records, err := c.reserve(ctx, []placement.Demand{demand})
	if err != nil {
		return model.Volume{}, err
	}
	v := records[0]
	if v.Phase == ledger.Reserved {
		err = c.build(ctx, v)
	}
	if err == nil && v.Kind == placement.Whole {
		err = c.mirror(ctx)
	}
	if err != nil {
		return model.Volume{}, fmt.Errorf("create volume %q: %w", v.Name, err)
	}
	v.Phase = ledger.Ready
	return volumeOf(v, c.config.NodeID), nil
}

func (c *Core) build(ctx context.Context, v ledger.Volume) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), buildTimeout)
	defer cancel()
	if v.Kind == placement.Whole {
		if err := c.mirror(ctx); err != nil {
			return err
		}
	}
	// The reservation stays, since the volume may be all there in a directory that is away.
	if v.Kind == placement.File {
		if err := c.config.checkDirectory(v.Directory, c.ledger.State().Volumes); err != nil {
			return err
		}
	}
	switch err := c.materialize(ctx, &v); {
	case errors.Is(err, fs.ErrExist):
		return errors.Join(err, c.forget(v))
	case err != nil && v.Kind == placement.File && file.Vacant(v) != nil:
		return err // The image is finished, and only needs syncing again.
	case err != nil:
		return errors.Join(err, c.remove(ctx, v))
	}
	failpoint.CreateMade.Reach()
	if err := c.setPhase(v, ledger.Ready); err != nil {
		return err
	}
	failpoint.CreateCommitted.Reach()
	if v.Kind == placement.Whole {
		c.whole.Rest(c.ledger.State().Disks[v.Disk])
		return c.mirror(ctx)
	}
	return nil
}

func (c *Core) materialize(ctx context.Context, v *ledger.Volume) error {
	if v.Kind == placement.File {
		if err := c.markDirectory(v.Directory); err != nil {
			return err
		}
	}
	if v.Source != "" {
		return c.copy(v)
	}
	return c.backends.of(*v).Create(ctx, *v)
}

func (c *Core) setPhase(v ledger.Volume, phase ledger.Phase) error {
	v.Phase = phase
	return c.commit(func(state ledger.State) error {
		state.Volumes[v.Name] = v
		return nil
	})
}

// Delete erases a volume or a snapshot, or ends its reservation. A whole disk is then wiped in
// the background. A volume that does not exist is no error; a staged one is ErrInUse.
func (c *Core) Delete(ctx context.Context, name string) error {
	release, err := c.volumeLocks.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer release()
	v, exists := c.ledger.State().Volumes[name]
	if !exists {
		return nil
	}
	if err = checkUncopied(c.ledger.State(), name); err == nil && v.Phase == ledger.Ready {
		err = c.backends.of(v).Idle(ctx, v)
	}
	if err == nil {
		err = c.remove(ctx, v)
	}
	if err != nil {
		return fmt.Errorf("delete volume %q: %w", name, err)
	}
	return nil
}

// finishDeletion erases a volume only if it is Deleting once it is its turn: by
// then the name may be a new volume's.
func (c *Core) finishDeletion(ctx context.Context, name string) error {
	release, err := c.volumeLocks.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer release()
	if v := c.ledger.State().Volumes[name]; v.Phase == ledger.Deleting {
		return c.erase(ctx, v)
	}
	return nil
}

func (c *Core) remove(ctx context.Context, v ledger.Volume) error {
	if err := c.setPhase(v, ledger.Deleting); err != nil {
		return err
	}
	failpoint.DeleteRecorded.Reach()
	return c.erase(ctx, v)
}

func (c *Core) erase(ctx context.Context, v ledger.Volume) error {
	if err := c.backends.of(v).Erase(v); v.Kind == placement.LVM && errors.Is(err, model.ErrMissing) {
		return nil // Its record waits for its group to come back.
	} else if err != nil {
		return err
	} else if v.Kind == placement.LVM {
		defer c.startScrub(v.LVM.Group)
	}
	failpoint.DeleteErased.Reach()
	if err := c.forget(v); err != nil || v.Kind != placement.Whole {
		return err
	}
	c.startWipes()
	return c.mirror(ctx)
}

// forget drops a volume's record, and sends its disk to be wiped unless it may be another's by now.
func (c *Core) forget(v ledger.Volume) error {
	return c.commit(func(state ledger.State) error {
		delete(state.Volumes, v.Name)
		if v.Kind == placement.Whole {
			d := state.Disks[v.Disk]
			if d.Owner = (model.Owner{}); d.Inherited {
				d.SetAside = disinherited
			} else {
				d.Content = ledger.Wiping
			}
			state.PutDisk(d)
		}
		return nil
	})
}

// refill gives a file volume back the space that a discard took. A failure stops
// nobody from reading their data: Check reports it, and the space stays counted.
func (c *Core) refill(v ledger.Volume) {
	if v.Kind == placement.File && v.Phase == ledger.Ready {
		_ = c.backends.file.Refill(v)
	}
}

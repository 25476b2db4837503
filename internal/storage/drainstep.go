package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/lvm"
)

// progressPeriod is how often lvm is asked how far a move has come.
const progressPeriod = 3 * time.Second

// startDrain empties a group's disks that are leaving, one logical volume at a time.
func (c *Core) startDrain(group string) {
	busy := func(d ledger.Disk) bool { return d.Member.Leaving() || d.Member.Moving != "" }
	due := func() bool { return slices.ContainsFunc(c.ledger.State().Members(group), busy) }
	c.chore("drain "+group, due, func(ctx context.Context) error {
		failpoint.DrainRecorded.Reach()
		g := c.backends.lvm.Reload(ctx, group)
		members := slices.DeleteFunc(slices.Clone(g.Members), func(d ledger.Disk) bool { return !busy(d) })
		if len(members) == 0 {
			return nil
		}
		// A missing disk goes first, since nothing moves until it has.
		d := members[max(0, slices.IndexFunc(members, func(d ledger.Disk) bool { pv, _ := g.Disk(d.Member.UUID); return pv.Missing }))]
		err := c.drainStep(ctx, g, d)
		if ctx.Err() == nil && !c.ledger.State().Disks[d.ID].Drained {
			c.obstruct(d.ID, err)
		}
		return err
	})
}

// drainStep does the next thing that a fresh report calls for.
func (c *Core) drainStep(ctx context.Context, g lvm.Group, d ledger.Disk) error {
	switch {
	case errors.Is(g.Err, model.ErrMissing) && d.Member.Leaving():
		return c.abandon(ctx, g, d)
	case g.Err != nil:
		return g.Err
	case g.Move.From != "":
		return c.move(ctx, g, d, nil)
	case slices.ContainsFunc(g.Members, func(m ledger.Disk) bool { return m.Member.Moving != "" }):
		return c.settleMoves(ctx, g)
	}
	if err := g.Awaited(d.ID); err != nil {
		return err
	}
	if discards := g.Discards(d.ID); len(discards) > 0 {
		return c.discard(ctx, g, d, discards[0])
	}
	if pv, _ := g.Disk(d.Member.UUID); pv.FreeBytes == pv.SizeBytes {
		return c.dismiss(ctx, d)
	}
	moves, err := g.Moves()
	if err != nil {
		return err
	}
	i := slices.IndexFunc(moves, func(m lvm.Move) bool { return m.From == d.ID })
	if i < 0 {
		return errors.New("it holds a hidden logical volume that berth did not make: move that with pvmove")
	}
	if err := errors.Join(c.editDisk(d.ID, func(d *ledger.Disk) { d.Member.Moving = moves[i].Volume }), c.mirror(ctx)); err != nil {
		return err
	}
	return c.move(ctx, g, d, &moves[i])
}

// move reads the group again and again while extents move, so that progress shows.
func (c *Core) move(ctx context.Context, g lvm.Group, d ledger.Disk, move *lvm.Move) error {
	c.obstruct(d.ID, nil)
	watching, stop := context.WithCancel(ctx)
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for {
			select {
			case <-time.After(progressPeriod):
				c.backends.lvm.Reload(watching, g.Name)
			case <-watching.Done():
				return
			}
		}
	})
	err := c.backends.lvm.Move(ctx, g.Name, move)
	stop()
	watcher.Wait()
	failpoint.DrainMoved.Reach()
	if g = c.backends.lvm.Group(g.Name); err == nil && g.Err == nil && g.Move.From == "" {
		return c.settleMoves(ctx, g)
	} else if err == nil {
		return errors.Join(errors.New("lvm has not finished a move"), g.Err)
	}
	return err
}

// settleMoves closes the record of each move, once none is under way. If its
// volume is not seen to have left, half a copy may lie in any disk's free extents.
func (c *Core) settleMoves(ctx context.Context, g lvm.Group) error {
	return c.take(ctx, nil, func(view *View) error {
		moving := slices.DeleteFunc(view.state.Members(g.Name), func(d ledger.Disk) bool { return d.Member.Moving == "" })
		failed := slices.ContainsFunc(moving, func(d ledger.Disk) bool {
			disks := g.DisksOf(d.Member.Moving)
			return len(disks) == 0 || slices.Contains(disks, d.ID)
		})
		for _, d := range view.state.Members(g.Name) {
			// What a volume has left behind is zeroed with the disk, unless the drain is cancelled.
			d.Member.NeedsZeroing, d.Member.Moving = d.Member.NeedsZeroing || failed || d.Member.Moving != "", ""
			view.state.PutDisk(d)
		}
		view.absorb()
		return nil
	})
}

// discard removes a deleted volume without zeroing it, since the disk may be failing, and is zeroed whole later.
func (c *Core) discard(ctx context.Context, g lvm.Group, d ledger.Disk, name string) error {
	for _, id := range append(g.DisksOf(name), d.ID) {
		if g.State.Disks[id].Owner.Group == g.Name {
			if err := c.editDisk(id, func(d *ledger.Disk) { d.Member.NeedsZeroing = true }); err != nil {
				return err
			}
		}
	}
	if err := c.mirror(ctx); err != nil {
		return err
	}
	return c.backends.lvm.Discard(ctx, g.Name, name)
}

// dismiss takes an empty disk out of its group, and sends it to be wiped.
func (c *Core) dismiss(ctx context.Context, d ledger.Disk) error {
	err := c.take(ctx, nil, func(view *View) error {
		if d = view.state.Disks[d.ID]; !d.Member.Leaving() {
			return errors.New("the drain was cancelled")
		}
		d.Member.Standing = ledger.Emptied
		view.state.PutDisk(d)
		return nil
	})
	if err != nil {
		return err
	}
	failpoint.DrainEmptied.Reach()
	if err := c.backends.lvm.Release(ctx, d); err != nil {
		return err
	}
	failpoint.DrainReleased.Reach()
	g := c.backends.lvm.Group(d.Owner.Group)
	if _, listed := g.Disk(d.Member.UUID); listed || g.Err != nil && !errors.Is(g.Err, model.ErrMissing) {
		return errors.Join(errors.New("lvm still has it in its group"), g.Err)
	}
	return c.retire(ctx, d, "")
}

// abandon lets a disk go from a group that cannot be read at all. Unless it was
// seen to be empty, it is not wiped.
func (c *Core) abandon(ctx context.Context, g lvm.Group, d ledger.Disk) error {
	if err := c.View().checkDrain(d); err != nil {
		return err
	}
	if d.Member.Standing == ledger.Emptied {
		return c.retire(ctx, d, "")
	}
	return c.retire(ctx, d, fmt.Sprintf("it left volume group %s while that could not be read, so it may hold data", g.Name))
}

func (c *Core) retire(ctx context.Context, d ledger.Disk, setAside string) error {
	c.obstruct(d.ID, nil)
	group := d.Owner.Group
	d.Owner, d.Member, d.Drained, d.SetAside = model.Owner{}, ledger.Member{}, true, cmp.Or(d.SetAside, setAside)
	if d.SetAside == "" {
		d.Content = ledger.Wiping
	}
	err := c.commit(func(state ledger.State) error {
		if state.PutDisk(d); len(state.Members(group)) == 0 {
			maps.DeleteFunc(state.Volumes, func(_ string, v ledger.Volume) bool { return v.LVM.Group == group && v.Phase == ledger.Deleting })
		}
		return nil
	})
	c.startWipes()
	return errors.Join(err, c.mirror(ctx))
}

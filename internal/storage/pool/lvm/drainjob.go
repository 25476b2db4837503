package lvm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/ledger"
)

// progressPeriod is how often lvm is asked how far a move has come.
const progressPeriod = 3 * time.Second

// resume gives a job to a group whose disks are leaving, which empties them one logical volume at a time.
func (m *Drains) resume(group string) {
	busy := func(members []ledger.Disk) []ledger.Disk {
		return slices.DeleteFunc(slices.Clone(members), func(d ledger.Disk) bool { return !d.Member.Leaving() && d.Member.Moving == "" })
	}
	run := func(ctx context.Context, progress jobs.Progress) error {
		failpoint.DrainRecorded.Reach()
		g := m.backend.Reload(ctx, group)
		members := busy(g.Members)
		if report(g, progress); len(members) == 0 {
			return nil
		}
		// A missing disk goes first, since nothing moves until it has.
		d := members[max(0, slices.IndexFunc(members, func(d ledger.Disk) bool { pv, _ := g.Disk(d.Member.UUID); return pv.Missing }))]
		err := m.drainStep(ctx, g, d, progress)
		if ctx.Err() == nil && !m.Ledger.State().Disks[d.ID].Drained {
			m.Disks.Obstruct(d.ID, err)
		}
		return err
	}
	cancel := func(ctx context.Context) (err error) {
		for _, d := range busy(m.Ledger.State().Members(group)) {
			err = errors.Join(err, m.Cancel(ctx, string(d.ID)))
		}
		return err
	}
	m.Jobs.Start(jobs.Spec{
		Kind: model.JobDrain, Key: group, Subject: "volume group " + group, LastRetry: lastRetry,
		Due: func() bool { return len(busy(m.Ledger.State().Members(group))) > 0 }, Run: run, Cancel: cancel,
	})
}

// report says how much has been moved off a group's disks that are leaving.
func report(g Group, progress jobs.Progress) {
	var left, total int64
	for _, d := range g.Members {
		if d.Member.Leaving() {
			left, total = left+g.drains().Load(d), total+d.Member.DrainBytes
		}
	}
	progress(max(0, total-left), total)
}

// drainStep does the next thing that a fresh report calls for.
func (m *Drains) drainStep(ctx context.Context, g Group, d ledger.Disk, progress jobs.Progress) error {
	switch {
	case errors.Is(g.Err, model.ErrMissing) && d.Member.Leaving():
		return m.abandon(ctx, g, d)
	case g.Err != nil:
		return g.Err
	case g.Move.From != "":
		return m.move(ctx, g, d, nil, progress)
	case slices.ContainsFunc(g.Members, func(m ledger.Disk) bool { return m.Member.Moving != "" }):
		return m.settleMoves(ctx, g)
	}
	if err := g.drains().Awaited(d.ID); err != nil {
		return err
	}
	if discards := g.drains().Discards(d.ID); len(discards) > 0 {
		return m.discard(ctx, g, d, discards[0])
	}
	if pv, _ := g.Disk(d.Member.UUID); pv.FreeBytes == pv.SizeBytes {
		return m.dismiss(ctx, d)
	}
	moves, _, err := g.drains().planDrains()
	if err != nil {
		return err
	}
	i := slices.IndexFunc(moves, func(m Move) bool { return m.From == d.ID })
	if i < 0 {
		return errors.New("it holds a hidden logical volume that berth did not make: move that with pvmove")
	}
	if err := errors.Join(m.Ledger.EditDisk(d.ID, func(d *ledger.Disk) { d.Member.Moving = moves[i].Volume }), m.Ledger.SaveMirror(ctx)); err != nil {
		return err
	}
	return m.move(ctx, g, d, &moves[i], progress)
}

// move reads the group again and again while extents move, so that progress shows.
func (m *Drains) move(ctx context.Context, g Group, d ledger.Disk, move *Move, progress jobs.Progress) error {
	m.Disks.Obstruct(d.ID, nil)
	stop := async.Start(ctx, func(ctx context.Context) {
		for async.Sleep(ctx, progressPeriod) == nil {
			report(m.backend.Reload(ctx, g.Name), progress)
		}
	})
	err := m.backend.Move(ctx, g.Name, move)
	stop()
	failpoint.DrainMoved.Reach()
	if g = m.backend.Group(g.Name); err == nil && g.Err == nil && g.Move.From == "" {
		return m.settleMoves(ctx, g)
	} else if err == nil {
		return errors.Join(errors.New("lvm has not finished a move"), g.Err)
	}
	return err
}

// settleMoves closes the record of each move, once none is under way. If its
// volume is not seen to have left, half a copy may lie in any disk's free extents.
func (m *Drains) settleMoves(ctx context.Context, g Group) error {
	return m.Disks.Take(ctx, nil, func(view *disks.View) error {
		moving := slices.DeleteFunc(view.State.Members(g.Name), func(d ledger.Disk) bool { return d.Member.Moving == "" })
		failed := slices.ContainsFunc(moving, func(d ledger.Disk) bool {
			disks := g.DisksOf(d.Member.Moving)
			return len(disks) == 0 || slices.Contains(disks, d.ID)
		})
		for _, d := range view.State.Members(g.Name) {
			// What a volume has left behind is zeroed with the disk, unless the drain is cancelled.
			d.Member.NeedsZeroing, d.Member.Moving = d.Member.NeedsZeroing || failed || d.Member.Moving != "", ""
			view.State.PutDisk(d)
		}
		m.backend.at(view).absorb()
		return nil
	})
}

// discard removes a deleted volume without zeroing it, since the disk may be failing, and is zeroed whole later.
func (m *Drains) discard(ctx context.Context, g Group, d ledger.Disk, name string) error {
	for _, id := range append(g.DisksOf(name), d.ID) {
		if g.State.Disks[id].Owner.Group == g.Name {
			if err := m.Ledger.EditDisk(id, func(d *ledger.Disk) { d.Member.NeedsZeroing = true }); err != nil {
				return err
			}
		}
	}
	if err := m.Ledger.SaveMirror(ctx); err != nil {
		return err
	}
	return m.backend.Discard(ctx, g.Name, name)
}

// dismiss takes an empty disk out of its group, and sends it to be wiped.
func (m *Drains) dismiss(ctx context.Context, d ledger.Disk) error {
	err := m.Disks.Take(ctx, nil, func(view *disks.View) error {
		if d = view.State.Disks[d.ID]; !d.Member.Leaving() {
			return errors.New("the drain was cancelled")
		}
		d.Member.Standing = ledger.Emptied
		view.State.PutDisk(d)
		return nil
	})
	if err != nil {
		return err
	}
	failpoint.DrainEmptied.Reach()
	if err := m.backend.Release(ctx, d); err != nil {
		return err
	}
	failpoint.DrainReleased.Reach()
	g := m.backend.Group(d.Owner.Group)
	if _, listed := g.Disk(d.Member.UUID); listed || g.Err != nil && !errors.Is(g.Err, model.ErrMissing) {
		return errors.Join(errors.New("lvm still has it in its group"), g.Err)
	}
	return m.retire(ctx, d, "")
}

// abandon lets a disk go from a group that cannot be read at all. Unless it was
// seen to be empty, it is not wiped.
func (m *Drains) abandon(ctx context.Context, g Group, d ledger.Disk) error {
	if err := m.look().checkDrain(d); err != nil {
		return err
	}
	if d.Member.Standing == ledger.Emptied {
		return m.retire(ctx, d, "")
	}
	return m.retire(ctx, d, fmt.Sprintf("it left volume group %s while that could not be read, so it may hold data", g.Name))
}

func (m *Drains) retire(ctx context.Context, d ledger.Disk, setAside string) error {
	m.Disks.Obstruct(d.ID, nil)
	group := d.Owner.Group
	d.Owner, d.Member, d.Drained, d.SetAside = model.Owner{}, ledger.Member{}, true, cmp.Or(d.SetAside, setAside)
	if d.SetAside == "" {
		d.Content = ledger.Wiping
	}
	err := m.Ledger.Commit(func(state ledger.State) error {
		if state.PutDisk(d); len(state.Members(group)) == 0 {
			for v := range state.Volumes.All() {
				if v.LVM.Group == group && v.Phase == ledger.Deleting {
					state.Volumes.Delete(v.Name)
				}
			}
		}
		return nil
	})
	m.Disks.Wipes.Start()
	return errors.Join(err, m.Ledger.SaveMirror(ctx))
}

package moves

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/jobs"
	"berth.io/berth/internal/storage/volumes"
)

const (
	// stopPatience is how long a move waits, beyond the pods' grace period, for their volume to be unstaged.
	stopPatience = 5 * time.Minute
	retryPeriod  = time.Second
)

var errInterrupted = errors.New("its move was interrupted, and is undone")

// move takes its parts to a pool, one after another. Each has had its space from the start.
type move struct {
	m *Mover
	// wanted ends when the move is cancelled, or the Mover closed.
	wanted context.Context
	cancel context.CancelFunc
	// err is the result, once done is closed.
	done chan struct{}
	err  error
	// journal may be its drain's.
	journal *journal

	// The Mover's mu guards the rest.
	record
	started bool
}

// add lists a move. It needs m.planning.
func (m *Mover) add(r record) *move {
	mv := &move{m: m, record: r, done: make(chan struct{}), journal: new(journal)}
	mv.wanted, mv.cancel = context.WithCancel(m.life)
	for i, p := range r.Parts {
		c := m.copiesOf(p)
		mv.Parts[i].committed = c.old.Role == model.Retired || c.next() == commit || r.Disk == "" && c.fresh.Name == "" && c.volume.Pool == r.Pool
	}
	if r.Disk != "" {
		if mv.journal = m.drainOf(r.Disk).journal; !m.draining(r.Disk) {
			mv.cancel()
		}
	}
	m.edit(func() { m.moves = append(m.moves, mv) })
	return mv
}

// start may be repeated.
func (mv *move) start() {
	m := mv.m
	m.edit(func() {
		if mv.started || m.life.Err() != nil {
			return
		}
		mv.started = true
		m.tasks.Go(func() {
			defer close(mv.done)
			defer mv.cancel()
			if mv.err = mv.run(); m.life.Err() != nil {
				mv.err = cmp.Or(mv.err, m.life.Err())
				return
			}
			if mv.err != nil && !errors.Is(mv.err, model.ErrCancelled) {
				m.core.Disks.Log.Error("a move has failed", "error", mv.err)
			}
			if mv.Disk != "" {
				m.noteEnd(mv.Disk, mv.err)
			}
			m.edit(func() { m.moves = slices.DeleteFunc(m.moves, func(other *move) bool { return other == mv }) })
			m.save()
		})
	})
}

func (mv *move) part(i int) (p part) {
	mv.m.edit(func() { p = mv.Parts[i] })
	return p
}

func (mv *move) run() (failures error) {
	for i := range mv.Parts {
		subject := subjectOf(mv.m.copiesOf(mv.part(i)).any())
		err := mv.carry(i, subject)
		switch {
		case mv.m.life.Err() != nil:
			return mv.m.life.Err()
		case err == nil, mv.Disk != "" && errors.Is(err, errInterrupted): // The drain plans it again.
		case mv.part(i).committed:
			failures = errors.Join(failures, fmt.Errorf("%s is now in pool %q, but %w", subject, mv.Pool, err))
		case mv.Disk == "" && i > 0 && !errors.Is(err, model.ErrCancelled):
			mv.journal.note(fmt.Sprintf("%s stays where it is: %v", subject, err))
		default:
			for j := len(mv.Parts) - 1; j > i; j-- {
				err = errors.Join(err, mv.undo(j, subject))
			}
			return errors.Join(failures, fmt.Errorf("%s has not moved: %w", subject, err))
		}
		mv.m.edit(func() { mv.Parts[i].ended = true })
	}
	return failures
}

// carry takes one part to its end.
func (mv *move) carry(i int, subject string) error {
	c := mv.m.copiesOf(mv.part(i))
	switch step := c.next(); {
	case step == send, step == commit:
		if err := mv.switchOver(i, subject, c); err != nil {
			return err
		}
	case step == undo && c.volume.Name == "":
		return errors.Join(errors.New("it has been deleted"), mv.undo(i, subject))
	case step == undo:
		return errors.Join(errInterrupted, mv.undo(i, subject))
	case c.sole():
		return errSole(c)
	case !mv.part(i).committed:
		return errInterrupted
	}
	return mv.release(i, subject)
}

// switchOver makes the new copy the volume, or else undoes the transfer. The pods run again when it returns.
func (mv *move) switchOver(i int, subject string, c copies) (err error) {
	m, gate := mv.m, &gate{pods: mv.m.pods, volume: c.volume}
	defer gate.open()
	if c.next() == send {
		err = mv.send(i, subject, gate)
		if err == nil && m.copiesOf(mv.part(i)).next() != commit {
			err = fmt.Errorf("a copy has gone %w", model.ErrMissing)
		}
		m.edit(func() {
			if mv.wanted.Err() != nil {
				err = fmt.Errorf("its move was %w", model.ErrCancelled)
			}
			mv.Parts[i].committed = err == nil
		})
	}
	switch {
	case m.life.Err() != nil:
		return m.life.Err()
	case err != nil:
		return errors.Join(err, mv.undo(i, subject))
	}
	return mv.persist("committing "+subject, func() error { return m.core.Volumes.Transfers.Commit(m.life, mv.part(i).Transfer) })
}

// gate keeps a volume's pods stopped for as long as it is shut.
type gate struct {
	pods   Pods
	volume model.Volume
	// resume is nil while it is open.
	resume func()
	since  time.Time
}

func (g *gate) users() Users {
	if g.pods == nil || g.volume.IsSnapshot() {
		return Users{}
	}
	return g.pods.Users(g.volume)
}

func (g *gate) shut() {
	if g.resume != nil {
		return
	}
	if g.resume, g.since = func() {}, time.Now(); g.pods != nil && !g.volume.IsSnapshot() {
		g.resume = g.pods.Pause(g.volume)
	}
}

func (g *gate) open() {
	if g.resume != nil {
		g.resume()
		g.resume = nil
	}
}

// send copies a part, stops its pods once it has caught up, and returns when the new copy is Received.
func (mv *move) send(i int, subject string, gate *gate) error {
	m, id, v := mv.m, mv.part(i).Transfer, gate.volume
	if err := mv.wanted.Err(); err != nil {
		return err
	}
	changed := make(chan struct{}, 1)
	sender := m.core.Volumes.Transfers.Send(volumes.Sending{ID: id, Volume: v.Name, Move: true, OnChange: func() { async.Wake(changed) }})
	mv.journal.show("preparing the new copy of "+subject, 0, 0)
	receiver, err := m.core.Volumes.Transfers.Receive(mv.wanted, v.Destination(id, mv.Pool), v.SizeBytes)
	if err != nil {
		return err
	}
	wish, limit, slow := volumes.Wish{Target: receiver}, int64(0), ""
	for mv.wanted.Err() == nil {
		status, users := sender.Status(), gate.users()
		now, _ := m.core.Volumes.Get(v.Name) // The sender reports one that has gone.
		if status.Slow != slow && status.Slow != "" {
			slow = status.Slow
			mv.journal.note(fmt.Sprintf("the last pass of %s takes longer: %s", subject, slow))
		}
		switch {
		case status.Stage == volumes.StageSent:
			m.edit(func() { mv.Parts[i].Digest = status.Digest })
			m.save()
			return nil
		case status.Stage == volumes.StageFailed, wish.Cutover && status.Retrying: // No pod waits for a disk to recover.
			return errors.New(status.Reason)
		case wish.Cutover && now.Role == "" && len(users.Names) > 0 && time.Since(gate.since) > users.Grace+stopPatience:
			return fmt.Errorf("its pods were told to stop, and it is still in use: %s", status.Reason)
		}
		m.edit(func() {
			if limit != mv.BytesPerSecond {
				limit, wish.Limit = mv.BytesPerSecond, volumes.NewLimit(mv.BytesPerSecond)
			}
		})
		wish.Cutover = now.Role == model.Sealed || status.Stage == volumes.StageCaughtUp && users.Obstacle == ""
		if sender.Steer(wish); wish.Cutover {
			gate.shut()
		} else {
			gate.open()
		}
		mv.showSending(subject, status, users, now.Role == model.Sealed)
		select {
		case <-changed:
		case <-time.After(pollPeriod):
		case <-mv.wanted.Done():
		}
	}
	return mv.wanted.Err()
}

func (mv *move) showSending(subject string, status volumes.SendStatus, users Users, sealed bool) {
	switch j := mv.journal; {
	case status.Retrying:
		j.show(fmt.Sprintf("trying again to copy %s: %s", subject, status.Reason), 0, 0)
	case sealed:
		j.show("copying the last changes of "+subject, 0, 0)
	case status.Stage != volumes.StageCaughtUp && status.Reason == "":
		j.show("copying "+subject, status.DoneBytes, status.TotalBytes)
	case users.Obstacle != "":
		j.show(fmt.Sprintf("%s is copied, and waits: %s", subject, users.Obstacle), 0, 0)
	case status.Stage == volumes.StageCaughtUp && len(users.Names) > 0:
		j.show("stopping pod "+units.List(users.Names, namedPods), 0, 0)
	case status.Reason != "":
		j.show(fmt.Sprintf("%s is copied: %s", subject, status.Reason), 0, 0)
	}
}

// persist repeats a step that the volume cannot do without.
func (mv *move) persist(doing string, try func() error) error {
	for {
		err := try()
		if err == nil {
			return nil
		}
		if mv.journal.show(fmt.Sprintf("%s, and trying again: %v", doing, err), 0, 0) {
			mv.m.core.Disks.Log.Error("a move must try again", "while", doing, "error", err)
		}
		if err := async.Sleep(mv.m.life, retryPeriod); err != nil {
			return err
		}
	}
}

func errSole(c copies) error {
	return fmt.Errorf("its storage is %w, so the unfinished copy is kept; the move goes on if that comes back, unless you run berth volume discard %s", model.ErrMissing, c.fresh.Name)
}

// undo leaves a part's volume as it was.
func (mv *move) undo(i int, subject string) error {
	m, p := mv.m, mv.part(i)
	m.core.Volumes.Transfers.Stop(p.Transfer)
	if c := m.copiesOf(p); c.sole() {
		return errSole(c)
	} else if p.committed {
		return nil
	}
	return mv.persist("undoing the move of "+subject, func() error {
		err := m.core.Volumes.Transfers.Undo(m.life, p.Transfer)
		if c := m.copiesOf(p); c.old.Name == "" && c.fresh.State == model.VolumeDeleting {
			return nil // Its pool erases it when it can.
		}
		return err
	})
}

// release has a committed part's old copy verified and erased, and only then says that it has moved.
func (mv *move) release(i int, subject string) error {
	m, p := mv.m, mv.part(i)
	before := m.copiesOf(p)
	wiped := m.core.Disks.Ledger.State().Disks[model.DiskID(before.old.Disk)]
	if before.next() == release {
		if err := mv.verify(p.Transfer, p.Digest, subject); err != nil {
			return err
		}
	}
	switch c := m.copiesOf(p); {
	case c.old.State == model.VolumeDeleting:
		return fmt.Errorf("its old copy %s is not erased yet; berth check says more", c.old.Name)
	case c.old.Name != "":
		return errKept(c.old)
	}
	if wiped.Owner.Volume == "" {
		wiped.ID = ""
	}
	m.core.Disks.Log.Info("moved a volume", "volume", p.Volume, "pool", mv.Pool)
	mv.journal.conclude(fmt.Sprintf("%s moved to pool %s", subject, mv.Pool), wiped.ID)
	return nil
}

func errKept(old model.Volume) error {
	return fmt.Errorf("its old copy is kept, because %s: check the data, and then run berth volume discard %s", cmp.Or(old.Reason, "the new one is missing"), old.Name)
}

func (mv *move) verify(transfer string, digest copier.Digest, subject string) error {
	m := mv.m
	job := m.core.Volumes.Transfers.Release(transfer, digest)
	for job != nil && m.core.Jobs.Find(model.JobVerify, transfer) == job {
		for _, j := range m.core.Jobs.List() {
			if j.ID == jobs.ID(model.JobVerify, transfer) && j.Reason != "" {
				mv.journal.show(fmt.Sprintf("trying again to erase the old copy of %s: %s", subject, j.Reason), 0, 0)
			} else if j.ID == jobs.ID(model.JobVerify, transfer) {
				mv.journal.show("verifying the old copy of "+subject, j.DoneBytes, j.TotalBytes)
			}
		}
		ctx, cancel := context.WithTimeout(m.life, pollPeriod)
		_ = job.Wait(ctx) // The ledger says how it has ended.
		if cancel(); m.life.Err() != nil {
			return m.life.Err()
		}
	}
	return nil
}

// any returns a record that describes the volume.
func (c copies) any() model.Volume {
	for _, v := range []model.Volume{c.volume, c.fresh} {
		if v.Name != "" {
			return v
		}
	}
	return c.old
}

func subjectOf(v model.Volume) string {
	switch {
	case v.ClaimName == "":
		return "volume " + cmp.Or(v.Of, v.Name, "that was deleted")
	case v.IsSnapshot():
		return "snapshot " + v.Binding().String()
	}
	return "claim " + v.Binding().String()
}

// Package moves takes volumes to other pools and disks of one machine that has no cluster, and drains disks
// that way. It does the part that a cluster's controller does, over the same volumes.Transfers. The copies'
// roles say what has happened, and it never touches a transfer that it has not begun.
package moves

import (
	"cmp"
	"context"
	"crypto/rand"
	"slices"
	"strings"
	"sync"
	"time"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/report"
)

const (
	// transferPrefix tells this package's transfers from a cluster's.
	transferPrefix = "local-"
	// pollPeriod is how often progress is looked at.
	pollPeriod = 100 * time.Millisecond
	// resumePeriod is how often Run looks for work whose storage has come back.
	resumePeriod = 2 * time.Second
)

// Pods is a control plane that can stop a volume's pods for a while. Its methods never block.
type Pods interface {
	Users(v model.Volume) Users
	// Pause has the pods stopped, and keeps new ones from starting, until resume.
	Pause(v model.Volume) (resume func())
}

// Users are the pods that use a volume.
type Users struct {
	Names []string
	// Obstacle says why they cannot be stopped now.
	Obstacle string
	// Grace is how long they may take to stop.
	Grace time.Duration
}

// Mover carries out one machine's moves and drains. It is safe for concurrent use.
type Mover struct {
	core *storage.Engine
	// pods is nil if nothing here can stop a pod. A move then waits until its volume is unstaged.
	pods  Pods
	life  context.Context
	stop  context.CancelFunc
	tasks sync.WaitGroup

	// planning is held while moves are planned, found or forgotten, and comes before saving.
	planning sync.Mutex
	// saving is held while the records are stored, and comes before mu.
	saving sync.Mutex
	// mu guards these, and what changes in each of them.
	mu     sync.Mutex
	moves  []*move
	drains map[model.DiskID]*drain
}

// New returns the Mover of an Engine, which it must be closed before. Pods may be nil.
func New(core *storage.Engine, pods Pods) *Mover {
	m := &Mover{core: core, pods: pods, drains: map[model.DiskID]*drain{}}
	m.life, m.stop = context.WithCancel(context.Background())
	return m
}

// Close interrupts the moves, which the next Mover takes up.
func (m *Mover) Close() {
	m.edit(m.stop)
	m.tasks.Wait()
}

func (m *Mover) edit(do func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	do()
}

// Recover gives back its name to each volume that a crash has left between two copies, and lets it be staged.
// It comes before anything looks for volumes, and starts nothing. Run tries again after a failure.
func (m *Mover) Recover(ctx context.Context) (repairs []model.Repair) {
	transfers := m.core.Volumes.Transfers
	for _, r := range m.interrupted() {
		for _, p := range r.Parts {
			var err error
			var done string
			switch c := m.copiesOf(p); {
			case c.next() == commit:
				done, err = "its interrupted move is committed", transfers.Commit(ctx, p.Transfer)
			case c.next() == undo && c.old.Role == model.Sealed:
				done, err = "its interrupted move is undone", transfers.Undo(ctx, p.Transfer)
			default:
				continue
			}
			if err != nil {
				m.core.Disks.Log.Error("cannot settle an interrupted move", "volume", p.Volume, "error", err)
				continue
			}
			m.core.Disks.Log.Warn(done, "volume", p.Volume)
			repairs = append(repairs, model.Repair{Subject: "volume " + p.Volume, Done: done})
		}
	}
	return repairs
}

// Run resumes the moves and drains that were interrupted, also as their storage comes back, until ctx ends.
func (m *Mover) Run(ctx context.Context) {
	for m.resume(); async.Sleep(ctx, resumePeriod) == nil; {
		m.resume()
	}
}

func (m *Mover) resume() {
	m.planning.Lock()
	defer m.planning.Unlock()
	m.adopt()
	for _, mv := range m.all() {
		mv.start()
	}
	for _, d := range m.core.Disks.View().Drains() {
		m.startDrain(d.ID)
	}
}

func (m *Mover) all() []*move {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Clone(m.moves)
}

// find returns the move that has a part which matches and has not ended, or nil.
func (m *Mover) find(matches func(part) bool) *move {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, mv := range m.moves {
		if slices.ContainsFunc(mv.Parts, func(p part) bool { return !p.ended && matches(p) }) {
			return mv
		}
	}
	return nil
}

func (m *Mover) moveOf(volume string) *move {
	return m.find(func(p part) bool { return p.Volume == volume })
}

// Moving says whether a move has the volume or copy of that name. A nil Mover has none.
func (m *Mover) Moving(name string) bool {
	if m == nil {
		return false
	}
	v, _ := m.core.Volumes.Get(name) // One that is between two copies has no record.
	return m.find(func(p part) bool { return p.Volume == name || p.Transfer == v.Transfer }) != nil
}

// adopt makes a move, and does not start it, for the transfers that have work left and none. It needs m.planning.
func (m *Mover) adopt() {
	for _, r := range m.interrupted() {
		if slices.ContainsFunc(r.Parts, func(p part) bool { return m.copiesOf(p).next() != leave }) {
			m.add(r)
		}
	}
}

// record is what moves.json says of a move. Without it, each transfer is finished alone and with no limit.
type record struct {
	Pool string `json:"pool"`
	// Disk is the one that it drains. Otherwise the parts after the first are that one's snapshots.
	Disk           model.DiskID `json:"disk,omitempty"`
	BytesPerSecond int64        `json:"bytesPerSecond,omitempty"`
	Parts          []part       `json:"parts"`
}

// part is one volume or snapshot of a move.
type part struct {
	Volume   string `json:"volume"`
	Transfer string `json:"transfer"`
	// Digest is that of what was copied. With it, the old copy can be verified although the ledger was lost.
	Digest copier.Digest `json:"digest,omitempty"`

	committed, ended bool
}

type storedRecords struct {
	Version int      `json:"version"`
	Moves   []record `json:"moves"`
}

func newTransfer() string { return transferPrefix + strings.ToLower(rand.Text()[:16]) }

func (m *Mover) path() string { return m.core.Disks.Root.File("moves.json") }

// interrupted returns the records of the transfers that have a copy, and no move.
func (m *Mover) interrupted() (records []record) {
	left := map[string]model.Volume{}
	for _, c := range m.core.Volumes.Transfers.Copies() {
		if strings.HasPrefix(c.Transfer, transferPrefix) && m.find(func(p part) bool { return p.Transfer == c.Transfer }) == nil {
			left[c.Transfer] = c
		}
	}
	if len(left) == 0 {
		return nil
	}
	var stored storedRecords
	if ledger.ReadFile(m.path(), &stored, &stored.Version, nil) != nil {
		stored.Moves = nil
	}
	for _, r := range stored.Moves {
		running := slices.ContainsFunc(r.Parts, func(own part) bool { return m.find(func(p part) bool { return p.Transfer == own.Transfer }) != nil })
		before := len(left)
		for _, p := range r.Parts {
			delete(left, p.Transfer)
		}
		if len(left) < before && !running {
			records = append(records, r)
		}
	}
	for transfer, c := range left {
		p := part{Volume: cmp.Or(c.Of, c.Name), Transfer: transfer}
		now := m.copiesOf(p)
		records = append(records, record{Pool: cmp.Or(now.fresh.Pool, now.volume.Pool), Parts: []part{p}})
	}
	return records
}

// save stores the records of the moves that are under way.
func (m *Mover) save() {
	m.saving.Lock()
	defer m.saving.Unlock()
	stored := storedRecords{Version: ledger.Version, Moves: m.interrupted()}
	m.edit(func() {
		for _, mv := range m.moves {
			r := mv.record
			r.Parts = slices.Clone(r.Parts)
			stored.Moves = append(stored.Moves, r)
		}
	})
	var err error
	if len(stored.Moves) > 0 {
		err = ledger.WriteFile(m.path(), stored)
	} else {
		err = files.Remove(m.path())
	}
	if err != nil {
		m.core.Disks.Log.Warn("cannot record the moves that are under way", "error", err)
	}
}

func (m *Mover) copiesOf(p part) copies { return copiesIn(m.core.View(), p) }

func copiesIn(view *report.View, p part) copies {
	c := copies{sent: p.Digest != ""}
	for record := range view.State.Volumes.All() {
		if record.Name != p.Volume && record.Transfer != p.Transfer {
			continue
		}
		v := record.Model("")
		_, away := view.Of(record).Locate(record)
		if record.Name == p.Volume {
			c.volume, c.volumeHere = v, away == nil
		}
		if record.Transfer == p.Transfer && record.Arriving() {
			c.fresh, c.freshHere = v, away == nil
		} else if record.Transfer == p.Transfer {
			c.old, c.sent = v, c.sent || record.Digest != ""
		}
	}
	return c
}

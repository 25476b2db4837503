package volumes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/journal"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/transfer"
)

// Standbys carries out one node's part in standby copies. It decides nothing: whoever knows which are wanted repeats these calls.
//
//	Keep, and Protect to that   the volume's node refreshes the standby, on a schedule
//	Promote                     the standby becomes the volume
//	SetAside                    the old volume is kept, and can no longer be staged
//	Erase                       the standby and its journal are destroyed
//
// It is safe for concurrent use, but for calls of Protect, and for calls about one standby.
type Standbys struct {
	// Confirm, if set, comes before a pod is given a volume that has had a standby. OnChange follows
	// each change of what List and Sources return, and must not block. Both are set before any use.
	Confirm  func(volume string, epoch int64) error
	OnChange func()

	m *Manager
	// bulk is as in Transfers, so that no move waits for a standby.
	bulk chan struct{}

	mu   sync.Mutex
	kept map[string]*standby
	// sources are by the names of their volumes, and refreshers by those of their sets.
	sources    map[string]*source
	refreshers map[string]*refresher
}

func newStandbys(m *Manager) *Standbys {
	return &Standbys{
		OnChange: func() {}, m: m, bulk: make(chan struct{}, bulkCopies),
		kept: map[string]*standby{}, sources: map[string]*source{}, refreshers: map[string]*refresher{},
	}
}

// KeptStandby is what a node has of another's volume.
type KeptStandby struct {
	ID string
	// Copy is zero once it has been promoted.
	Copy        model.Volume
	JournalPool string
	// Records counts the copy and the parts of its journal.
	Records int
	// Moment is zero if it shows none, or its journal has not been read.
	Moment  time.Time
	Damaged bool
	// Interval and Since are set by Keep. Reason says why the last refresh has failed here.
	Interval time.Duration
	Since    time.Time
	Reason   string
}

// idOf returns the ID of the standby that a record is, or is part of the journal of, or "". One that a move has filled has that move's Transfer.
func idOf(v ledger.Volume) string {
	if id, named := strings.CutPrefix(v.Name, model.StandbyName("")); named && v.Role == model.Received && v.Of != "" && !v.Committing() {
		return id
	} else if v.StandsBy() {
		return v.Transfer
	}
	return ""
}

// List returns the standbys that the ledger has, by ID.
func (s *Standbys) List() (list []KeptStandby) {
	byID := map[string]KeptStandby{}
	for v := range s.m.Ledger.State().Volumes.All() {
		if id := idOf(v); id != "" {
			k := byID[id]
			if k.ID, k.Records = id, k.Records+1; v.Role == model.Journal {
				k.JournalPool = v.Pool
			} else {
				k.Copy = v.Model(s.m.NodeID)
			}
			byID[id] = k
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(byID)) {
		k := byID[id]
		if kept := s.kept[id]; kept != nil {
			state := kept.state()
			if state.Committed || state.Next.At != 0 && completeAmong(maps.Values(s.kept), state.Next.Round) {
				state.Shown = state.Next
			}
			if state.Shown.At != 0 {
				k.Moment = time.Unix(0, state.Shown.At).UTC()
			}
			k.Damaged, k.Interval, k.Since, k.Reason = state.Damaged, kept.interval, kept.since, kept.reason
		}
		list = append(list, k)
	}
	return list
}

func (s *Standbys) standby(id string) *standby {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.kept[id] == nil {
		k := &standby{Standbys: s, id: id}
		k.reading, k.stop = context.WithCancel(s.m.life)
		s.kept[id] = k
	}
	return s.kept[id]
}

func (s *Standbys) all() []*standby {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.kept))
}

// Keep makes the standby of a demand and its journal, unless that is done, and brings its size, epoch and
// claim up to date. It returns the end that the volume's node writes to, and fails as Create does.
func (s *Standbys) Keep(ctx context.Context, d placement.Demand, journalPool string, interval time.Duration) (transfer.Target, error) {
	id, volumes := d.Incoming.Transfer, s.m.Ledger.State().Volumes
	v, exists := volumes.Lookup(d.Name)
	if here, taken := volumes.Lookup(d.Incoming.Of); taken || exists && !v.StandsBy() {
		return nil, fmt.Errorf("volume %q %w on this node, or is moving here", cmp.Or(here.Name, v.Of), model.ErrConflict)
	}
	k := s.standby(id)
	if v.Phase != ledger.Ready || volumes.Get(model.JournalName(id, 0)).Phase != ledger.Ready {
		if err := k.make(ctx, d, journalPool); err != nil {
			return nil, err
		}
		failpoint.StandbyOpened.Reach()
	}
	s.mu.Lock()
	k.interval, k.since = interval, cmp.Or(k.since, time.Now())
	s.mu.Unlock()
	if err := s.Load(ctx, id); err != nil {
		return nil, err
	}
	return inlet{k, id}, cmp.Or(k.follow(ctx, d), k.grow(ctx, d.Bytes))
}

// Load reads a standby's journal unless that is done, and finishes a refresh that a crash has interrupted.
func (s *Standbys) Load(ctx context.Context, id string) error {
	k := s.standby(id)
	if state := k.known.Load(); state != nil && state.State().Next.At == 0 {
		return nil
	}
	s.loadAll(ctx)
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.note(k.settle(ctx))
}

// loadAll reads every journal, since only all of a round's say whether it is complete. Each standby reports its own failure.
func (s *Standbys) loadAll(ctx context.Context) {
	for _, listed := range s.List() {
		if k := s.standby(listed.ID); k.known.Load() == nil {
			k.mu.Lock()
			_ = k.load(ctx)
			k.mu.Unlock()
		}
	}
}

// complete says whether every member of a round has it.
func (s *Standbys) complete(round transfer.Round) bool {
	return completeAmong(slices.Values(s.all()), round)
}

func completeAmong(all iter.Seq[*standby], round transfer.Round) bool {
	have := 0
	for k := range all {
		if state := k.state(); state.Next.ID == round.ID || state.Shown.ID == round.ID {
			have++
		}
	}
	return have >= round.Members
}

// settleRound applies a round to each standby that has it prepared, if it is complete.
func (s *Standbys) settleRound(ctx context.Context, round transfer.Round) (err error) {
	for _, k := range s.all() {
		if round.ID != "" && k.state().Next.ID == round.ID {
			k.mu.Lock()
			err = errors.Join(err, k.note(k.settle(ctx)))
			k.mu.Unlock()
		}
	}
	return err
}

// Promote makes a standby the volume, with that epoch, unless that is done. If it can, it first makes it that large. Its journal stays until Erase.
func (s *Standbys) Promote(ctx context.Context, id, volume string, epoch, bytes int64) error {
	s.loadAll(ctx)
	k := s.standby(id)
	if _, exists := s.m.Ledger.State().Volumes.Lookup(k.name()); !exists {
		if v := s.m.Ledger.State().Volumes.Get(volume); v.Phase != ledger.Ready || v.Epoch != epoch {
			return fmt.Errorf("the standby of volume %q is %w on this node", volume, model.ErrNotFound)
		}
		return s.m.Transfers.Commit(ctx, id)
	}
	unfinished := fmt.Errorf("%w request: the first refresh of %q has not ended", model.ErrInvalid, k.name())
	state := k.state()
	if state.Version != 0 && state.Shown.At == 0 && state.Next.At == 0 {
		return unfinished
	}
	k.stop()
	// The others of its last round are settled first, while its journal still vouches for that.
	if err := errors.Join(s.settleRound(ctx, state.Next.Round), s.settleRound(ctx, state.Shown.Round)); err != nil {
		s.m.Log.Warn("cannot finish a standby's last refresh", "volume", volume, "error", err)
	}
	if err := k.grow(ctx, bytes); err != nil {
		s.m.Log.Warn("a promoted standby is smaller than its volume was", "volume", volume, "error", err)
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := k.settle(ctx); err != nil {
		return err
	}
	shown := k.state().Shown
	k.forget()
	k.closeBytes()
	release, err := s.m.locks.Lock(ctx, k.name(), volume)
	if err != nil {
		return err
	}
	defer release()
	v := k.record()
	switch {
	case v.Role != model.Standby || v.Of != volume || v.Phase != ledger.Ready:
		return fmt.Errorf("%q is not a standby of volume %q just now", v.Name, volume)
	case shown.At == 0:
		return unfinished
	}
	v.Epoch, v.Due, v.HadStandby = epoch, shown.Due, true
	v.Due.Fill = v.Due.Fill || v.SizeBytes > shown.SizeBytes
	return s.m.Transfers.switchOver(ctx, ledger.Volume{}, v)
}

// Erase destroys a standby, and then its journal. It leaves one that has been promoted alone.
func (s *Standbys) Erase(ctx context.Context, id string) error {
	if v, exists := s.m.Ledger.State().Volumes.Lookup(model.StandbyName(id)); exists && !v.StandsBy() {
		return fmt.Errorf("%q is %w by a move", v.Name, model.ErrInUse)
	}
	s.standby(id).close()
	defer s.OnChange()
	defer s.drop(id)
	err := s.m.removeCopy(ctx, model.StandbyName(id))
	for v := range s.m.Ledger.State().Volumes.All() {
		if err == nil && v.Role == model.Journal && v.Transfer == id {
			err = s.m.removeCopy(ctx, v.Name)
		}
	}
	return err
}

func (s *Standbys) drop(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.kept, id)
}

// settleByHand is Transfers' Keep or Discard for a standby. It refuses one that is being refreshed.
func (s *Standbys) settleByHand(ctx context.Context, v ledger.Volume, keep bool) error {
	k := s.standby(v.Transfer)
	s.mu.Lock()
	wanted := k.interval != 0
	s.mu.Unlock()
	_, hasCopy := s.m.Ledger.State().Volumes.Lookup(k.name())
	switch {
	case v.Role == model.Journal && (keep || hasCopy):
		return fmt.Errorf("%w request: %q is the journal of %s, and goes with that", model.ErrInvalid, v.Name, k.name())
	case wanted:
		return fmt.Errorf("%w request: the cluster keeps %q up to date; use berth volume promote, or set the claim's standby to off", model.ErrInvalid, v.Name)
	case keep:
		if err := s.Promote(ctx, k.id, v.Of, v.Epoch+1, 0); err != nil {
			return err
		}
	}
	return s.Erase(ctx, k.id)
}

// Release says that nobody refreshes a standby any more. It stays as it is.
func (s *Standbys) Release(id string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if k := s.kept[id]; k != nil {
		k.interval, k.since = 0, time.Time{}
	}
}

// Lend returns the standby that a move's demand can use in place of a new copy, or nil if there is none. The move is one more
// refresh, so the standby shows some moment until it is committed, and Undo leaves it a standby. Stop gives it back.
func (s *Standbys) Lend(ctx context.Context, d placement.Demand) (transfer.Target, error) {
	for _, listed := range s.List() {
		if c := listed.Copy; c.Of == "" || c.Of != d.Incoming.Of || c.Pool != d.Pool || listed.JournalPool == "" {
			continue
		} else if c.Role == model.Received && c.Transfer != d.Incoming.Transfer {
			return nil, fmt.Errorf("%q is %w by another move", c.Name, model.ErrInUse)
		}
		k := s.standby(listed.ID)
		s.mu.Lock()
		k.lent = d.Incoming
		s.mu.Unlock()
		return inlet{k, d.Incoming.Transfer}, cmp.Or(s.Load(ctx, k.id), k.grow(ctx, d.Bytes))
	}
	return nil, nil
}

// takeBack ends a loan, and waits for a call of that move which is under way.
func (s *Standbys) takeBack(move string) {
	for _, k := range s.all() {
		s.mu.Lock()
		lent := move != "" && k.lent.Transfer == move
		if lent {
			k.lent = placement.Incoming{}
		}
		if s.mu.Unlock(); lent {
			k.mu.Lock()
			k.forget()
			k.closeBytes()
			k.mu.Unlock()
		}
	}
}

// standAgain undoes a move that has filled a standby. It needs the copy's lock.
func (s *Standbys) standAgain(ctx context.Context, v ledger.Volume) error {
	next := v
	next.Role, next.Transfer, next.Epoch = model.Standby, idOf(v), v.Epoch-1
	if err := s.m.Transfers.relabel(ctx, v, next); err != nil {
		return err
	}
	return s.m.edit(ctx, v.Name, func(v *ledger.Volume) { v.Role, v.Transfer, v.Epoch = next.Role, next.Transfer, next.Epoch })
}

// Guarded returns the volumes that have had a standby, and that have not been set aside.
func (s *Standbys) Guarded() (guarded []model.Volume) {
	for v := range s.m.Ledger.State().Volumes.All() {
		if v.HadStandby && v.Phase == ledger.Ready && (v.Role == "" || v.Role == model.Sealed && v.Transfer == asideID(v)) {
			guarded = append(guarded, v.Model(s.m.NodeID))
		}
	}
	return guarded
}

func asideID(v ledger.Volume) string {
	return model.TransferID("promoted", fmt.Sprint(v.Name, "/", v.Epoch))
}

// SetAside follows the promotion of a volume's standby. The copy of that epoch is sealed at once, and
// retired and kept once no pod has it, until when this fails with model.ErrInUse. It erases nothing.
func (s *Standbys) SetAside(ctx context.Context, name string, epoch int64) error {
	m := s.m
	id := asideID(ledger.Volume{Description: ledger.Description{Name: name, Epoch: epoch}})
	uncapture, err := m.captures.Lock(ctx, name)
	if err != nil {
		return err
	}
	defer uncapture()
	release, err := m.locks.Lock(ctx, name, retiredName(id))
	if err != nil {
		return err
	}
	defer release()
	v := m.Ledger.State().Volumes.Get(name)
	if v.Phase != ledger.Ready || v.Epoch != epoch || v.Role != "" && v.Transfer != id {
		return nil
	}
	if err := m.Transfers.assume(ctx, name, func(ledger.State) error { return nil }, func(v *ledger.Volume) {
		v.Role, v.Transfer, v.Kept = model.Sealed, id, "its standby was promoted, and lacks what was written here after the last refresh"
	}, failpoint.MoveSealed); err != nil {
		return err
	}
	v = m.Ledger.State().Volumes.Get(name)
	if err := cmp.Or(m.checkAtRest(ctx, v), m.checkNotRollingBack(v), checkUncopied(m.Ledger.State(), name)); err != nil {
		return err
	}
	s.letGo(ctx, v)
	return m.Transfers.switchOver(ctx, v, ledger.Volume{})
}

// checkConfirmed keeps pods from a volume whose standby may have been promoted.
func (s *Standbys) checkConfirmed(v ledger.Volume) error {
	if !v.HadStandby || s.Confirm == nil {
		return nil
	}
	if err := s.Confirm(v.Name, v.Epoch); err != nil {
		return fmt.Errorf("volume %q may be %w on another node, since it has had a standby: %w", v.Name, model.ErrInUse, err)
	}
	return nil
}

// Close stops all refreshes, and leaves every copy as it is.
func (s *Standbys) Close() {
	_ = s.Protect(context.Background(), nil) // It records nothing.
	for _, k := range s.all() {
		k.close()
	}
}

func (k *standby) state() journal.State {
	if j := k.known.Load(); j != nil {
		return j.State()
	}
	return journal.State{}
}

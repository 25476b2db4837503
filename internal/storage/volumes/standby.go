package volumes

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/journal"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
	"berth.io/berth/internal/storage/transfer"
)

// standby is the copy of another node's volume. It is written directly until it first shows a moment, and from then on only through its journal.
type standby struct {
	*Standbys
	id string
	// reading bounds a reading of all of it, which goes on if its caller gives up. stop ends that for good.
	reading context.Context
	stop    context.CancelFunc
	// known is the journal that was opened last, for its state.
	known atomic.Pointer[journal.Journal]
	// unsynced says that writes may have been lost, which a later sync would not tell.
	unsynced atomic.Bool

	// Standbys.mu guards these.
	interval time.Duration
	since    time.Time
	reason   string
	lent     placement.Incoming

	// mu is shared by writes, and guards the rest.
	mu      sync.RWMutex
	closed  bool
	room    *room
	journal *journal.Journal
	// bytes is open only while it is needed, so that a whole disk can be known again by its content.
	bytes pool.Bytes
	// replica has the hashes of the copy and its journal together, for a source of that size and with that key.
	replica *copier.Replica
	size    int64
	key     string
	session transfer.Session
}

func (k *standby) name() string          { return model.StandbyName(k.id) }
func (k *standby) record() ledger.Volume { return k.m.Ledger.State().Volumes.Get(k.name()) }

// note keeps the outcome of a step for List, and returns it.
func (k *standby) note(err error) error {
	k.Standbys.mu.Lock()
	if k.reason = ""; err != nil {
		k.reason = err.Error()
	}
	k.Standbys.mu.Unlock()
	k.OnChange()
	return err
}

// make makes whichever of the copy and its journal is missing.
func (k *standby) make(ctx context.Context, d placement.Demand, journalPool string) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.unload()
	k.known.Store(nil)
	var demands []placement.Demand
	for _, wanted := range []placement.Demand{model.JournalDemand(d, journalPool, 0), d} {
		// A journal must never vouch for a copy that is new.
		if k.m.Ledger.State().Volumes.Get(wanted.Name).Phase == ledger.Ready && k.record().Phase == ledger.Ready {
			continue
		}
		if err := k.m.removeCopy(ctx, wanted.Name); err != nil {
			return err
		}
		demands = append(demands, wanted)
	}
	_, err := k.m.Reserve(ctx, demands)
	for _, wanted := range demands {
		if err == nil {
			_, err = k.m.Create(ctx, wanted)
		}
	}
	return err
}

// follow gives the copy its volume's epoch and claim.
func (k *standby) follow(ctx context.Context, d placement.Demand) error {
	if to := (model.Binding{Namespace: d.ClaimNamespace, Name: d.ClaimName, Class: d.Class}); k.record().Model("").Binding() != to {
		if err := k.m.Rebind(ctx, k.name(), to); err != nil {
			return err
		}
	}
	if k.record().Epoch >= d.Incoming.Epoch {
		return nil
	}
	return k.edit(ctx, failpoint.StandbyOpened, func(v *ledger.Volume) { v.Epoch = d.Incoming.Epoch })
}

func (k *standby) edit(ctx context.Context, recorded failpoint.Point, change func(*ledger.Volume)) error {
	release, err := k.m.locks.Lock(ctx, k.name())
	if err != nil {
		return err
	}
	defer release()
	if k.record().Phase != ledger.Ready {
		return errSuperseded
	}
	return k.m.Transfers.assume(ctx, k.name(), func(ledger.State) error { return nil }, change, recorded)
}

// grow makes the copy at least that large. What it shows stays as it is.
func (k *standby) grow(ctx context.Context, bytes int64) error {
	release, err := k.m.locks.Lock(ctx, k.name())
	if err != nil {
		return err
	}
	defer release()
	m := k.m
	if v := k.record(); v.Phase == ledger.Ready && v.GrowBytes == 0 && v.SizeBytes < bytes {
		err = m.Disks.Reads.Await(ctx, func() error {
			return m.Disks.Take(ctx, nil, func(view *disks.View) error { return planGrowth(m.pools.Look(view), v, bytes, 0) })
		})
	}
	if v := k.record(); err == nil && v.GrowBytes != 0 {
		err = m.grow(ctx, v)
	}
	if err != nil {
		return fmt.Errorf("its volume has grown, and the standby %v", err) //nolint:errorlint // No cause is final.
	}
	return nil
}

// load opens the journal, unless that is done.
func (k *standby) load(ctx context.Context) (err error) {
	if k.unsynced.Swap(false) {
		k.unload()
	}
	if k.closed {
		return errSuperseded
	} else if k.journal != nil {
		return nil
	}
	if k.room, err = k.m.openRoom(ctx, k.id); err != nil {
		return err
	}
	j, err := journal.Open(k.room, k.id)
	if err != nil {
		k.unload()
		return fmt.Errorf("read its journal: %w", err)
	}
	k.journal = j
	k.known.Store(j)
	return nil
}

// unload forgets all but what is durable.
func (k *standby) unload() {
	k.forget()
	if k.closeBytes(); k.room != nil {
		k.room.close()
	}
	k.room, k.journal = nil, nil
}

// forget drops the hashes, so that the next session begins by reading the copy.
func (k *standby) forget() {
	if k.replica != nil {
		k.replica.Close()
	}
	k.replica, k.session = nil, ""
}

func (k *standby) close() {
	k.stop()
	k.mu.Lock()
	defer k.mu.Unlock()
	k.unload()
	k.closed = true
}

func (k *standby) openBytes(ctx context.Context) (err error) {
	if v := k.record(); v.Phase != ledger.Ready {
		return fmt.Errorf("%q is %w", k.name(), model.ErrMissing)
	} else if k.bytes == nil {
		k.bytes, err = k.m.pools.Of(v).Open(ctx, v, blockdev.ReadWrite)
	}
	return err
}

func (k *standby) closeBytes() {
	if k.bytes == nil {
		return
	}
	_ = k.bytes.Close() // The journal says what of it is durable.
	if k.bytes = nil; k.record().Phase == ledger.Ready {
		_ = k.m.pools.Of(k.record()).Detach(k.record()) // It has no device of its own.
	}
}

// settle applies the prepared refresh, if all of its round have it. It needs mu.
func (k *standby) settle(ctx context.Context) error {
	if err := k.load(ctx); err != nil {
		return err
	}
	state := k.journal.State()
	if state.Next.At == 0 || !state.Committed && !k.complete(state.Next.Round) || k.record().Name == "" {
		return nil
	}
	var err error
	if !state.Committed {
		err = k.journal.Commit(ctx)
	}
	if errors.Is(err, journal.ErrDamaged) {
		k.m.Log.Error("a standby's refresh is dropped", "volume", k.record().Of, "error", err)
		defer k.unload()
		return k.journal.Drop()
	}
	if err == nil {
		failpoint.StandbyCommitted.Reach()
		err = k.openBytes(ctx)
	}
	if err == nil {
		err = k.journal.Apply(ctx, k.bytes)
	}
	if err != nil {
		k.unload()
		return fmt.Errorf("apply its journal: %w", err)
	}
	failpoint.StandbySettled.Reach()
	if k.closeBytes(); k.journal.State().Damaged {
		k.forget()
	} else if k.replica != nil {
		k.replica.Rest()
	}
	if err := k.room.trim(ctx, placement.JournalBytes(state.Next.SizeBytes)); err != nil {
		k.m.Log.Warn("a standby's journal keeps more room than it needs", "volume", k.record().Of, "error", err)
	}
	return nil
}

// read learns the hashes of the copy. If they are not those of its moment, it has gone bad.
func (k *standby) read(size int64, key string) error {
	k.forget()
	k.journal.Reset(size)
	replica, err := copier.NewReplica(k.reading, standbyStore{k}, size, key, false)
	if err != nil {
		return fmt.Errorf("read the standby: %w", err)
	}
	k.replica, k.size, k.key = replica, size, key
	if state := k.journal.State(); state.Shown.Key == key && state.Shown.SizeBytes == size && state.Shown.Digest != replica.Digest() && !state.Damaged {
		k.m.Log.Error("a standby differs from what was sent, and is repaired by its next refresh", "volume", k.record().Of)
		return k.lose(k.journal.NoteDamage())
	}
	return nil
}

// lose takes note of a failure after which nothing in memory can be believed.
func (k *standby) lose(err error) error {
	if err != nil {
		k.unsynced.Store(true)
	}
	return err
}

// standbyStore is a standby as its Replica reads and writes it.
type standbyStore struct{ k *standby }

func (s standbyStore) ReadAt(data []byte, offset int64) (int, error) {
	return s.k.bytes.ReadAt(data, offset)
}

func (s standbyStore) Extents(visit func(blockdev.Span)) error { return s.k.bytes.Extents(visit) }

func (s standbyStore) WriteAt(data []byte, offset int64) (int, error) {
	if s.k.state().Shown.At == 0 {
		return s.k.bytes.WriteAt(data, offset)
	}
	return s.k.journal.WriteAt(data, offset)
}

// Sync leaves the journal to Prepare, since nothing in it counts before that.
func (s standbyStore) Sync() error {
	if s.k.state().Shown.At == 0 {
		return s.k.lose(s.k.bytes.Sync())
	}
	return nil
}

// inlet is a standby as the transfer.Target of its own refreshes, whose key is its ID, or of a move that it is lent to.
type inlet struct {
	k   *standby
	key string
}

// loan returns what the standby is lent to, and fails unless this inlet may write to it now.
func (in inlet) loan() (placement.Incoming, error) {
	in.k.Standbys.mu.Lock()
	defer in.k.Standbys.mu.Unlock()
	lent, v := in.k.lent, in.k.record()
	if in.key != cmp.Or(lent.Transfer, in.k.id) || v.Phase != ledger.Ready || v.Role != model.Standby && v.Transfer != in.key {
		return lent, errors.New("the standby is taken by a move, or has been promoted or erased")
	}
	return lent, nil
}

// Begin implements transfer.Target.
func (in inlet) Begin(_ context.Context, session transfer.Session, offer transfer.Offer, read func(io.Reader) error) error {
	k := in.k
	k.loadAll(k.reading)
	k.mu.Lock()
	defer k.mu.Unlock()
	if _, err := in.loan(); err != nil {
		return err
	}
	if err := k.note(in.begin(k.reading, offer)); err != nil {
		return err
	}
	k.session = session
	return read(k.replica.Sums())
}

func (in inlet) begin(ctx context.Context, offer transfer.Offer) error {
	k := in.k
	k.session = ""
	switch v := k.record(); {
	case in.key == k.id && offer.Epoch < v.Epoch:
		return fmt.Errorf("the volume has had epoch %d, so a copy with epoch %d is not its source", v.Epoch, offer.Epoch)
	case offer.SizeBytes <= 0 || offer.SizeBytes > v.SizeBytes:
		return fmt.Errorf("its volume has %d bytes, and the standby has not grown beyond %d", offer.SizeBytes, v.SizeBytes)
	}
	if err := k.settle(ctx); err != nil {
		return err
	}
	if k.journal == nil {
		return journal.ErrDamaged
	}
	if k.journal.State().Next.At != 0 {
		if err := k.lose(k.journal.Drop()); err != nil {
			return err
		}
	}
	if err := k.openBytes(ctx); err != nil {
		return err
	}
	if k.journal.State().Shown.At != 0 {
		defer k.closeBytes()
	}
	err := matchSectors(k.record(), k.bytes, offer.SectorBytes, func(change func(*ledger.Volume)) error { return k.edit(ctx, failpoint.StandbyOpened, change) })
	if err == nil && (k.replica == nil || offer.Verify || k.size != offer.SizeBytes || k.key != in.key) {
		err = k.read(offer.SizeBytes, in.key)
	}
	return err
}

// check needs mu.
func (in inlet) check(session transfer.Session) error {
	_, err := in.loan()
	if k := in.k; err == nil && (k.replica == nil || session != k.session || k.unsynced.Load() || k.journal.State().Next.At != 0) {
		return errSuperseded
	}
	return err
}

// Write implements transfer.Target.
func (in inlet) Write(_ context.Context, session transfer.Session, offset, length int64, data io.Reader) error {
	in.k.mu.RLock()
	defer in.k.mu.RUnlock()
	if err := in.check(session); err != nil {
		return err
	}
	if in.k.record().Role != model.Standby {
		return fmt.Errorf("%w copy: its source has changed since it was complete", model.ErrInvalid)
	}
	defer failpoint.StandbyWritten.Reach()
	return in.k.replica.Receive(data, offset, length)
}

// Sync implements transfer.Target.
func (in inlet) Sync(_ context.Context, session transfer.Session) error {
	in.k.mu.RLock()
	defer in.k.mu.RUnlock()
	if err := in.check(session); err != nil {
		return err
	}
	return standbyStore{in.k}.Sync()
}

// Finish implements transfer.Target. The call for the last member of a round applies it to all.
func (in inlet) Finish(_ context.Context, session transfer.Session, summary transfer.Summary) error {
	k := in.k
	if in.key != k.id {
		summary.Round = transfer.Round{ID: rand.Text(), Members: 1, At: time.Now().UnixNano()}
	}
	if err := in.prepare(session, summary); err != nil {
		return err
	}
	failpoint.StandbyPrepared.Reach()
	if !k.complete(summary.Round) {
		return nil
	}
	if err := k.settleRound(k.m.life, summary.Round); err != nil {
		return err
	}
	k.mu.Lock()
	defer k.mu.Unlock()
	if state := k.state(); state.Shown.ID != summary.Round.ID || state.Damaged {
		return k.note(journal.ErrDamaged)
	}
	lent, err := in.loan()
	if err != nil || in.key == k.id {
		return err
	}
	return k.edit(k.m.life, failpoint.MoveReceived, func(v *ledger.Volume) {
		v.Role, v.Transfer, v.Epoch, v.Due, v.HadStandby = model.Received, lent.Transfer, lent.Epoch, summary.Due, true
		v.Due.Fill = v.Due.Fill || v.SizeBytes > k.size
	})
}

func (in inlet) prepare(session transfer.Session, summary transfer.Summary) error {
	k := in.k
	k.mu.Lock()
	defer k.mu.Unlock()
	if err := in.check(session); err != nil {
		return err
	}
	if round := summary.Round; round.ID == "" || round.At <= 0 || round.Members <= 0 {
		return fmt.Errorf("%w refresh: it names no moment", model.ErrInvalid)
	}
	if k.replica.Digest() != summary.Digest {
		return errors.New("what has arrived is not what was sent")
	}
	if err := (standbyStore{k}).Sync(); err != nil {
		return k.note(err)
	}
	return k.note(k.lose(k.journal.Prepare(journal.Moment{Round: summary.Round, SizeBytes: k.size, Due: summary.Due, Key: in.key, Digest: summary.Digest})))
}

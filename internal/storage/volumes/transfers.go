package volumes

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// bulkCopies is how many transfers of a node make their first pass at once.
const bulkCopies = 2

// Transfers carries out one node's part in moves, and in copies between nodes. It decides nothing:
// whoever has the durable record of a transfer repeats these calls until they have succeeded.
//
//	Receive, and Send to that   the new copy is Incoming
//	Steer with Cutover          once no pod has the old copy it is Sealed, and then the new one Received
//	Commit                      the old copy is Retired, and the new one is the volume
//	Release                     the old copy is compared once more, and erased
//
// Until Commit, Undo leaves the volume as it was. It is safe for concurrent use, but for calls about one transfer.
type Transfers struct {
	m    *Manager
	bulk chan struct{}
	// noting keeps the ledger's Sending in step with senders. It comes before mu.
	noting sync.Mutex

	mu        sync.Mutex
	senders   map[string]*Sender
	receivers map[string]*Receiver
}

func newTransfers(m *Manager) *Transfers {
	return &Transfers{m: m, bulk: make(chan struct{}, bulkCopies), senders: map[string]*Sender{}, receivers: map[string]*Receiver{}}
}

// Copies returns the records that transfers have given a role.
func (t *Transfers) Copies() (copies []model.Volume) {
	for v := range t.m.Ledger.State().Volumes.All() {
		if v.Role != "" && !v.StandsBy() {
			copies = append(copies, v.Model(t.m.NodeID))
		}
	}
	return copies
}

// find returns a transfer's old and new copies on this node. Each is zero unless it has a role.
func (t *Transfers) find(id string) (old, fresh ledger.Volume) {
	for v := range t.m.Ledger.State().Volumes.All() {
		if v.Transfer == id && v.Arriving() {
			fresh = v
		} else if v.Transfer == id && v.Role != "" && !v.StandsBy() {
			old = v
		}
	}
	return old, fresh
}

// sendersOf returns the senders that read a volume.
func (t *Transfers) sendersOf(name string) []*Sender {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.DeleteFunc(slices.Collect(maps.Values(t.senders)), func(s *Sender) bool { return s.Volume != name || s.Status().Stage == StageFailed })
}

func (t *Transfers) each(name string, do func(*Sender)) {
	for _, s := range t.sendersOf(name) {
		do(s)
	}
}

func (t *Transfers) fenced(name string) bool {
	return slices.ContainsFunc(t.sendersOf(name), func(s *Sender) bool { return s.wish().Cutover })
}

// busy says whether a transfer has a Sender or a Receiver.
func (t *Transfers) busy(id string) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.senders[id] != nil || t.receivers[id] != nil
}

// checkUnsent returns model.ErrInUse if a transfer needs the volume as it is.
func (t *Transfers) checkUnsent(v ledger.Volume) error {
	// Only Undo, Release and Discard know when a move's copy is not the last one.
	moved := v.Of != "" && v.Phase == ledger.Ready
	if moved || v.Role == model.Sealed || t.busy(v.Transfer) || len(t.sendersOf(v.Name)) > 0 {
		return fmt.Errorf("it is %w: it is being moved, or copied to another node", model.ErrInUse)
	}
	return nil
}

// checkOnlyCopy refuses a new record that would have the files of another copy of its volume, or the name that one is to take.
func checkOnlyCopy(state ledger.State, v ledger.Volume) error {
	for other := range state.Volumes.All() {
		if other.Handle() == v.Handle() && (other.Arriving() || other.Directory != "" && other.Pool == v.Pool) {
			return fmt.Errorf("the name %q is %w by the copy %q in pool %q", v.Handle(), model.ErrInUse, other.Name, other.Pool)
		}
	}
	return nil
}

// noteSending records whether a transfer may freeze the volume.
func (t *Transfers) noteSending(name string) error {
	t.noting.Lock()
	defer t.noting.Unlock()
	sending := len(t.sendersOf(name)) > 0
	return t.m.Ledger.Commit(func(state ledger.State) error {
		if v, exists := state.Volumes.Lookup(name); exists {
			v.Sending = sending && v.SnapshotAt == 0
			state.Volumes.Put(v)
		}
		return nil
	})
}

// AwaitArrival waits while a volume is on its way to this node, so that its pod starts the moment that it is here.
func (t *Transfers) AwaitArrival(ctx context.Context, name string) error {
	err := t.m.Ledger.Until(ctx, func() (bool, error) {
		volumes := t.m.Ledger.State().Volumes
		if _, here := volumes.Lookup(name); here {
			return true, nil
		}
		for v := range volumes.All() {
			if v.Of == name && v.Arriving() {
				return false, nil
			}
		}
		return true, nil
	})
	if err != nil {
		return fmt.Errorf("volume %q is still moving to this node: %w", name, err)
	}
	return nil
}

// Stop ends the work on a transfer, and leaves its copies as they are.
func (t *Transfers) Stop(id string) {
	t.mu.Lock()
	s, r := t.senders[id], t.receivers[id]
	t.mu.Unlock()
	if s != nil {
		s.stop()
	}
	if r != nil {
		r.close()
	}
	t.m.Standbys.takeBack(id)
	t.mu.Lock()
	delete(t.senders, id)
	delete(t.receivers, id)
	t.mu.Unlock()
	if s != nil {
		_ = t.noteSending(s.Volume) // At worst, the next start thaws a volume that is not frozen.
	}
}

// Close stops all transfers.
func (t *Transfers) Close() {
	t.mu.Lock()
	ids := slices.AppendSeq(slices.Collect(maps.Keys(t.senders)), maps.Keys(t.receivers))
	t.mu.Unlock()
	for _, id := range ids {
		t.Stop(id)
	}
}

package nodesync

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"syscall"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/transfer"
	"berth.io/berth/internal/storage/volumes"
)

const (
	standbyWorkers = 8
	// standbyDelay merges the changes of one refresh into one write.
	standbyDelay = 100 * time.Millisecond
	// guardPeriod is how often a volume that has had a standby, and has no Volume on this node, is looked up again.
	guardPeriod = 10 * time.Second
)

// The keys of standbys.chores.
const (
	sendChore    = "send"
	guardChore   = "guard"
	publishChore = "publish"
)

// standbys carries out a node's StandbyOrders, and reports on them.
type standbys struct {
	*adapter
	engine *volumes.Standbys
	// work has the IDs of the standbys that the node keeps.
	work, chores kube.Queue
	// senders are the send chore's own.
	senders map[string]*part

	mu       sync.Mutex
	keys     map[string]transfer.Key
	statuses map[string]v1alpha1.StandbyStatus
}

func newStandbys(a *adapter) *standbys {
	s := &standbys{
		adapter: a, engine: a.core.Volumes.Standbys, work: kube.NewQueue("standby"), chores: kube.NewQueue("standbys"),
		senders: map[string]*part{}, keys: map[string]transfer.Key{}, statuses: map[string]v1alpha1.StandbyStatus{},
	}
	s.engine.Confirm, s.engine.OnChange = s.confirmEpoch, s.changed
	return s
}

func (s *standbys) changed() { s.chores.AddAfter(publishChore, standbyDelay) }

// confirmEpoch goes by the cache, which is empty after a start until the API server has given a consistent list.
func (s *standbys) confirmEpoch(name string, epoch int64) error {
	if v := s.volumes.Get(name); v == nil || v.Spec.Epoch != epoch {
		return errors.New("the API server has not confirmed that this node's copy is the volume")
	}
	return nil
}

func (s *standbys) run(ctx context.Context) {
	chores := map[string]func(context.Context) error{sendChore: s.send, guardChore: s.guard, publishChore: s.publishStandbys}
	var tasks sync.WaitGroup
	tasks.Go(func() { s.work.Work(ctx, s.log, standbyWorkers, s.carryOut) })
	tasks.Go(func() {
		s.chores.Work(ctx, s.log, len(chores), func(ctx context.Context, key string) error { return chores[key](ctx) })
	})
	// It notices the copies that an operator discards or keeps, those that a rebuilt ledger finds, and a Volume that leaves the node.
	var known []string
	for first := true; first || async.Sleep(ctx, transferPoll) == nil; first = false {
		var now []string
		for _, k := range s.engine.List() {
			if now = append(now, fmt.Sprint(k.ID, k.Records)); !slices.Contains(known, now[len(now)-1]) {
				s.work.Add(k.ID)
			}
		}
		for _, v := range s.engine.Guarded() {
			now = append(now, fmt.Sprint(v.Name, s.confirmEpoch(v.Name, v.Epoch)))
		}
		if slices.Sort(now); first || !slices.Equal(now, known) {
			s.chores.Add(guardChore)
			s.changed()
		}
		known = now
	}
	tasks.Wait()
	_ = s.engine.Protect(ctx, nil) // It records nothing.
	for id := range s.keys {
		s.transfers.server.Close(id)
	}
}

// storageChanged follows each change of the node's NodeStorage.
func (s *standbys) storageChanged(old, current *v1alpha1.NodeStorage) {
	before, after := standbyOrders(old), standbyOrders(current)
	if old == nil || current != nil && old.UID != current.UID {
		s.changed()
	}
	if old != nil && current != nil && old.Generation == current.Generation && old.UID == current.UID {
		return
	}
	for _, order := range slices.Concat(before, after) {
		if order.Step == v1alpha1.StandbySend {
			s.chores.Add(sendChore)
		} else {
			s.work.Add(order.ID)
		}
	}
}

// standbyOrders leaves out those that were meant for another NodeStorage.
func standbyOrders(storage *v1alpha1.NodeStorage) []v1alpha1.StandbyOrder {
	if storage == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(storage.Spec.Standbys), func(order v1alpha1.StandbyOrder) bool { return order.StorageUID != storage.UID })
}

func (s *standbys) key(id string) (key transfer.Key, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if key = s.keys[id]; key.Public == "" {
		if key, err = transfer.NewKey(); err == nil {
			s.keys[id] = key
		}
	}
	return key, err
}

// note replaces what is said of a standby beside what the engine says. With no status, it is forgotten.
func (s *standbys) note(id string, status *v1alpha1.StandbyStatus) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.changed(); status != nil {
		s.statuses[id] = *status
		return
	}
	delete(s.statuses, id)
	delete(s.keys, id)
}

// send has the engine refresh the standbys of this node's volumes.
func (s *standbys) send(ctx context.Context) error {
	var wishes []volumes.Protection
	for _, order := range standbyOrders(s.storage.Get(s.Agent.NodeID)) {
		if order.Step != v1alpha1.StandbySend {
			continue
		}
		if s.senders[order.ID] == nil {
			key, err := transfer.NewKey()
			if err != nil {
				return err
			}
			s.senders[order.ID] = &part{key: key}
		}
		wish := volumes.Protection{ID: order.ID, Volume: order.Volume, Set: order.Set, Interval: time.Duration(order.IntervalSeconds) * time.Second, Problem: order.Problem}
		target, err := s.senders[order.ID].dial(&v1alpha1.TransferOrder{ID: order.ID, PeerAddress: order.PeerAddress, PeerKey: order.PeerKey})
		if wish.Target = target; err != nil {
			wish.Problem = err.Error()
		}
		wishes = append(wishes, wish)
	}
	s.mu.Lock()
	for id, p := range s.senders {
		if slices.ContainsFunc(wishes, func(wish volumes.Protection) bool { return wish.ID == id }) {
			s.keys[id] = p.key
			continue
		}
		if delete(s.senders, id); p.client != nil {
			p.client.Close()
		}
		delete(s.keys, id)
	}
	s.mu.Unlock()
	return s.engine.Protect(ctx, wishes)
}

// carryOut does what the order of a standby on this node says now. Without one, it leaves the copy as it is.
func (s *standbys) carryOut(ctx context.Context, id string) (err error) {
	orders := standbyOrders(s.storage.Get(s.Agent.NodeID))
	var order v1alpha1.StandbyOrder
	if i := slices.IndexFunc(orders, func(order v1alpha1.StandbyOrder) bool { return order.ID == id }); i >= 0 {
		order = orders[i]
	}
	if order.Step != v1alpha1.StandbyKeep {
		s.transfers.server.Close(id)
		s.engine.Release(id)
	}
	status := v1alpha1.StandbyStatus{ID: id, Volume: order.Volume}
	switch to := order.Target; {
	case order.Step == v1alpha1.StandbySend:
		return nil
	case order.Step == v1alpha1.StandbyErase:
		err = s.engine.Erase(ctx, id)
		status.Erased = err == nil && !s.has(id)
		if err == nil && !status.Erased {
			s.work.AddAfter(id, releasePeriod)
		}
	case order.Step == v1alpha1.StandbyKeep && to != nil:
		err = s.keep(ctx, order, &status)
	case order.Step == v1alpha1.StandbyPromote && to != nil:
		err = s.engine.Promote(ctx, id, order.Volume, to.Epoch, to.SourceBytes)
		defer s.volumeWork.Add(order.Volume)
	default:
		if s.note(id, nil); s.has(id) {
			return s.engine.Load(ctx, id)
		}
		return nil
	}
	if err != nil {
		status.Reason = err.Error()
	}
	s.note(id, &status)
	return err
}

func (s *standbys) has(id string) bool {
	return slices.ContainsFunc(s.engine.List(), func(k volumes.KeptStandby) bool { return k.ID == id })
}

// promoting says whether a Volume's standby is on this node, and has yet to become the volume.
func (s *standbys) promoting(v *v1alpha1.Volume) bool {
	return v.Spec.Standby != nil && v.Spec.Standby.Promoted && slices.ContainsFunc(s.engine.List(), func(k volumes.KeptStandby) bool { return k.Copy.Of == v.Name })
}

func (s *standbys) keep(ctx context.Context, order v1alpha1.StandbyOrder, status *v1alpha1.StandbyStatus) error {
	key, err := s.key(order.ID)
	if err != nil {
		return err
	}
	target, failure := s.engine.Keep(ctx, model.StandbyDemand(order.ID, *order.Target), order.JournalPool, time.Duration(order.IntervalSeconds)*time.Second)
	if target == nil {
		status.Refused = (lacksCapacity(failure) || errors.Is(failure, syscall.ENOSPC)) && !s.has(order.ID)
		return failure
	}
	address, err := s.transfers.listen(ctx, order.ID, transfer.Inlet{Own: key, Peer: transfer.PublicKey(order.PeerKey), Target: target})
	if err == nil {
		status.Address, status.PeerKey = address, order.PeerKey
	}
	return errors.Join(failure, err)
}

// guard sets aside each volume whose standby has been promoted.
func (s *standbys) guard(ctx context.Context) (failures error) {
	for _, found := range s.engine.Guarded() {
		if found.Role == "" && s.confirmEpoch(found.Name, found.Epoch) == nil {
			continue
		}
		named, err := s.Client.Volumes.Where(metav1.ObjectNameField, found.Name).List(ctx)
		if err == nil && (found.Role != "" || len(named) == 1 && named[0].Spec.Epoch > found.Epoch) {
			if err = s.engine.SetAside(ctx, found.Name, found.Epoch); err == nil {
				s.transfers.announce()
				continue
			}
		}
		s.chores.AddAfter(guardChore, guardPeriod)
		failures = errors.Join(failures, err)
	}
	return failures
}

func (s *standbys) publishStandbys(ctx context.Context) error {
	s.report.observe(s.storage.Get(s.Agent.NodeID))
	return s.report.write(ctx, func(object *v1alpha1.NodeStorage) { object.Status.Standbys = s.list() })
}

func (s *standbys) list() (list []v1alpha1.StandbyStatus) {
	s.mu.Lock()
	byID, keys := maps.Clone(s.statuses), maps.Clone(s.keys)
	s.mu.Unlock()
	for _, source := range s.engine.Sources() {
		byID[source.ID] = v1alpha1.StandbyStatus{Volume: source.Volume, Reason: source.Reason}
	}
	for _, k := range s.engine.List() {
		status := byID[k.ID]
		status.Volume, status.Reason = cmp.Or(k.Copy.Of, status.Volume), cmp.Or(status.Reason, k.Reason)
		status.Pool, status.JournalPool, status.SizeBytes, status.Epoch = k.Copy.Pool, k.JournalPool, k.Copy.SizeBytes, k.Copy.Epoch
		if status.Records, status.Damaged = k.Records, k.Damaged; !k.Moment.IsZero() {
			status.Moment = &metav1.MicroTime{Time: k.Moment.Truncate(time.Microsecond)}
		}
		if k.Copy.State == model.VolumeIncoming {
			status.Records-- // Its move reports it.
		}
		byID[k.ID] = status
	}
	for _, id := range slices.Sorted(maps.Keys(byID)) {
		status := byID[id]
		status.ID, status.Key = id, string(keys[id].Public)
		list = append(list, status)
	}
	return list
}

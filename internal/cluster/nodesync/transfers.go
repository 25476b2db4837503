package nodesync

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/time/rate"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/keylock"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/copier"
	"berth.io/berth/internal/storage/transfer"
	"berth.io/berth/internal/storage/volumes"
)

// DefaultMoveAddress is where a node receives volumes. With no host, that is the Node's InternalIP.
const DefaultMoveAddress = ":9813"

const (
	// transferWorkers is generous, since making room may take as long as zeroing it.
	transferWorkers = 32
	// releasePeriod is how often a transfer looks whether an old copy that could not be erased at once has been.
	releasePeriod = 2 * time.Second
)

// transfers carries out a node's TransferOrders, and reports on them.
type transfers struct {
	*adapter
	server transfer.Server
	// work has the IDs of transfers, and news one key.
	work, news kube.Queue
	// turns lets one call at a time work on a transfer.
	turns keylock.Locks[string]

	mu     sync.Mutex
	parts  map[string]*part
	limits map[types.UID]*rate.Limiter
}

// part is this process's work on one order. Its transfer's turn guards key and client, and transfers.mu the rest.
type part struct {
	key    transfer.Key
	client *transfer.Client
	// dialed is the address and key that client was made for.
	dialed [2]string

	move   types.UID
	sender *volumes.Sender
	status v1alpha1.TransferStatus
	// interrupt ends a step that is under way.
	interrupt context.CancelFunc
}

func newTransfers(a *adapter) *transfers {
	return &transfers{
		adapter: a, server: transfer.Server{Log: a.log}, work: kube.NewQueue("transfer"), news: kube.NewQueue("transfers"),
		parts: map[string]*part{}, limits: map[types.UID]*rate.Limiter{},
	}
}

func (t *transfers) run(ctx context.Context) {
	var tasks sync.WaitGroup
	tasks.Go(func() { t.work.Work(ctx, t.log, transferWorkers, t.carryOut) })
	tasks.Go(func() { t.news.Work(ctx, t.log, 1, t.publishTransfers) })
	t.watchProgress(ctx)
	tasks.Wait()
	for id := range t.parts {
		t.server.Close(id)
	}
}

// storageChanged follows each change of the node's NodeStorage.
func (t *transfers) storageChanged(old, current *v1alpha1.NodeStorage) {
	for _, storage := range []*v1alpha1.NodeStorage{old, current} {
		if storage == nil {
			continue
		}
		for _, order := range storage.Spec.Transfers {
			if now := orderIn(current, order.ID); now == nil || now.Step == v1alpha1.TransferUndo && orderIn(old, order.ID) != nil && orderIn(old, order.ID).Step != now.Step {
				t.interrupt(order.ID)
			}
			if t.work.Add(order.ID); order.Target != nil && order.Move == "" {
				t.volumeWork.Add(order.Target.Volume)
			}
		}
	}
	if old == nil || current != nil && old.UID != current.UID {
		t.announce()
	}
}

func (t *transfers) announce() { t.news.Add(t.Agent.NodeID) }

// orderIn returns nil if there is no such order, or if it was meant for another NodeStorage.
func orderIn(storage *v1alpha1.NodeStorage, id string) *v1alpha1.TransferOrder {
	if storage == nil {
		return nil
	}
	i := slices.IndexFunc(storage.Spec.Transfers, func(order v1alpha1.TransferOrder) bool { return order.ID == id && order.StorageUID == storage.UID })
	if i < 0 {
		return nil
	}
	return &storage.Spec.Transfers[i]
}

func (t *transfers) order(id string) *v1alpha1.TransferOrder {
	return orderIn(t.storage.Get(t.Agent.NodeID), id)
}

func (t *transfers) interrupt(id string) {
	t.edit(id, func(p *part) { p.interrupt() })
}

// edit changes a part, if there is one, and has the change reported.
func (t *transfers) edit(id string, change func(*part)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.parts[id]; p != nil {
		before := p.status
		if change(p); p.status != before {
			t.announce()
		}
	}
}

// carryOut does what a transfer's order says now. Without an order it stops, and leaves every copy as it is.
func (t *transfers) carryOut(ctx context.Context, id string) error {
	release, err := t.turns.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer release()
	order := t.order(id)
	if order == nil {
		t.drop(id)
		return nil
	}
	stepping, interrupt := context.WithCancel(ctx)
	defer interrupt()
	p, status, err := t.begin(order, interrupt)
	if err != nil || status.Done == order.Step {
		return err
	}
	if order.Step == v1alpha1.TransferCopy || order.Step == v1alpha1.TransferSeal {
		if !status.Failed {
			err = t.copy(stepping, order, p)
		}
	} else {
		err = t.conclude(stepping, order)
	}
	if stepping.Err() != nil {
		return ctx.Err()
	}
	final := (order.Step == v1alpha1.TransferCopy || order.Step == v1alpha1.TransferSeal) &&
		(lacksCapacity(err) || errors.Is(err, model.ErrInvalid) || errors.Is(err, model.ErrConflict) || errors.Is(err, syscall.ENOSPC))
	t.edit(id, func(p *part) {
		if err != nil {
			p.status.Reason, p.status.Failed, p.status.Retrying = err.Error(), final, !final && !errors.Is(err, model.ErrReading)
		} else if !p.status.Failed {
			p.status.Reason, p.status.Retrying = "", false
		}
		if order.Target != nil && p.status != status {
			t.volumeWork.Add(order.Target.Volume)
		}
	})
	if final {
		return nil
	}
	return err
}

// begin returns an order's part, which it makes the first time.
func (t *transfers) begin(order *v1alpha1.TransferOrder, interrupt context.CancelFunc) (*part, v1alpha1.TransferStatus, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.parts[order.ID]
	if p == nil {
		key, err := transfer.NewKey()
		if err != nil {
			return nil, v1alpha1.TransferStatus{}, err
		}
		p = &part{key: key, move: order.Move, status: v1alpha1.TransferStatus{ID: order.ID, Key: string(key.Public)}}
		t.parts[order.ID] = p
		t.announce()
	}
	p.interrupt = interrupt
	return p, p.status, nil
}

// drop needs the transfer's turn.
func (t *transfers) drop(id string) {
	t.server.Close(id)
	t.core.Volumes.Transfers.Stop(id)
	t.mu.Lock()
	defer t.mu.Unlock()
	if p := t.parts[id]; p != nil {
		if p.client != nil {
			p.client.Close()
		}
		delete(t.parts, id)
		if !slices.ContainsFunc(slices.Collect(maps.Values(t.parts)), func(other *part) bool { return other.move == p.move }) {
			delete(t.limits, p.move)
		}
	}
	t.announce()
}

func (t *transfers) copy(ctx context.Context, order *v1alpha1.TransferOrder, p *part) (err error) {
	var target transfer.Target
	if order.Target != nil {
		target, err = t.receive(ctx, order, p)
	} else {
		target, err = p.dial(order)
	}
	if err != nil || order.Source == "" {
		return err
	}
	sender := t.core.Volumes.Transfers.Send(volumes.Sending{ID: order.ID, Volume: order.Source, Move: order.Move != "", OnChange: t.announce})
	sender.Steer(volumes.Wish{Target: target, Limit: t.limit(order), Cutover: order.Step == v1alpha1.TransferSeal})
	t.edit(order.ID, func(p *part) { p.sender = sender })
	return nil
}

// dial returns the other node's end, or nil while that is not known.
func (p *part) dial(order *v1alpha1.TransferOrder) (transfer.Target, error) {
	if peer := [2]string{order.PeerAddress, order.PeerKey}; order.PeerAddress != "" && peer != p.dialed {
		if _, err := netip.ParseAddrPort(order.PeerAddress); err != nil {
			return nil, fmt.Errorf("%w address of the other node: %w", model.ErrInvalid, err)
		}
		if p.client != nil {
			p.client.Close()
		}
		p.client, p.dialed = transfer.NewClient(order.ID, order.PeerAddress, p.key, transfer.PublicKey(order.PeerKey)), peer
	}
	if p.client == nil {
		return nil, nil
	}
	return p.client, nil
}

// limit returns what all the transfers of an order's move share, or nil.
func (t *transfers) limit(order *v1alpha1.TransferOrder) *rate.Limiter {
	if order.BytesPerSecond <= 0 {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.limits[order.Move] == nil {
		t.limits[order.Move] = volumes.NewLimit(order.BytesPerSecond)
	}
	t.limits[order.Move].SetLimit(rate.Limit(order.BytesPerSecond))
	return t.limits[order.Move]
}

// receive makes the new copy, and lets the order's peer write to it. It returns nil while a new claim's Volume is not admitted, or is made.
func (t *transfers) receive(ctx context.Context, order *v1alpha1.TransferOrder, p *part) (transfer.Target, error) {
	to := order.Target
	demand := placement.Demand{
		Name: model.IncomingName(order.ID), ClaimNamespace: to.ClaimNamespace, ClaimName: to.ClaimName, Class: to.Class, Pool: to.Pool, Bytes: to.SourceBytes,
		FSType: to.FSType, Encrypted: to.Encrypted, Limits: to.Limits, Snapshot: to.Snapshot, DataBytes: to.DataBytes, Spread: to.Spread,
		Incoming: placement.Incoming{Transfer: order.ID, Of: to.Volume, Epoch: to.Epoch, CopyOf: to.CopyOf},
	}
	if order.Move == "" {
		v := t.volumes.Get(to.Volume)
		if v == nil || v.Status.Phase != v1alpha1.VolumePending || v.Spec.Erase || t.admission.refusal(v.UID) != nil || t.finished(v.Name) {
			return nil, nil
		}
		if demand = model.Admission(v); demand.Incoming.Transfer != order.ID {
			return nil, nil
		}
	}
	receiver, err := t.core.Volumes.Standbys.Lend(ctx, demand)
	if receiver == nil && err == nil {
		receiver, err = t.core.Volumes.Transfers.Receive(ctx, demand, to.SourceBytes)
	}
	if err != nil {
		return nil, err
	}
	address := ""
	if order.Source == "" {
		if address, err = t.listen(ctx, order.ID, transfer.Inlet{Own: p.key, Peer: transfer.PublicKey(order.PeerKey), Target: notifying{receiver, t.announce}}); err != nil {
			return nil, err
		}
	}
	t.edit(order.ID, func(p *part) { p.status.Open, p.status.Address, p.status.PeerKey = true, address, order.PeerKey })
	return receiver, nil
}

// notifying has the node report a copy the moment that it is complete.
type notifying struct {
	transfer.Target
	notify func()
}

func (n notifying) Finish(ctx context.Context, session transfer.Session, summary transfer.Summary) error {
	defer n.notify()
	return n.Target.Finish(ctx, session, summary)
}

func (t *transfers) listen(ctx context.Context, id string, inlet transfer.Inlet) (string, error) {
	host, port, err := net.SplitHostPort(cmp.Or(t.MoveAddress, DefaultMoveAddress))
	if err != nil {
		return "", err
	}
	if host == "" {
		node := t.nodes.Get(t.NodeName)
		if node == nil || len(node.Status.Addresses) == 0 {
			return "", fmt.Errorf("%w node: it has no InternalIP to receive at; give its agent --move-address", model.ErrInvalid)
		}
		host = node.Status.Addresses[0].Address
	}
	return t.server.Open(ctx, net.JoinHostPort(host, port), id, inlet)
}

// trimNode keeps only the InternalIPs of a Node's status.
func trimNode(node *corev1.Node) {
	node.Status = corev1.NodeStatus{Addresses: slices.DeleteFunc(node.Status.Addresses, func(a corev1.NodeAddress) bool { return a.Type != corev1.NodeInternalIP })}
}

// conclude commits, releases or undoes.
func (t *transfers) conclude(ctx context.Context, order *v1alpha1.TransferOrder) (err error) {
	engine, id := t.core.Volumes.Transfers, order.ID
	t.server.Close(id)
	before := t.copiesOf(id)
	if order.Step == v1alpha1.TransferUndo {
		err = engine.Undo(ctx, id)
	} else {
		err = engine.Commit(ctx, id)
	}
	for _, found := range before {
		t.volumeWork.Add(cmp.Or(found.Of, found.Name))
	}
	if err != nil {
		return err
	}
	if order.Step == v1alpha1.TransferRelease {
		if job := engine.Release(id, copier.Digest(order.Digest)); job != nil {
			if err := job.Wait(ctx); err != nil {
				return err
			}
		}
		if slices.ContainsFunc(t.copiesOf(id), func(old model.Volume) bool { return old.Reason == "" }) {
			t.work.AddAfter(id, releasePeriod)
			return nil
		}
	}
	t.edit(id, func(p *part) { p.sender, p.status = nil, v1alpha1.TransferStatus{ID: id, Done: order.Step} })
	return nil
}

func (t *transfers) copiesOf(id string) []model.Volume {
	return slices.DeleteFunc(t.core.Volumes.Transfers.Copies(), func(v model.Volume) bool { return v.Transfer != id })
}

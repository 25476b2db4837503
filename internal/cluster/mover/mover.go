// Package mover carries out a cluster's VolumeMoves, its copies between nodes and its standbys. It keeps each one's
// record in the API, tells the agents their parts through their NodeStorages, and never touches a disk or any data.
//
// A move is decided by one write, of its Outcome. The PersistentVolume is pointed at the new node before
// that, while the pod still runs, so that the pod's successor is scheduled there at once. That only steers
// schedulers: the agents let no pod have a copy that is not the volume.
package mover

import (
	"context"
	"log/slog"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/client-go/tools/record"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/nodecapacity"
)

const workers = 8

// RemoteKey is the index key of the Volumes that are being copied from another node. No node's ID has a slash.
const RemoteKey = "remote/"

// Remote says whether a Volume is still to be copied from another node.
func Remote(v *v1alpha1.Volume) bool {
	return v != nil && v.Spec.SourceNode != "" && !v.Spec.Published && nodecapacity.Holds(v) && v.Status.Phase != v1alpha1.VolumeReady && !v.Spec.Cancelled
}

// Caches are the controller's. Volumes is indexed by node ID, RemoteKey and StandbyKeys, and Nodes by their IDs.
type Caches struct {
	Storages *kube.Cache[*v1alpha1.NodeStorage]
	Volumes  *kube.Cache[*v1alpha1.Volume]
	Nodes    *kube.Cache[*corev1.Node]
	// Persistent is indexed by the names of their Volumes.
	Persistent *kube.Cache[*corev1.PersistentVolume]
	Claims     *kube.Cache[*corev1.PersistentVolumeClaim]
	Classes    *kube.Cache[*storagev1.StorageClass]
}

// Mover runs while its controller leads.
type Mover struct {
	Caches
	client *kube.Client
	log    *slog.Logger
	events record.EventRecorder
	// moves is indexed by the IDs of their nodes.
	moves *kube.Cache[*v1alpha1.VolumeMove]

	moveWork, orderWork, volumeWork, standbyWork kube.Queue
	// planning lets each plan allow for the one before it.
	planning sync.Mutex
	// stalled maps a move's UID to the time.Time since which its cutover has not been able to go on.
	stalled sync.Map
}

// New returns a Mover, which must be told of changes from then on, and be Run.
func New(client *kube.Client, log *slog.Logger, events record.EventRecorder) *Mover {
	m := &Mover{client: client, log: log, events: events, moveWork: kube.NewQueue("move"), orderWork: kube.NewQueue("node"), volumeWork: kube.NewQueue("volume")}
	m.standbyWork = kube.NewQueue("standby")
	m.moves = client.Moves.Cache(kube.CacheOptions[*v1alpha1.VolumeMove]{
		Index:    nodesOf,
		OnChange: m.moveChanged,
	})
	return m
}

func nodesOf(move *v1alpha1.VolumeMove) []string {
	if move.Status.Node == "" {
		return nil
	}
	return slices.Compact([]string{move.Status.SourceNode, move.Status.Node})
}

// Run works until ctx ends. The caches are full.
func (m *Mover) Run(ctx context.Context, caches Caches) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	m.Caches = caches
	_ = kube.Follow(ctx, &tasks, m.moves) // If ctx has ended, the queues only shut down.
	tasks.Go(func() { m.moveWork.Work(ctx, m.log, workers, m.reconcile) })
	tasks.Go(func() { m.orderWork.Work(ctx, m.log, workers, m.order) })
	tasks.Go(func() { m.volumeWork.Work(ctx, m.log, 1, m.tendVolume) })
	tasks.Go(func() { m.standbyWork.Work(ctx, m.log, workers, m.tendStandby) })
}

func (m *Mover) moveChanged(old, current *v1alpha1.VolumeMove) {
	move := kube.Either(old, current)
	m.moveWork.Add(move.Name)
	for _, id := range nodesOf(move) {
		m.orderWork.Add(id)
	}
	if current == nil {
		m.stalled.Delete(move.UID)
		for _, v := range move.Status.Volumes {
			m.volumeWork.Add(v.Name)
		}
	}
}

// StorageChanged follows each change of the cache of NodeStorages.
func (m *Mover) StorageChanged(old, current *v1alpha1.NodeStorage) {
	m.standbyStorageChanged(old, current)
	storage := kube.Either(old, current)
	if old != nil && current != nil && nodecapacity.Silence(old) == nodecapacity.Silence(current) &&
		equality.Semantic.DeepEqual(old.Status.Transfers, current.Status.Transfers) && equality.Semantic.DeepEqual(old.Spec.Transfers, current.Spec.Transfers) {
		return
	}
	m.orderWork.Add(storage.Name)
	for _, move := range m.moves.Indexed(storage.Name) {
		m.moveChanged(move, move)
	}
	for _, order := range storage.Spec.Transfers {
		if order.Move == "" {
			m.volumeWork.Add(RemoteKey)
		}
	}
}

// VolumeChanged follows each change of the cache of Volumes.
func (m *Mover) VolumeChanged(old, current *v1alpha1.Volume) {
	m.standbyVolumeChanged(old, current)
	if Remote(old) || Remote(current) {
		m.orderWork.Add(kube.Either(old, current).Spec.Node)
		m.orderWork.Add(kube.Either(old, current).Spec.SourceNode)
		m.volumeWork.Add(RemoteKey)
	}
	for _, v := range []*v1alpha1.Volume{old, current} {
		if v != nil && v.Spec.Move != "" {
			m.volumeWork.Add(v.Name)
			m.orderWork.Add(v.Spec.Node)
			for _, move := range m.moves.Indexed(v.Spec.Node) {
				m.moveChanged(move, move)
			}
		}
	}
}

// tendVolume lets go of a Volume whose move is gone. For RemoteKey, it passes on what the nodes of each copy have said.
func (m *Mover) tendVolume(ctx context.Context, name string) error {
	if name == RemoteKey {
		return m.tendCopies(ctx)
	}
	v := m.Volumes.Get(name)
	has := func(move *v1alpha1.VolumeMove) bool { return move.UID == v.Spec.Move && !move.Status.Ended() }
	if v == nil || v.Spec.Move == "" || slices.ContainsFunc(m.moves.List(), has) {
		return nil
	}
	moves, err := m.client.Moves.List(ctx)
	if err != nil || slices.ContainsFunc(moves, has) {
		return err
	}
	v = v.DeepCopy()
	v.Spec.Move = ""
	_, err = m.client.Volumes.Update(ctx, v)
	return kube.IgnoreNotFound(err)
}

// report returns what a node last said of a transfer. It is zero if the node has said nothing.
func (m *Mover) report(node, id string) v1alpha1.TransferStatus {
	if storage := m.Storages.Get(node); storage != nil {
		if i := slices.IndexFunc(storage.Status.Transfers, func(t v1alpha1.TransferStatus) bool { return t.ID == id }); i >= 0 {
			return storage.Status.Transfers[i]
		}
	}
	return v1alpha1.TransferStatus{}
}

func (m *Mover) silence(node string) string {
	if silence := nodecapacity.Silence(m.Storages.Get(node)); silence != "" {
		return "node " + node + ": " + silence
	}
	return ""
}

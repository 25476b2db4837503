// Package scheduler places pods on nodes that have space for their berth volumes
// and disks, and reserves that space until the node's agent has counted it. It
// never writes to the API: Kubernetes' own plugins bind the claims and the pod.
//
// A [Book] holds the reservations. Two [VolumeScheduler] values are views of it,
// a [Scheduler] combines them, and [Plugin] adapts that to kube-scheduler.
package scheduler

import (
	"maps"
	"sync"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
)

// Book knows each node's capacity, less what is promised to pods in flight. All but
// the reservations that have not reached the API yet follows from the objects
// that it observes, in whatever order their kinds arrive, so a new Book that is
// shown the cluster takes up where the last one stopped.
//
// It is safe for concurrent use. It keeps the objects and never changes them.
type Book struct {
	// nodes are by name. The map is replaced and never changed, so Filter reads it
	// with no lock, and with a third of the cache misses of a sync.Map.
	nodes atomic.Pointer[map[string]*node]

	mu sync.Mutex
	// sites are by node ID.
	sites   map[string]*site
	volumes map[string]*v1alpha1.Volume
	// copies are the unbound claims that have a data source.
	copies    sets.Set[*claim]
	claims    map[types.NamespacedName]*claim
	classes   map[string]*storagev1.StorageClass
	persisted map[string]*corev1.PersistentVolume
	tenants   map[types.UID]*tenant
	// whole says of each pool that some node has reported whether it gives whole disks.
	whole   map[string]bool
	waiting waitingPods
	devices deviceBook
}

// node is what is promised on the node of one name.
type node struct {
	// id is empty while there is no such Node.
	id      string
	claims  map[types.UID]*claim
	tenants map[types.UID]*tenant
	view    atomic.Pointer[view]
}

// site is the storage behind one node ID.
type site struct {
	storage *v1alpha1.NodeStorage
	volumes map[string]*v1alpha1.Volume
	// nodes has two names while a replacement and its predecessor both exist.
	nodes sets.Set[string]
}

// NewBook returns a book of an empty cluster.
func NewBook() *Book {
	b := &Book{
		sites: map[string]*site{}, copies: sets.New[*claim](), volumes: map[string]*v1alpha1.Volume{},
		claims: map[types.NamespacedName]*claim{}, classes: map[string]*storagev1.StorageClass{},
		persisted: map[string]*corev1.PersistentVolume{}, tenants: map[types.UID]*tenant{},
		whole: map[string]bool{}, waiting: newWaitingPods(), devices: newDeviceBook(),
	}
	b.nodes.Store(&map[string]*node{})
	return b
}

// Observe takes note of a new or changed Node, NodeStorage, Volume, Pod, ResourceClaim,
// StorageClass, PersistentVolume or PersistentVolumeClaim. It ignores other kinds.
func (b *Book) Observe(object runtime.Object) { b.record(object, true) }

// Forget takes note that an object is gone.
func (b *Book) Forget(object runtime.Object) { b.record(object, false) }

func (b *Book) record(object runtime.Object, exists bool) {
	b.mu.Lock()
	defer b.unlock()
	switch o := object.(type) {
	case *corev1.Node:
		b.recordNode(o, exists)
	case *v1alpha1.NodeStorage:
		b.recordStorage(o, exists)
	case *v1alpha1.Volume:
		b.recordVolume(o, exists)
	case *corev1.Pod:
		b.recordPod(o, exists)
	case *corev1.PersistentVolumeClaim:
		b.recordClaim(o, exists)
	case *resourceapi.ResourceClaim:
		b.recordResourceClaim(o, exists)
	case *storagev1.StorageClass:
		b.recordClass(o, exists)
	case *corev1.PersistentVolume:
		keep(b.persisted, o.Name, o, exists && o.Spec.CSI != nil && o.Spec.CSI.Driver == v1alpha1.CSIDriverName)
	}
}

// unlock ends a change, and then wakes the pods that it has made space for.
func (b *Book) unlock() {
	alarms := b.waiting.take()
	b.mu.Unlock()
	alarms.ring()
}

func keep[K comparable, V any](in map[K]V, key K, value V, exists bool) {
	if exists {
		in[key] = value
	} else {
		delete(in, key)
	}
}

func (b *Book) recordNode(object *corev1.Node, exists bool) {
	n, id := b.node(object.Name), ""
	if exists {
		id = nodecapacity.NodeID(object)
	}
	if old := n.id; old != id {
		if n.id = id; old != "" {
			b.site(old).nodes.Delete(object.Name)
			b.refreshSite(old)
		}
		if exists {
			b.site(id).nodes.Insert(object.Name)
		}
	} else if exists {
		return
	}
	b.refresh(object.Name)
}

func (b *Book) recordStorage(storage *v1alpha1.NodeStorage, exists bool) {
	s := b.site(storage.Name)
	if s.storage = nil; exists {
		s.storage = storage
		for _, pool := range storage.Status.Pools {
			b.whole[pool.Name] = pool.Kind == string(placement.Whole)
		}
	}
	b.refreshSite(storage.Name)
}

func (b *Book) recordVolume(volume *v1alpha1.Volume, exists bool) {
	old := b.volumes[volume.Name]
	keep(b.volumes, volume.Name, volume, exists)
	// A watch that was interrupted shows a Volume that was made again elsewhere as one change.
	if old != nil && old.Spec.Node != volume.Spec.Node {
		delete(b.site(old.Spec.Node).volumes, old.Name)
		b.refreshSite(old.Spec.Node)
	}
	keep(b.site(volume.Spec.Node).volumes, volume.Name, volume, exists)
	b.refreshSite(volume.Spec.Node)
	if c := b.claims[types.NamespacedName{Namespace: volume.Spec.ClaimNamespace, Name: volume.Spec.ClaimName}]; c != nil && c.node != "" && b.node(c.node).id != volume.Spec.Node {
		b.refresh(c.node)
	}
	for c := range b.copies {
		b.review(c)
	}
}

func (b *Book) node(name string) *node {
	n := (*b.nodes.Load())[name]
	if n == nil {
		n = &node{claims: map[types.UID]*claim{}, tenants: map[types.UID]*tenant{}}
		n.view.Store(unreported)
		b.list(name, n)
	}
	return n
}

// list adds a node, or takes it out if n is nil.
func (b *Book) list(name string, n *node) {
	nodes := maps.Clone(*b.nodes.Load())
	keep(nodes, name, n, n != nil)
	b.nodes.Store(&nodes)
}

func (b *Book) site(id string) *site {
	if b.sites[id] == nil {
		b.sites[id] = &site{volumes: map[string]*v1alpha1.Volume{}, nodes: sets.New[string]()}
	}
	return b.sites[id]
}

func (b *Book) refreshSite(id string) {
	s := b.sites[id]
	for name := range s.nodes {
		b.refresh(name)
	}
	if s.storage == nil && len(s.volumes) == 0 && len(s.nodes) == 0 {
		delete(b.sites, id)
	}
}

// refresh publishes a node's view anew.
func (b *Book) refresh(name string) {
	n := b.node(name)
	now := viewOf(name, n, b.sites[n.id], b.volumes)
	if now != unreported {
		b.devices.mark(now, name, b.sites[n.id].storage)
	}
	b.waiting.capacityChanged(name, n.view.Swap(now), now)
	if n.id == "" && len(n.claims) == 0 && len(n.tenants) == 0 {
		b.list(name, nil)
	}
}

// view takes no lock.
func (b *Book) view(name string) *view {
	if n := (*b.nodes.Load())[name]; n != nil {
		return n.view.Load()
	}
	return unreported
}

// Package worker takes one pod through its life: it observes the runtime, asks
// lifecycle what comes next, and does it. It knows no other pod.
package worker

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/model/allocatable"
	"berth.io/berth/kubelet/internal/cdi"
	"berth.io/berth/kubelet/internal/confine"
	"berth.io/berth/kubelet/internal/cri"
	"berth.io/berth/kubelet/internal/devices"
	"berth.io/berth/kubelet/internal/dra"
	"berth.io/berth/kubelet/internal/images"
	"berth.io/berth/kubelet/internal/lifecycle"
	"berth.io/berth/kubelet/internal/podnet"
	"berth.io/berth/kubelet/internal/volume"
)

const (
	// idle is how long a worker sleeps when nothing is due.
	idle       = time.Hour
	firstRetry = 100 * time.Millisecond
	lastRetry  = 10 * time.Second
)

// Cluster is the part of the kubelet's cluster that a worker uses.
type Cluster interface {
	volume.Objects
	Services(ctx context.Context, pod *corev1.Pod) ([]*corev1.Service, error)
	UpdatePodStatus(ctx context.Context, pod *corev1.Pod) error
	RecordEvent(pod *corev1.Pod, kind, reason, message string)
}

// RuntimeClasses is the kubelet's, which a Cluster may implement.
type RuntimeClasses interface {
	RuntimeClass(ctx context.Context, name string) (*nodev1.RuntimeClass, error)
}

// Node is what all of a kubelet's workers share.
type Node struct {
	// ShippedLogs, if set, is where log shippers look for pods and containers.
	ShippedLogs string
	// Dir is the kubelet's directory.
	Dir         string
	HostIP      string
	Names       podnet.Names
	Capacity    corev1.ResourceList
	Allocatable corev1.ResourceList
	Runtime     *cri.Runtime
	RuntimeName string
	Images      images.Pulled
	ImageAccess *images.Access
	Volumes     *volume.Manager
	Devices     *devices.Manager
	Claims      *dra.Manager
	CDI         cdi.Resolver
	Cgroups     *confine.Manager
	Cluster     Cluster
	// CredentialFiles may hold the node's own credentials for registries.
	CredentialFiles []string
	// NeedsClusterDNS says that a pod is to be told if Names has no servers.
	NeedsClusterDNS bool
	// Admit says, by Refuse or Postpone, why a pod cannot be admitted. Calls take turns.
	Admit     func(*Worker) error
	admitting sync.Mutex
	// RejectUnaligned returns Refuse or Postpone, for a pod that cannot have CPUs and memory of its own.
	RejectUnaligned func(w *Worker, reason string, why error) error
	// OnRelease is called once a pod has ended, and holds no port or device.
	OnRelease func()
	// Hurried says that the node is to stop without waiting for any pod.
	Hurried atomic.Bool
	Log     *slog.Logger
}

// goal is what a worker is to do with its pod. It only ever moves down the list.
type goal int

const (
	keepRunning goal = iota
	suspend
	remove
)

// Worker owns one pod. Its methods may be called concurrently with Run.
type Worker struct {
	node *Node
	uid  types.UID
	wake chan struct{}
	// settled says that the last step succeeded, and no other has begun.
	settled atomic.Bool
	// admitted says that the node has admitted the pod, and finishing that its final phase is set.
	admitted, finishing atomic.Bool
	released            atomic.Bool
	inherited           bool
	eviction            atomic.Pointer[Eviction]
	blockage            atomic.Pointer[Blockage]

	mu       sync.Mutex
	spec     *corev1.Pod
	requests corev1.ResourceList
	goal     goal
	// interrupt cancels the step in progress.
	interrupt context.CancelFunc
	seen      lifecycle.State
	watches   map[string]*watch
	reported  *corev1.PodStatus

	// Only Run's goroutine touches the rest.
	life         context.Context // It ends with Run, and so do the watchers.
	pod          *corev1.Pod     // The spec at the start of this step, with the last status reported.
	progress     lifecycle.Progress
	allocated    bool
	paused       bool
	confined     *int64          // The generation of the pod for which its cgroup was made.
	finalPhase   corev1.PodPhase // The phase in which the pod is ending.
	due          time.Time
	starts       map[string]lifecycle.BackOff
	pulls        map[string]pullFailure
	linked       map[string]string // Where each run's log was when it was last published.
	failingSince time.Time
	lastFailure  lifecycle.Cause
	watchers     sync.WaitGroup
}

// New returns the worker of a pod, which it never changes.
func New(node *Node, pod *corev1.Pod) *Worker {
	w := &Worker{
		node: node, uid: pod.UID, wake: make(chan struct{}, 1), pod: pod, reported: &pod.Status, inherited: hasRun(pod),
		interrupt: func() {}, watches: map[string]*watch{},
		starts: map[string]lifecycle.BackOff{}, pulls: map[string]pullFailure{},
		progress: lifecycle.Progress{Runtime: node.RuntimeName, HostIP: node.HostIP, Waiting: map[string]lifecycle.Cause{}},
	}
	w.Update(pod)
	return w
}

// UID returns the pod's UID.
func (w *Worker) UID() types.UID { return w.uid }

// Pod returns the pod as it was last given.
func (w *Worker) Pod() *corev1.Pod {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.spec
}

// Requests returns what Pod asks of the node. Nobody may change it.
func (w *Worker) Requests() corev1.ResourceList {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.requests
}

// Released reports whether the pod has ended, and holds no port or device.
func (w *Worker) Released() bool { return w.released.Load() }

// Update replaces the pod. One with a deletion timestamp is removed, and a
// shorter grace period cuts short a stop in progress.
func (w *Worker) Update(pod *corev1.Pod) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.spec != nil && GracePeriod(pod) < GracePeriod(w.spec) {
		w.interrupt()
	}
	w.spec, w.requests = pod, allocatable.Requests(pod)
	if pod.DeletionTimestamp != nil {
		w.aim(remove)
	}
	w.Wake()
}

// Remove stops the pod gracefully, and removes all that the node holds of it.
func (w *Worker) Remove() { w.end(remove) }

// Suspend stops the pod gracefully and unmounts its volumes. Its files and
// devices stay for the next kubelet.
func (w *Worker) Suspend() { w.end(suspend) }

func (w *Worker) end(g goal) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.aim(g)
	w.Wake()
}

func (w *Worker) aim(g goal) {
	if w.goal == keepRunning {
		w.interrupt()
	}
	w.goal = max(w.goal, g)
}

// Wake makes the worker look at its pod again. It never blocks.
func (w *Worker) Wake() { async.Wake(w.wake) }

// Retry is Wake for a worker whose pod may be waiting for something. It never blocks.
func (w *Worker) Retry() {
	if !w.settled.Load() {
		w.Wake()
	}
}

// Run works until the pod is suspended or removed, and reports whether it was
// removed. If ctx ends first, the pod is left as it is.
func (w *Worker) Run(ctx context.Context) (removed bool) {
	defer w.watchers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	w.life = ctx
	for retry := firstRetry; ; {
		w.settled.Store(false)
		g, err := w.step()
		w.settled.Store(err == nil)
		switch {
		case err != nil:
			w.retryAt(time.Now().Add(retry))
			retry = min(2*retry, lastRetry)
		case g != keepRunning:
			return g == remove
		default:
			retry = firstRetry
		}
		select {
		case <-ctx.Done():
			return false
		case <-w.wake:
		case <-time.After(time.Until(w.due)):
		}
	}
}

// step moves the pod toward its goal, as far as it can go for now.
func (w *Worker) step() (g goal, err error) {
	ctx, cancel := context.WithCancel(w.life)
	defer cancel()
	w.mu.Lock()
	select {
	case <-w.wake:
	default:
	}
	pod := *w.spec
	g, w.interrupt = w.goal, cancel
	w.mu.Unlock()
	pod.Status = lifecycle.WithOthers(w.pod.Status, pod.Status)
	w.pod, w.due = &pod, time.Now().Add(idle)

	switch g {
	case keepRunning:
		err = w.syncOrPause(ctx)
	case suspend:
		err = w.suspend(ctx)
	case remove:
		err = w.remove(ctx)
	}
	if ctx.Err() == nil {
		w.noteBlockage(err)
		w.recordFailure(err)
	}
	return g, err
}

// retryAt asks for another step no later than t.
func (w *Worker) retryAt(t time.Time) {
	if t.Before(w.due) {
		w.due = t
	}
}

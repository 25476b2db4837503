// Package standalone does a cluster's part on one machine: it stores objects,
// binds claims, turns workloads into pods, and runs containerd, the agent and the
// kubelet beside each other. It erases a claim only when asked for that by name,
// or when it is a departed pod's ephemeral volume.
package standalone

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/durable"
	"berth.io/berth/internal/driver/dra"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/node/director"
	"berth.io/berth/internal/node/supervisor"
	"berth.io/berth/internal/standalone/sendpod"
	"berth.io/berth/internal/standalone/services"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/standalone/workload"
	"berth.io/berth/kubelet"
)

// Config says how to run a node.
type Config struct {
	Machine
	// Agent's Root, NodeID, OnChange, OnBackup, Metrics, Pauses and Log are set by Open. Its KubeletDir
	// defaults to one under the root.
	Agent    agent.Config
	Runtime  supervisor.Runtime
	Pressure kubelet.Pressure
	// Manifests, if set, is a directory whose files are kept applied.
	Manifests string
	// SendPod is served on TCP if this says so, and on a socket under the root unless Transient.
	SendPod sendpod.TCP
	// Transient keeps pods, workloads, Services, ConfigMaps and Secrets in memory only,
	// and leaves the stored pods dormant.
	Transient bool
	Log       *slog.Logger
}

// Node is one machine's stand-in for a cluster.
type Node struct {
	Machine
	config   Config
	log      *slog.Logger
	store    *store.Store
	cluster  *cluster
	agent    *agent.Agent
	director *director.Director
	closers  []io.Closer
	dormant  []*corev1.Pod
	// services is nil unless pods are on berth's own bridge.
	services *services.Services

	updates chan kubelet.PodUpdate
	// woken asks for a reconcile.
	woken chan struct{}
	// kubeletGone is closed once the kubelet has stopped.
	kubeletGone chan struct{}

	// sending comes before changing.
	sending sync.Mutex
	// changing makes changes take turns, and guards the rest.
	changing sync.Mutex
	// These are what the agent and the kubelet were last told.
	inForce   []v1alpha1.Pool
	given     map[types.UID]*corev1.Pod
	mountable store.Items
	// savedJobs is what jobsFile was last given.
	savedJobs store.Items
	// stalled is set while the runtime cannot start for lack of space.
	stalled error
	// life ends the copies when the node stops.
	life   context.Context
	copies map[manifest.Key]*copyCall
	// applying counts the Applies that have stored an object, and wait for copies before they store the rest.
	applying         map[manifest.Key]int
	unclaimed        func() unclaimed
	failures         failures
	lastTrouble      string
	warnedOfServices bool
}

const storeFile = "objects.db"

// Stored returns the objects of a root whose node is not running.
func Stored(root string) (store.Objects, error) {
	objects, err := store.Load(filepath.Join(root, storeFile))
	if errors.Is(err, durable.ErrLocked) {
		err = taken(root)
	}
	if err == nil {
		err = relocatePools(root, objects)
	}
	return objects, err
}

func taken(root string) error {
	return fmt.Errorf("%s is %w: another berth runs there; use berth apply, or another --root", root, durable.ErrLocked)
}

// Open takes charge of a root, and starts nothing. A root that another berth has
// is durable.ErrLocked.
func Open(ctx context.Context, config Config) (*Node, error) {
	n := &Node{
		Machine: config.Machine, config: config, log: config.Log, director: director.New(config.Log), failures: failures{},
		life: context.WithoutCancel(ctx), copies: map[manifest.Key]*copyCall{}, applying: map[manifest.Key]int{},
		updates: make(chan kubelet.PodUpdate), woken: make(chan struct{}, 1), kubeletGone: make(chan struct{}),
	}
	if err := n.open(ctx); err != nil {
		return nil, errors.Join(err, n.Close())
	}
	return n, nil
}

func (n *Node) open(ctx context.Context) (err error) {
	if err := os.MkdirAll(n.Root, 0o750); err != nil {
		return err
	}
	lock, err := durable.Lock(filepath.Join(n.Root, lockFile))
	if errors.Is(err, durable.ErrLocked) {
		return taken(n.Root)
	} else if err != nil {
		return err
	}
	n.closers = append(n.closers, lock)
	if err := announce(lock); err != nil {
		return err
	}
	supervisor.FreeSpace(n.Root, supervisor.StartPieces)
	_ = supervisor.RefillReserve(n.Root) // maintainRoot reports a failure that lasts.
	if n.store, err = store.Open(filepath.Join(n.Root, storeFile), n.lasting); err != nil {
		return err
	}
	n.closers = append(n.closers, n.store)
	n.cluster = &cluster{store: n.store, log: n.log, leaving: map[types.UID]*corev1.Pod{}, left: make(chan struct{}), blockages: map[types.UID]blockage{}}
	n.cluster.pauses = &pauses{store: n.store, wake: n.wake, volumes: map[string]model.Volume{}}

	settings := &n.config.Agent
	settings.Root, settings.NodeID, settings.Log = n.Root, n.Name, n.log
	settings.KubeletDir = cmp.Or(settings.KubeletDir, filepath.Join(n.Root, "kubelet"))
	settings.Eviction = supervisor.Eviction(n.Root, settings.KubeletDir, n.config.Pressure.DiskThreshold(false))
	settings.Pods = func(context.Context) ([]*corev1.Pod, error) {
		leaving, _ := n.cluster.departures()
		return append(leaving, store.List[*corev1.Pod](n.store.Snapshot())...), nil
	}
	settings.DRA = dra.Options{Objects: n.cluster, Unfenced: n.config.Runtime.Unfenced(ctx, n.Root)}
	settings.OnBackup, settings.Metrics = n.director.Wake, []prometheus.Collector{n.director}
	settings.OnChange, settings.Pauses = n.wake, n.cluster.pauses
	if n.agent, err = agent.Open(ctx, *settings); err != nil {
		return err
	}
	n.closers = append(n.closers, n.agent)
	if err := n.store.Update(func(objects store.Objects) error { return relocatePools(n.Root, objects) }); err != nil {
		return err
	}
	n.cluster.find = n.agent.Volumes.Get
	n.setAllocated()
	if err := n.completeStore(ctx); err != nil {
		return err
	}
	if _, err := renameSnapshots(ctx, n.agent.Engine, n.store.Snapshot()); err != nil {
		n.log.Warn("a snapshot's record keeps an earlier name", "error", err)
	}
	return n.resume(ctx)
}

// Runs reports whether objects of a kind are pods or make them.
func Runs(kind string) bool { return kind == "Pod" || workload.Is(kind) }

// Running returns the pods and workloads among objects, the oldest first.
func Running(objects store.Objects) store.Items {
	return objects.OfKinds(append(workload.Kinds(), "Pod")...)
}

func (n *Node) lasting(key manifest.Key) bool { return !n.config.Transient || holdsData(key.Kind) }

// Watch returns the objects, and a channel that is closed when they change.
func (n *Node) Watch() (store.Objects, <-chan struct{}) { return n.store.Watch() }

// KubeletDir returns the kubelet's directory.
func (n *Node) KubeletDir() string { return n.config.Agent.KubeletDir }

// Close lets go of the root, after Run has returned.
func (n *Node) Close() (err error) {
	for _, closer := range slices.Backward(n.closers) {
		err = errors.Join(err, closer.Close())
	}
	return err
}

const lockFile = "node.lock"

// announce makes Present true until the lock file is closed. The flock itself could be
// tested only by taking it, which would turn away a node that starts in that moment.
func announce(lock *os.File) error {
	return os.NewSyscallError("fcntl", unix.FcntlFlock(lock.Fd(), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK}))
}

// Present reports whether a node has the root, though it may not answer yet.
func Present(root string) bool {
	file, err := os.Open(filepath.Join(root, lockFile))
	if err != nil {
		return false
	}
	defer file.Close()
	probe := unix.Flock_t{Type: unix.F_RDLCK}
	return unix.FcntlFlock(file.Fd(), unix.F_OFD_GETLK, &probe) == nil && probe.Type != unix.F_UNLCK
}

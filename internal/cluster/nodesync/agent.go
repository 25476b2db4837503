// Package nodesync joins one node's agent to a cluster. It puts the node's
// Pools in force, carries out its Volumes and wipe requests, and reports in its
// NodeStorage. It erases data only when a spec says so, never because an object is missing.
package nodesync

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/kube/resourceslice"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/storage"
)

// volumeWorkers bounds how many volumes are made or erased at once. A copy holds no worker.
const volumeWorkers = 4

// Config configures Run.
type Config struct {
	Client *kube.Client
	// NodeName is the name of this node's Node.
	NodeName string
	// Namespace is the controller's, and holds the heartbeat Leases. It is empty
	// on a Node with v1alpha1.BuiltinAgentLabel.
	Namespace string
	// Silence defaults to nodecapacity.DefaultSilence.
	Silence time.Duration
	// MoveAddress is the host and port at which the node receives volumes. It defaults to DefaultMoveAddress.
	MoveAddress string
	// Agent configures the node's agent, but for its NodeID, Mirror, Clustered, Pods, OnAlarm, OnCancel, OnBackup and OnChange.
	Agent agent.Config
}

type adapter struct {
	Config
	log       *slog.Logger
	core      *agent.Agent
	report    *statusWriter
	transfers *transfers
	standbys  *standbys
	events    record.EventRecorder
	nodes     *kube.Cache[*corev1.Node]
	pools     *kube.Cache[*v1alpha1.Pool]
	storage   *kube.Cache[*v1alpha1.NodeStorage]
	volumes   *kube.Cache[*v1alpha1.Volume]
	// pods is set once it is full.
	pods atomic.Pointer[kube.Cache[*corev1.Pod]]

	// Each of the first three queues has one key, the node's ID.
	poolWork, statusWork, wipeWork, volumeWork kube.Queue
	admission                                  admission
	wipesBegun                                 map[string]bool
	tasks                                      sync.WaitGroup

	// copies maps a Volume's name to its *copyTask. erased holds the UIDs of
	// the Volumes whose data this process has found in the ledger and begun to erase.
	copies, erased sync.Map
	// rollbacks maps a Volume's name to its *rollbackTask.
	rollbacks      sync.Map
	snapshotGroups snapshotGroups

	// publishing keeps an older view from being written over a newer, and guards what follows it.
	publishing  sync.Mutex
	poolsDigest string
	findings    []v1alpha1.Finding
	jobs        jobsReport
}

// Run opens the node's agent once the API server answers, and runs it until ctx
// ends. It then returns nil. Later outages of the server only delay its work.
func Run(ctx context.Context, config Config) error {
	config.Silence, config.Agent.Log = cmp.Or(config.Silence, nodecapacity.DefaultSilence), cmp.Or(config.Agent.Log, slog.Default())
	a := &adapter{Config: config, log: config.Agent.Log, wipesBegun: map[string]bool{}}
	storage.ThawSources(config.Agent.Root, a.log)
	err := a.identify(ctx)
	if err == nil {
		err = a.run(ctx)
	}
	if ctx.Err() != nil && errors.Is(err, ctx.Err()) {
		return nil
	}
	return err
}

// identify learns the node's ID, and what was last reported under it.
func (a *adapter) identify(ctx context.Context) error {
	return kube.Persist(ctx, a.log, func() error {
		node, err := a.Client.Nodes.Get(ctx, a.NodeName)
		if err != nil {
			return fmt.Errorf("read this node: %w", err)
		}
		a.Agent.NodeID = nodecapacity.NodeID(node)
		a.report, err = openReport(ctx, a.Client, a.Agent.NodeID, a.NodeName)
		return err
	})
}

func (a *adapter) run(ctx context.Context) (err error) {
	id := a.Agent.NodeID
	a.Agent.Mirror, a.Agent.Clustered = mirror{a.report, storage.DefaultMirror(a.Agent.Root)}, true
	a.Agent.DRA.Objects, a.Agent.DRA.NodeName = a.Client, a.NodeName
	a.Agent.OnChange = func() { a.statusWork.AddAfter(id, statusDelay) }
	a.Agent.OnBackup = func() { a.statusWork.Add(id) } // A hook may be holding a database.
	a.Agent.Pods, a.Agent.OnAlarm, a.Agent.OnCancel = a.listPods, a.announce, a.awaitCancellation
	spec := a.report.last.Spec
	if a.core, err = a.open(ctx); err != nil {
		return err
	}
	a.withhold(spec)
	a.poolWork, a.statusWork, a.wipeWork, a.volumeWork = kube.NewQueue("pools"), kube.NewQueue("status"), kube.NewQueue("wipes"), kube.NewQueue("volume")
	a.transfers, a.standbys = newTransfers(a), newStandbys(a)
	a.volumes = a.Client.Volumes.Where(v1alpha1.VolumeNodeField, id).Cache(kube.CacheOptions[*v1alpha1.Volume]{Index: groupOf, OnChange: a.volumeChanged})
	ctx, stop := context.WithCancel(ctx)
	a.events = a.Client.Recorder(ctx, corev1.EventSource{Component: v1alpha1.CSIDriverName, Host: a.NodeName})
	a.tasks.Go(func() { a.serve(ctx) })
	a.tasks.Go(func() { a.followPods(ctx) })
	err = a.core.Run(ctx)
	stop()
	a.tasks.Wait()
	for _, queue := range []kube.Queue{a.poolWork, a.statusWork, a.wipeWork, a.volumeWork, a.transfers.work, a.transfers.news, a.standbys.work, a.standbys.chores} {
		queue.ShutDown()
	}
	a.report.signOff(ctx, a.log)
	return errors.Join(err, a.core.Close())
}

func (a *adapter) serve(ctx context.Context) {
	id := a.Agent.NodeID
	a.nodes = a.Client.Nodes.Where(metav1.ObjectNameField, a.NodeName).Cache(kube.CacheOptions[*corev1.Node]{
		Trim: trimNode, OnChange: a.nodeChanged,
	})
	a.pools = a.Client.Pools.Cache(kube.CacheOptions[*v1alpha1.Pool]{OnChange: func(_, _ *v1alpha1.Pool) { a.poolWork.Add(id) }})
	a.storage = a.Client.NodeStorages.Where(metav1.ObjectNameField, id).Cache(kube.CacheOptions[*v1alpha1.NodeStorage]{
		OnChange: func(old, current *v1alpha1.NodeStorage) {
			a.transfers.storageChanged(old, current)
			a.standbys.storageChanged(old, current)
			if current != nil {
				a.withhold(current.Spec)
				a.core.Backups.Steer(current.Spec.Backups)
			}
			a.statusWork.AddAfter(id, statusDelay)
			a.wipeWork.Add(id)
		},
	})
	if kube.Follow(ctx, &a.tasks, a.nodes, a.pools, a.storage, a.volumes) != nil {
		return
	}
	// The Pools come first: after a lost ledger, they lead to the volumes.
	if kube.Persist(ctx, a.log, func() error { return a.applyPools(ctx, id) }) != nil {
		return
	}
	a.tasks.Go(func() { a.poolWork.Work(ctx, a.log, 1, a.applyPools) })
	a.tasks.Go(func() { a.statusWork.Work(ctx, a.log, 1, a.publish) })
	a.tasks.Go(func() {
		a.wipeWork.Work(ctx, a.log, 1, func(ctx context.Context, id string) error {
			return errors.Join(a.startWipes(ctx, id), a.answerDrains(ctx, id))
		})
	})
	a.tasks.Go(func() { a.volumeWork.Work(ctx, a.log, volumeWorkers, a.reconcile) })
	a.tasks.Go(func() { a.transfers.run(ctx) })
	a.tasks.Go(func() { a.standbys.run(ctx) })
	a.tasks.Go(func() { a.watchVolumes(ctx) })
	a.tasks.Go(func() { a.watchFindings(ctx) })
	a.tasks.Go(func() { a.watchJobs(ctx) })
	devices := resourceslice.Publisher{
		Client: a.Client, NodeName: a.NodeName, Devices: a.core.DRA.Published, Follow: a.core.DRA.Follow, Log: a.log,
		Node: func() *corev1.Node { return a.nodes.Get(a.NodeName) },
	}
	a.tasks.Go(func() { devices.Run(ctx) })
	if a.Namespace != "" {
		// Only the controller watches Leases, so a heartbeat wakes no scheduler.
		a.Client.Beat(ctx, a.log, kube.Heartbeat{
			Namespace: a.Namespace, Name: nodecapacity.LeaseName(a.NodeName), NodeName: a.NodeName,
			Lasts: a.Silence, Every: a.Silence / beatsPerSilence, Nodes: a.nodes,
		})
	}
}

// beatsPerSilence lets two heartbeats go missing before the node counts as silent.
const beatsPerSilence = 3

// Package member is a node's side of an API server: it registers the node, follows
// its pods and what they refer to, and reports back. It keeps a copy of what the
// pods need, to run on while the server is away. It never starts or stops a pod.
package member

import (
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/record"

	"berth.io/berth/internal/base/keylock"
	"berth.io/berth/internal/kube"
	"berth.io/berth/kubelet/internal/csiclient"
)

const (
	// serverTimeout is how long the server gets to answer before a copy stands in.
	serverTimeout = 5 * time.Second
	// noCopyTimeout is how long it gets when there is no copy.
	noCopyTimeout = time.Minute
	statusWorkers = 4
)

// Config is what a Member works with.
type Config struct {
	Client *kube.Client
	Name   string
	// Labels are put on the Node whenever it is registered.
	Labels map[string]string
	// Taints are put only on a new Node, since a node may not change its own.
	Taints []corev1.Taint
	// Dir holds the copies.
	Dir string
	Log *slog.Logger
}

// Kubelet is what a Member reports on, and tells of changes.
type Kubelet interface {
	// NodeStatus returns the status as it is now, without the conditions' times.
	NodeStatus(context.Context) corev1.NodeStatus
	Drivers(context.Context) ([]csiclient.Info, error)
	// VolumesInUse lists the attached volumes that must not be detached, and says whether that is certainly all.
	VolumesInUse() (names []corev1.UniqueVolumeName, complete bool)
	SetPodCIDRs(ctx context.Context, cidrs []string) error
	// SetPods gives all the node's pods. One that has not changed is the same pointer.
	SetPods([]*corev1.Pod)
	// HandlePodReconcile says that an object which these pods use has changed.
	HandlePodReconcile([]*corev1.Pod)
}

// Member is the kubelet's Cluster.
type Member struct {
	Config
	copies  *copies
	kubelet Kubelet
	life    context.Context
	tasks   sync.WaitGroup
	// awayUntil is when, in Unix nanoseconds, a read next tries a server that has failed.
	awayUntil atomic.Int64
	// onCopies says that the kubelet has its pods from the copies, which may lack some.
	onCopies atomic.Bool

	nodes      *kube.Cache[*corev1.Node]
	pods       *kube.Cache[*corev1.Pod]
	nodeWork   kube.Queue
	statusWork kube.Queue
	changed    chan struct{}
	events     record.EventRecorder
	stopEvents context.CancelFunc
	// drivers are the CSI drivers that have registered since the start, and podCIDRs
	// what the runtime has been told. Only nodeWork touches them.
	drivers  map[string]bool
	podCIDRs []string

	reporting keylock.Locks[string]
	// saving keeps an older version of a pod from being copied over a newer.
	saving sync.Mutex

	mu      sync.Mutex
	entries map[types.UID]*entry
	static  []*corev1.Pod
	watches map[reference]*watch
}

// New returns a Member, which Close must follow. It makes no call.
func New(r *Registration) *Member {
	recording, stopEvents := context.WithCancel(context.Background())
	m := &Member{
		Config: r.config, copies: r.copies, nodeWork: kube.NewQueue("node"), statusWork: kube.NewQueue("pod"),
		changed: make(chan struct{}, 1), stopEvents: stopEvents,
		events:  r.config.Client.Recorder(recording, corev1.EventSource{Component: "kubelet", Host: r.config.Name}),
		drivers: map[string]bool{}, entries: map[types.UID]*entry{}, watches: map[reference]*watch{},
	}
	if r.away {
		m.noteAway()
	}
	m.nodeWork.Add(driversKey)
	m.nodes = m.Client.Nodes.Where(metav1.ObjectNameField, m.Name).Cache(kube.CacheOptions[*corev1.Node]{
		OnChange: func(old, current *corev1.Node) {
			m.nodeWork.Add(nodeKey)
			m.wakeForAttachments(old, current)
		},
	})
	m.pods = m.Client.Pods.Where("spec.nodeName", m.Name).Cache(kube.CacheOptions[*corev1.Pod]{
		OnChange: func(old, current *corev1.Pod) {
			m.statusWork.Add(kube.Key(kube.Either(old, current)))
			m.podsChanged()
		},
	})
	return m
}

// Run follows the cluster and reports on k until ctx ends, and then makes a last
// report. It begins when ready is closed, by which time SetStatic has had its say.
func (m *Member) Run(ctx context.Context, k Kubelet, ready <-chan struct{}) {
	select {
	case <-ready:
	case <-ctx.Done():
		return
	}
	m.life, m.kubelet = ctx, k
	listed := make(chan struct{})
	m.tasks.Go(func() {
		if kube.Follow(ctx, &m.tasks, m.nodes, m.pods) != nil {
			return
		}
		close(listed)
		m.tasks.Go(func() { m.nodeWork.Work(ctx, m.Log, 1, m.syncNode) })
		m.tasks.Go(func() { m.statusWork.Work(ctx, m.Log, statusWorkers, m.syncPod) })
		m.Client.Beat(ctx, m.Log, kube.Heartbeat{
			Namespace: corev1.NamespaceNodeLease, Name: m.Name, NodeName: m.Name, Lasts: 4 * heartbeat, Every: heartbeat, Nodes: m.nodes,
		})
	})
	m.feed(ctx, listed)
	m.tasks.Wait()
	m.finalReport(context.WithoutCancel(ctx))
}

// Close follows Run, or stands for it.
func (m *Member) Close() {
	m.stopEvents()
	m.nodeWork.ShutDown()
	m.statusWork.ShutDown()
}

// finalReport is the one chance of the reports that a stopping node made last.
func (m *Member) finalReport(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, serverTimeout)
	defer cancel()
	if m.nodes.Get(m.Name) == nil {
		return
	}
	_, err := m.reportNodeAfresh(ctx)
	var pods []*corev1.Pod
	if err == nil {
		pods, err = m.Client.Pods.Where("spec.nodeName", m.Name).List(ctx)
	}
	for _, pod := range pods {
		if failure := m.reportPod(ctx, pod); failure != nil {
			err = failure
		}
	}
	if err != nil {
		m.Log.Warn("cannot make the last report", "error", err)
	}
}

func (m *Member) away() bool { return time.Now().UnixNano() < m.awayUntil.Load() }

func (m *Member) noteAway() { m.awayUntil.Store(time.Now().Add(heartbeat).UnixNano()) }

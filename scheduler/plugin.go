package scheduler

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	corelisters "k8s.io/client-go/listers/core/v1"
	"k8s.io/dynamic-resource-allocation/resourceclaim"
	"k8s.io/klog/v2"
	"k8s.io/kube-scheduler/framework"

	"berth.io/berth/internal/model/placement"
)

// Name is the plugin's name in a scheduler's configuration.
const Name = "Berth"

// readTimeout bounds how long Unreserve waits for the API server.
const readTimeout = 10 * time.Second

// Plugin adapts a Scheduler to kube-scheduler. It works beside VolumeBinding,
// which has the claims provisioned on the node that is chosen.
type Plugin struct {
	scheduler *Scheduler
	strategy  strategy
	feed      *feed
	handle    framework.Handle
	pods      corelisters.PodLister
	log       klog.Logger
	memo      memo
}

var _ interface {
	framework.PreFilterPlugin
	framework.FilterPlugin
	framework.PreScorePlugin
	framework.ScorePlugin
	framework.ReservePlugin
	framework.PermitPlugin
	framework.EnqueueExtensions
	framework.SignPlugin
} = (*Plugin)(nil)

// New is the plugin's factory. Its one argument is "strategy", Spread or Pack.
// The profiles of one scheduler share a Book.
func New(ctx context.Context, arguments runtime.Object, handle framework.Handle) (framework.Plugin, error) {
	parsed, err := parseArgs(arguments)
	if err != nil {
		return nil, fmt.Errorf("the args of %s: %w", Name, err)
	}
	factory := handle.SharedInformerFactory()
	feed, err := follow(factory, handle.KubeConfig())
	if err != nil {
		return nil, err
	}
	return &Plugin{
		scheduler: NewScheduler(feed.book), strategy: parsed.Strategy, feed: feed, handle: handle,
		pods: factory.Core().V1().Pods().Lister(), log: klog.FromContext(ctx),
	}, nil
}

// Name returns [Name].
func (*Plugin) Name() string { return Name }

// PreFilter works out what the pod needs, and skips one that needs nothing.
func (p *Plugin) PreFilter(ctx context.Context, state framework.CycleState, pod *corev1.Pod, _ []framework.NodeInfo) (*framework.PreFilterResult, *framework.Status) {
	// A pod that has a node is here only to be resized.
	if pod.Spec.NodeName != "" || !usesStorage(pod) {
		return nil, framework.NewStatus(framework.Skip)
	}
	if err := p.feed.await(ctx); err != nil {
		return nil, framework.AsStatus(err)
	}
	needs, err := p.feed.book.await(pod, p.wake)
	// The book may have seen the pod go just before it began to wait.
	if now, _ := p.pods.Pods(pod.Namespace).Get(pod.Name); now == nil || now.UID != pod.UID {
		p.feed.book.Forget(pod)
	}
	if err != nil {
		return nil, framework.NewStatus(framework.UnschedulableAndUnresolvable, err.Error())
	}
	if len(needs.Existing) == 0 && needs.Unbound.empty() {
		return nil, framework.NewStatus(framework.Skip)
	}
	c := &cycle{needs, state}
	state.Write(Name, c)
	p.memo.latest.Store(c)
	return nil, nil
}

// Filter refuses a node with placement's reason. It makes no API call and takes no lock.
func (p *Plugin) Filter(_ context.Context, state framework.CycleState, _ *corev1.Pod, node framework.NodeInfo) *framework.Status {
	c := p.memo.cycleOf(state)
	if c == nil {
		return framework.AsStatus(errors.New("the plugin " + Name + " must be enabled at preFilter too"))
	}
	err := p.scheduler.Filter(c.Needs, node.Node())
	if err == nil {
		p.memo.note(node, p.scheduler.score(c.Needs, node.Node(), p.strategy))
		return nil
	}
	// Preempting a pod frees its disks by limit, but never its volumes.
	if misfit, ok := errors.AsType[*placement.Misfit](err); ok && misfit.MissingDisks > 0 && misfit.MissingBytes == 0 {
		return framework.NewStatus(framework.Unschedulable, err.Error())
	}
	return framework.NewStatus(framework.UnschedulableAndUnresolvable, err.Error())
}

// PreScore skips a pod that needs no space.
func (*Plugin) PreScore(_ context.Context, state framework.CycleState, _ *corev1.Pod, _ []framework.NodeInfo) *framework.Status {
	if c := cycleOf(state); c == nil || c.Unbound.empty() {
		return framework.NewStatus(framework.Skip)
	}
	return nil
}

// Score rates a node by the configured strategy.
func (p *Plugin) Score(_ context.Context, state framework.CycleState, _ *corev1.Pod, node framework.NodeInfo) (int64, *framework.Status) {
	if score, found := p.memo.score(node); found {
		return score, nil
	}
	if c := cycleOf(state); c != nil {
		return int64(p.scheduler.score(c.Needs, node.Node(), p.strategy)), nil
	}
	return 0, nil
}

// ScoreExtensions returns nil, since scores need no normalizing.
func (*Plugin) ScoreExtensions() framework.ScoreExtensions { return nil }

// Reserve reserves capacity for the pod.
func (p *Plugin) Reserve(_ context.Context, state framework.CycleState, _ *corev1.Pod, nodeName string) *framework.Status {
	if c := cycleOf(state); c != nil {
		// The space has just gone. An error, unlike a rejection, has the other nodes tried again.
		return framework.AsStatus(p.scheduler.Reserve(c.Needs, nodeName))
	}
	return nil
}

// Permit has a pod tried again if Kubernetes' DRA plugin chose it a disk that
// another door holds. That choice is known only once every plugin has reserved.
func (p *Plugin) Permit(_ context.Context, state framework.CycleState, pod *corev1.Pod, _ string) (*framework.Status, time.Duration) {
	if cycleOf(state) == nil || len(pod.Spec.ResourceClaims) == 0 || p.handle.SharedDRAManager() == nil {
		return nil, 0
	}
	claims := p.handle.SharedDRAManager().ResourceClaims()
	for name := range resourceclaim.PodClaims(pod) {
		claim, err := claims.Get(pod.Namespace, name)
		if err == nil {
			err = p.feed.book.checkAllocation(claims.GetPendingAllocation(claim.UID))
		}
		if err != nil {
			return framework.AsStatus(err), 0
		}
	}
	return nil, 0
}

// Unreserve gives the space back, but for claims that are already being provisioned.
func (p *Plugin) Unreserve(ctx context.Context, state framework.CycleState, _ *corev1.Pod, nodeName string) {
	c := cycleOf(state)
	if c == nil {
		return
	}
	// VolumeBinding may have written the node to a claim, and the watch not shown it yet.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), readTimeout)
	defer cancel()
	for _, key := range p.feed.book.heldBy(c.Unbound) {
		if claim, err := p.handle.ClientSet().CoreV1().PersistentVolumeClaims(key.Namespace).Get(ctx, key.Name, metav1.GetOptions{}); err == nil {
			p.feed.book.catchUp(claim)
		} else {
			p.log.V(2).Info("Releasing a claim that could not be read", "claim", key, "err", err)
		}
	}
	p.scheduler.Unreserve(c.Needs, nodeName)
}

// cycle is a pod's Needs in its CycleState.
type cycle struct {
	Needs
	// state is the one that PreFilter was given, and nil in a clone.
	state framework.CycleState
}

func (c *cycle) Clone() framework.StateData { return &cycle{Needs: c.Needs} }

// cycleOf returns nil for a pod that wants nothing of berth.
func cycleOf(state framework.CycleState) *cycle {
	data, _ := state.Read(Name)
	c, _ := data.(*cycle)
	return c
}

// memo spares the calls that are made for each node their lookups, which cost
// more than the placement does. A profile schedules one pod at a time.
type memo struct {
	latest atomic.Pointer[cycle]
	// scores has what Filter found while the node's capacity was in the CPU's cache,
	// under the generation of its NodeInfo, which no two nodes share.
	scores [8192]atomic.Int64
}

const scoreBits = 8

func (m *memo) cycleOf(state framework.CycleState) *cycle {
	if c := m.latest.Load(); c != nil && c.state == state {
		return c
	}
	return cycleOf(state)
}

func (m *memo) slot(generation int64) *atomic.Int64 {
	return &m.scores[uint64(generation)%uint64(len(m.scores))]
}

func (m *memo) note(node framework.NodeInfo, score int) {
	generation := node.GetGeneration()
	m.slot(generation).Store(generation<<scoreBits | int64(score))
}

// score finds nothing if another node has taken the slot.
func (m *memo) score(node framework.NodeInfo) (score int64, found bool) {
	generation := node.GetGeneration()
	noted := m.slot(generation).Load()
	return noted & (1<<scoreBits - 1), generation != 0 && noted>>scoreBits == generation
}

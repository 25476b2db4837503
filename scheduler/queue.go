package scheduler

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	"k8s.io/kube-scheduler/framework"

	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
)

// EventsToRegister asks for a refused pod to be tried on a new or changed node
// that has space for it. When space appears on a node, or a claim changes, the
// book activates the pods that this helps: a hint could run before the book had
// seen the event, and a reservation that ends is no event at all.
func (p *Plugin) EventsToRegister(context.Context) ([]framework.ClusterEventWithHint, error) {
	return []framework.ClusterEventWithHint{{
		Event:          framework.ClusterEvent{Resource: framework.Node, ActionType: framework.Add | framework.UpdateNodeLabel | framework.UpdateNodeTaint},
		QueueingHintFn: p.hintNode,
	}}, nil
}

func (p *Plugin) hintNode(_ klog.Logger, pod *corev1.Pod, _, changed any) (framework.QueueingHint, error) {
	node, ok := changed.(*corev1.Node)
	if !ok {
		return framework.Queue, nil
	}
	if needs, err := p.feed.book.Needs(pod); err == nil && p.scheduler.Filter(needs, node) == nil {
		return framework.Queue, nil
	}
	return framework.QueueSkip, nil
}

func (p *Plugin) wake(pod *corev1.Pod) {
	p.handle.Activate(p.log, map[string]*corev1.Pod{string(pod.UID): pod})
}

// PreFilterExtensions lets preemption count the disks by limit that its victims free.
func (*Plugin) PreFilterExtensions() framework.PreFilterExtensions { return preemption{} }

type preemption struct{}

func (preemption) AddPod(_ context.Context, state framework.CycleState, _ *corev1.Pod, other framework.PodInfo, _ framework.NodeInfo) *framework.Status {
	if c := cycleOf(state); c != nil {
		c.Unbound = c.Unbound.freeing(other.GetPod(), -1)
	}
	return nil
}

func (preemption) RemovePod(_ context.Context, state framework.CycleState, _ *corev1.Pod, other framework.PodInfo, _ framework.NodeInfo) *framework.Status {
	if c := cycleOf(state); c != nil {
		c.Unbound = c.Unbound.freeing(other.GetPod(), 1)
	}
	return nil
}

// SignPod leaves the scheduler free to reuse its results for pods that have no storage.
func (*Plugin) SignPod(_ context.Context, pod *corev1.Pod) ([]framework.SignFragment, *framework.Status) {
	if usesStorage(pod) {
		return nil, framework.NewStatus(framework.Unschedulable, "the space for a pod's storage changes with each pod")
	}
	return nil, nil
}

func usesStorage(pod *corev1.Pod) bool {
	return len(podspec.ClaimNames(pod)) > 0 || len(placement.DisksByLimit(pod)) > 0 || len(pod.Spec.ResourceClaims) > 0
}

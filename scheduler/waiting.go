package scheduler

import (
	"context"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/klog/v2"
	"k8s.io/kube-scheduler/framework"

	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
)

// waiter is a pod that has been looked at, and has no node yet. It never changes.
type waiter struct {
	pod *corev1.Pod
	// needs has no Unbound if a claim is the obstacle.
	needs Needs
	wake  func(*corev1.Pod)
}

// waitingPods finds the pods that a change to the book may have made schedulable.
type waitingPods struct {
	pods    map[types.UID]*waiter
	byClaim map[types.NamespacedName]sets.Set[*waiter]
	due     alarms
}

// alarms is the waking that is left to do once the book is unlocked.
type alarms struct {
	certain []*waiter
	// candidates wake if one of the growths lets them fit.
	candidates []*waiter
	growths    []growth
}

type growth struct {
	node     string
	old, now *view
}

func newWaitingPods() waitingPods {
	return waitingPods{pods: map[types.UID]*waiter{}, byClaim: map[types.NamespacedName]sets.Set[*waiter]{}}
}

// await is Needs, and calls wake whenever a later change may let the pod fit,
// until it is reserved, assigned or forgotten.
func (b *Book) await(pod *corev1.Pod, wake func(*corev1.Pod)) (Needs, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	needs, err := b.needs(pod)
	b.waiting.leave(pod.UID)
	if err != nil || !needs.Unbound.empty() {
		b.waiting.enter(&waiter{pod, needs, wake})
	}
	return needs, err
}

func (r *waitingPods) enter(w *waiter) {
	r.pods[w.pod.UID] = w
	for _, name := range podspec.ClaimNames(w.pod) {
		key := types.NamespacedName{Namespace: w.pod.Namespace, Name: name}
		if r.byClaim[key] == nil {
			r.byClaim[key] = sets.New[*waiter]()
		}
		r.byClaim[key].Insert(w)
	}
}

func (r *waitingPods) leave(pod types.UID) {
	w := r.pods[pod]
	if w == nil {
		return
	}
	delete(r.pods, pod)
	for _, name := range podspec.ClaimNames(w.pod) {
		key := types.NamespacedName{Namespace: w.pod.Namespace, Name: name}
		if len(r.byClaim[key].Delete(w)) == 0 {
			delete(r.byClaim, key)
		}
	}
}

func (r *waitingPods) claimChanged(key types.NamespacedName) {
	r.due.certain = slices.AppendSeq(r.due.certain, maps.Keys(r.byClaim[key]))
}

func (r *waitingPods) capacityChanged(node string, old, now *view) {
	if len(r.pods) > 0 && !now.within(old) {
		r.due.growths = append(r.due.growths, growth{node, old, now})
	}
}

func (r *waitingPods) take() alarms {
	due := r.due
	if r.due = (alarms{}); len(due.growths) > 0 {
		due.candidates = slices.Collect(maps.Values(r.pods))
	}
	return due
}

func (a alarms) ring() {
	for _, w := range a.certain {
		w.wake(w.pod)
	}
	for _, w := range a.candidates {
		if slices.ContainsFunc(a.growths, func(g growth) bool { return w.fits(g.node, g.now) && !w.fits(g.node, g.old) }) {
			w.wake(w.pod)
		}
	}
}

func (w *waiter) fits(node string, v *view) bool {
	if w.needs.Unbound == nil {
		return false
	}
	for i := range w.needs.Unbound.parts {
		if _, err := w.needs.Unbound.parts[i].fit(node, v); err != nil {
			return false
		}
	}
	return true
}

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

package standalone

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/standalone/workload"
	"berth.io/berth/kubelet"
)

const (
	source = "standalone"
	// resync also notices space that a filesystem has gained.
	resync = 30 * time.Second
	retry  = 2 * time.Second
	// pausePerObject lets changes collect after a pass, and is some tens of times what that spends on one
	// object. So a burst of changes costs in proportion to its length, however many objects there are.
	pausePerObject = 200 * time.Microsecond
)

// keepReconciling reconciles whenever the store, the space or the node's pods change, or a copy ends.
func (n *Node) keepReconciling(ctx context.Context) {
	for ctx.Err() == nil {
		objects, outdated := n.store.Watch()
		_, left := n.cluster.departures()
		n.changing.Lock()
		due := n.reconcile(ctx)
		n.changing.Unlock()
		_ = async.Sleep(ctx, time.Duration(objects.Len())*pausePerObject) // The select sees ctx end.
		select {
		case <-ctx.Done():
		case <-outdated:
		case <-left:
		case <-n.woken:
		case <-time.After(time.Until(due)):
		}
	}
	// A frozen source would keep its pod from stopping.
	n.changing.Lock()
	defer n.changing.Unlock()
	if err := n.endCopies(ctx); err != nil {
		n.log.Error("cannot undo the unfinished copies", "error", err)
	}
}

func (n *Node) wake() { async.Wake(n.woken) }

// reconcile does the cluster's part once, and returns when it is next due.
// It needs n.changing.
func (n *Node) reconcile(ctx context.Context) time.Time {
	began := time.Now()
	due, err := n.expandWorkloads()
	err = errors.Join(err, n.saveJobs())
	if n.stalled != nil {
		return due
	}
	err = errors.Join(err, n.setPools(ctx, n.store.Snapshot()), n.endCopies(ctx), n.updateServices(ctx), n.growClaims(ctx), n.eraseSnapshots(ctx), n.settleCopies(ctx),
		n.reportGroups(), n.runSnapshotPolicies(ctx, time.Now(), &due),
		n.releaseResourceClaims(), n.reallocateLostDisks(ctx), n.schedule(ctx), n.allocateImmediateClaims(ctx), n.eraseClaims(ctx), n.bindImmediateClaims(ctx))
	if err == nil || ctx.Err() != nil {
		n.lastTrouble = ""
		return n.failures.nextRetry(began, due)
	}
	if err.Error() != n.lastTrouble {
		n.lastTrouble = err.Error()
		n.log.Error("cannot carry out the manifests", "error", err)
	}
	return time.Now().Add(retry)
}

func (n *Node) setPools(ctx context.Context, objects store.Objects) error {
	pools := n.pools(objects)
	if n.inForce != nil && equality.Semantic.DeepEqual(pools, n.inForce) {
		return nil
	}
	if err := n.agent.SetPools(ctx, pools); err != nil {
		return err
	}
	n.inForce = pools
	return nil
}

// expandWorkloads gives each workload its pods and claims, and deletes the pods
// that no workload wants.
func (n *Node) expandWorkloads() (due time.Time, err error) {
	now := time.Now()
	due = now.Add(resync)
	err = n.store.Edit(func(objects store.Objects) {
		owned := map[types.UID][]*corev1.Pod{}
		for _, pod := range store.List[*corev1.Pod](objects) {
			if owner := metav1.GetControllerOfNoCopy(pod); owner != nil && (!isOrphan(pod) || hasOwner(pod, objects)) {
				if isOrphan(pod) {
					pod = pod.DeepCopy()
					pod.Finalizers = nil
				}
				owned[owner.UID] = append(owned[owner.UID], pod)
				objects.Delete(manifest.KeyOf(pod))
			}
		}
		for _, object := range objects.OfKinds(workload.Kinds()...) {
			plan := workload.Next(object, owned[object.GetUID()], now)
			adopt(objects, plan)
			if !plan.Recheck.IsZero() && plan.Recheck.Before(due) {
				due = plan.Recheck
			}
		}
		for _, pod := range store.List[*corev1.Pod](objects) {
			if !podspec.Ended(pod) {
				adopt(objects, workload.Plan{Claims: workload.EphemeralClaims(pod)})
			}
		}
	})
	return due, err
}

func adopt(objects store.Objects, plan workload.Plan) {
	if plan.Job != nil {
		objects.Put(plan.Job)
	}
	for _, pod := range plan.Pods {
		if pod.UID == "" {
			stamp(pod)
		}
		objects.Put(pod)
	}
	for _, claim := range plan.Claims {
		if objects.At(manifest.KeyOf(claim)) == nil {
			objects.Put(stamp(claim))
		}
	}
}

// schedule gives the kubelet every pod that suits the machine and has its claims.
func (n *Node) schedule(ctx context.Context) error {
	objects := n.store.Snapshot()
	next := map[types.UID]*corev1.Pod{}
	var pods []*corev1.Pod
	var err error
	for _, pod := range store.List[*corev1.Pod](objects) {
		given, known := n.given[pod.UID]
		switch {
		case podspec.Ended(pod):
		case known || n.hasBegun(pod.UID):
			if why := n.provide(ctx, pod, true); why != nil {
				err = errors.Join(err, fmt.Errorf("pod %s: %w", pod.Name, why))
			}
		default:
			if why := n.place(ctx, pod); why != nil {
				err = errors.Join(err, n.markUnschedulable(pod, why))
				continue
			}
		}
		if !known || given.Generation != pod.Generation {
			given, _ = withRuntimeClass(pod, objects) // One that has begun keeps running without its class.
			given = withExtendedClaim(withClaimNames(offBridge(given)), n.store.Snapshot())
		}
		next[pod.UID], pods = given, append(pods, given)
	}
	if n.given == nil || !maps.Equal(next, n.given) {
		for uid, pod := range n.given {
			if next[uid] == nil {
				n.cluster.leave(pod)
			}
		}
		n.given = next
		n.tell(kubelet.SET, pods)
	}
	// Changes to these must reach running pods' files, and a pause their workers.
	if mountable := objects.OfKinds("ConfigMap", "Secret"); n.cluster.pauses.news() || !slices.Equal(mountable, n.mountable) {
		n.mountable = mountable
		n.tell(kubelet.RECONCILE, pods)
	}
	return err
}

// hasBegun says whether the kubelet had a pod before this start. Leaving it out now,
// as after a change of the node's labels, would erase its emptyDirs and disks.
func (n *Node) hasBegun(pod types.UID) bool {
	return files.Exists(n.KubeletDir(), "pods", string(pod))
}

func (n *Node) tell(op kubelet.PodOperation, pods []*corev1.Pod) {
	select {
	case n.updates <- kubelet.PodUpdate{Op: op, Pods: pods, Source: source}:
	case <-n.kubeletGone:
	}
}

func (n *Node) markUnschedulable(pod *corev1.Pod, why error) error {
	if pod.Status.Reason == corev1.PodReasonUnschedulable && pod.Status.Message == why.Error() {
		return nil
	}
	n.cluster.RecordEvent(pod, corev1.EventTypeWarning, "FailedScheduling", why.Error())
	return n.store.Note(func(objects store.Objects) {
		setStatus(objects, pod, corev1.PodStatus{
			Phase: corev1.PodPending, Reason: corev1.PodReasonUnschedulable, Message: why.Error(),
			Conditions: []corev1.PodCondition{{
				Type: corev1.PodScheduled, Status: corev1.ConditionFalse, LastTransitionTime: metav1.Now(),
				Reason: corev1.PodReasonUnschedulable, Message: why.Error(),
			}},
		})
	})
}

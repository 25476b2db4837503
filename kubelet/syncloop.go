package kubelet

import (
	"context"
	"sort"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/logonce"
)

const (
	cleanupEvery = time.Minute
	cleanupRetry = time.Second
)

// PodOperation says what a PodUpdate does with its pods.
type PodOperation int32

// The operations. None touches a pod that another source has given.
const (
	// SET makes these all the pods of the source.
	SET PodOperation = iota
	// ADD gives new pods.
	ADD
	// DELETE stops pods gracefully. Each may carry a deletion grace period.
	DELETE
	// REMOVE says that pods are gone from the source.
	REMOVE
	// UPDATE replaces pods.
	UPDATE
	// RECONCILE says that pods, or objects which they use, need another look.
	RECONCILE
	// RESTORE gives pods that ran before the kubelet started.
	RESTORE
)

// PodUpdate is a change to the pods of one source. Pods are told apart by UID,
// have Kubernetes' defaults, and must not be changed once sent.
type PodUpdate struct {
	Pods   []*corev1.Pod
	Op     PodOperation
	Source string
}

// SyncHandler acts on what SyncLoop receives. Calls come one at a time.
type SyncHandler interface {
	// HandlePodAdditions gets pods that are new to the loop, the oldest first.
	HandlePodAdditions(pods []*corev1.Pod)
	// HandlePodUpdates gets new versions of known pods.
	HandlePodUpdates(pods []*corev1.Pod)
	// HandlePodRemoves gets pods that are to stop and go.
	HandlePodRemoves(pods []*corev1.Pod)
	// HandlePodReconcile gets known pods that need another look.
	HandlePodReconcile(pods []*corev1.Pod)
	// HandlePodSyncs gets every known pod, periodically.
	HandlePodSyncs(pods []*corev1.Pod)
	// HandlePodCleanups removes what belongs to no known pod. It is first called
	// after a SET, and then periodically.
	HandlePodCleanups(ctx context.Context) error
}

// PodsByCreationTime sorts pods, the oldest first.
type PodsByCreationTime []*corev1.Pod

func (p PodsByCreationTime) Len() int      { return len(p) }
func (p PodsByCreationTime) Swap(i, j int) { p[i], p[j] = p[j], p[i] }
func (p PodsByCreationTime) Less(i, j int) bool {
	return p[i].CreationTimestamp.Before(&p[j].CreationTimestamp)
}

// SyncLoop hands updates to handler until ctx ends or updates is closed.
func (k *Kubelet) SyncLoop(ctx context.Context, updates <-chan PodUpdate, handler SyncHandler) {
	known := sources{}
	var cleanup <-chan time.Time
	var failures logonce.Filter
	clean := func() {
		err := handler.HandlePodCleanups(ctx)
		if cleanup = time.After(cleanupEvery); err != nil && ctx.Err() == nil {
			cleanup = time.After(cleanupRetry)
		}
		if failures.Fresh(err) && ctx.Err() == nil {
			k.options.Logger.Warn("cannot look for the remains of old pods", "error", err)
		}
	}
	for {
		select {
		case <-ctx.Done():
			return
		case <-cleanup:
			handler.HandlePodSyncs(known.pods(func(origin) bool { return true }))
			clean()
		case update, open := <-updates:
			if !open {
				return
			}
			known.dispatch(update, handler)
			if update.Op == SET && cleanup == nil {
				clean()
			}
		}
	}
}

// sources remembers each pod as it was last given, and by whom.
type sources map[types.UID]origin

type origin struct {
	pod    *corev1.Pod
	source string
}

func (s sources) pods(match func(origin) bool) (pods []*corev1.Pod) {
	for _, o := range s {
		if match(o) {
			pods = append(pods, o.pod)
		}
	}
	return pods
}

func (s sources) dispatch(update PodUpdate, handler SyncHandler) {
	var added, updated, removed, reconciled []*corev1.Pod
	named := map[types.UID]bool{}
	for _, pod := range update.Pods {
		named[pod.UID] = true
		old, known := s[pod.UID]
		switch {
		case known && old.source != update.Source:
		case update.Op == DELETE || update.Op == REMOVE:
			// One that is no longer known may still be stopping, and can be hurried.
			removed = append(removed, pod)
		case update.Op == RECONCILE:
			if known {
				reconciled = append(reconciled, old.pod)
			}
		case !known:
			added, s[pod.UID] = append(added, pod), origin{pod, update.Source}
		case old.pod != pod:
			updated, s[pod.UID] = append(updated, pod), origin{pod, update.Source}
		}
	}
	if update.Op == SET {
		removed = s.pods(func(o origin) bool { return o.source == update.Source && !named[o.pod.UID] })
	}
	for _, pod := range removed {
		delete(s, pod.UID)
	}
	sort.Stable(PodsByCreationTime(added))
	handle := func(handle func([]*corev1.Pod), pods []*corev1.Pod) {
		if len(pods) > 0 {
			handle(pods)
		}
	}
	handle(handler.HandlePodRemoves, removed)
	handle(handler.HandlePodAdditions, added)
	handle(handler.HandlePodUpdates, updated)
	handle(handler.HandlePodReconcile, reconciled)
}

package standalone

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/standalone/routes"
)

const (
	// departurePatience is how long a deletion waits for a pod whose teardown keeps failing.
	departurePatience = 10 * time.Second
	departurePoll     = 250 * time.Millisecond
)

// blockages remembers, from the kubelet's events, what holds up each pod's teardown.
// A status cannot say: that of a pod which has ended is final, and a deleted pod has none.
type blockages struct {
	mu    sync.Mutex
	byPod map[types.UID]blockage
}

type blockage struct {
	reason, message string
	since           time.Time
}

func (b *blockages) note(uid types.UID, reason, message string) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if reason == podspec.ReasonUnblocked {
		delete(b.byPod, uid)
	}
	if !podspec.BlocksTeardown(reason) {
		return
	}
	now := blockage{reason, message, time.Now()}
	if last := b.byPod[uid]; last.reason == reason {
		now.since = last.since
	}
	if b.byPod == nil {
		b.byPod = map[types.UID]blockage{}
	}
	b.byPod[uid] = now
}

func (b *blockages) of(pod *corev1.Pod) (blockage, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	found, blocked := b.byPod[pod.UID]
	return found, blocked
}

// shown returns the state with each blockage as its pod's reason and message.
func (b *blockages) shown(state routes.NodeState) routes.NodeState {
	show := func(pod *corev1.Pod) *corev1.Pod {
		found, blocked := b.of(pod)
		if !blocked {
			return pod
		}
		shown := *pod
		shown.Status.Reason, shown.Status.Message = found.reason, found.message
		return &shown
	}
	for i, pod := range state.Leaving {
		state.Leaving[i] = show(pod)
	}
	for i, object := range state.Objects {
		if pod, ok := object.(*corev1.Pod); ok {
			state.Objects[i] = show(pod)
		}
	}
	return state
}

// awaitDeparture returns once the pods have left the node. It fails, and says why,
// once all that remain have been blocked for departurePatience, or at all if the node is told to hurry.
func (n *Node) awaitDeparture(ctx context.Context, going []*corev1.Pod) error {
	hurry, patience := n.config.Runtime.Hurry, departurePatience
	for began := time.Now(); ; {
		leaving, left := n.cluster.departures()
		leaving = slices.DeleteFunc(leaving, func(pod *corev1.Pod) bool { return !slices.Contains(going, pod) })
		var reasons []error
		for _, pod := range leaving {
			if b, blocked := n.cluster.blockages.of(pod); blocked && min(time.Since(b.since), time.Since(began)) >= patience {
				reasons = append(reasons, fmt.Errorf("pod %s is deleted, and stays Terminating until this has passed: %s", pod.Name, b.message))
			}
		}
		if len(reasons) == len(leaving) {
			return errors.Join(reasons...)
		}
		select {
		case <-left:
		case <-time.After(departurePoll):
		case <-hurry:
			n.Hurry()
			hurry, patience = nil, 0
		case <-n.kubeletGone:
			return errors.New("the node stopped before the pods had gone")
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

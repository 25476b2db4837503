package standalone

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/explain"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/standalone/store"
)

const (
	// departurePatience is how long a deletion waits for a pod whose teardown keeps failing.
	departurePatience = 10 * time.Second
	departurePoll     = 250 * time.Millisecond
)

// blockage is what holds up a pod's teardown, as the kubelet's events tell.
// A status cannot say: that of a pod which has ended is final, and a deleted pod has none.
type blockage struct {
	reason, message string
	since           time.Time
}

func (c *cluster) noteBlockage(uid types.UID, reason, message string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch last := c.blockages[uid]; {
	case reason == podspec.ReasonUnblocked:
		delete(c.blockages, uid)
	case !podspec.BlocksTeardown(reason):
	case reason == last.reason:
		c.blockages[uid] = blockage{reason, message, last.since}
	default:
		c.blockages[uid] = blockage{reason, message, time.Now()}
	}
}

func (c *cluster) blockageOf(pod *corev1.Pod) (blockage, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	found, blocked := c.blockages[pod.UID]
	return found, blocked
}

// withBlockage returns the pod with its blockage, if it has one, as its reason and message.
func (c *cluster) withBlockage(pod *corev1.Pod) *corev1.Pod {
	shown := *pod
	if found, blocked := c.blockageOf(pod); blocked {
		shown.Status.Reason, shown.Status.Message = found.reason, found.message
	}
	return &shown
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
			if b, blocked := n.cluster.blockageOf(pod); blocked && min(time.Since(b.since), time.Since(began)) >= patience {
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
			all, _ := n.cluster.departures()
			n.hurry(all, 0)
			hurry, patience = nil, 0
		case <-n.kubeletGone:
			return errors.New("the node stopped before the pods had gone")
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// Why explains a stored pod that the node has marked as unschedulable. It changes nothing.
func (m Machine) Why(ctx context.Context, pod *corev1.Pod, stored store.Objects) (explain.Report, error) {
	p, err := m.newPlacer(ctx, stored, stored)
	if err != nil {
		return explain.Report{}, err
	}
	here := explain.Machine{Name: m.Name, Capacity: p.capacity}
	for _, d := range p.view.Unselected() {
		if d.State == model.DiskUnselected {
			here.Idle = append(here.Idle, explain.Disk{Path: d.Path, SizeBytes: d.SizeBytes})
		}
	}
	// The node has met any fault in the request too, and its message tells of it.
	request, _ := p.podRequest(pod)
	return here.Refused(pod.Name, pod.Status.Message, request), nil
}

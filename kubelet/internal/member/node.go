package member

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
)

const (
	// heartbeat is how often the Lease is renewed and the node's status looked at.
	heartbeat = 10 * time.Second
	// statusLasts is how long a status that has not changed goes unwritten.
	statusLasts = 5 * time.Minute

	// The keys of nodeWork.
	nodeKey    = "Node"
	driversKey = "CSINode"
)

var errNodeDeleted = errors.New("the Node has been deleted; restart berth to register it again")

// NodeChanged says that the status or the drivers may have changed. It never blocks.
func (m *Member) NodeChanged() {
	m.nodeWork.Add(nodeKey)
	m.nodeWork.Add(driversKey)
}

func (m *Member) syncNode(ctx context.Context, key string) error {
	node := m.nodes.Get(m.Name)
	switch {
	case node == nil:
		return errNodeDeleted
	case key == driversKey:
		return m.reportDrivers(ctx, node)
	}
	m.nodeWork.AddAfter(nodeKey, heartbeat)
	m.copies.warn(put(m.copies, reference{nodeKind, "", m.Name}, fmt.Sprint(node.UID, node.Labels, node.Spec.PodCIDRs, node.Status.Addresses), node))
	if !slices.Equal(m.podCIDRs, node.Spec.PodCIDRs) && m.kubelet.SetPodCIDRs(ctx, node.Spec.PodCIDRs) == nil {
		m.podCIDRs = node.Spec.PodCIDRs
	}
	_, err := m.reportNode(ctx, func() (*corev1.Node, error) { return node, nil })
	return err
}

// reportNode brings the status of the Node that read returns up to date, and returns the Node as it is then.
// Reports take turns, so that none which was worked out earlier can take a volume off the list of those in use.
func (m *Member) reportNode(ctx context.Context, read func() (*corev1.Node, error)) (*corev1.Node, error) {
	unlock, err := m.reporting.Lock(ctx, nodeKey)
	if err != nil {
		return nil, err
	}
	defer unlock()
	node, err := read()
	if err != nil {
		return nil, err
	}
	next, now := *node, metav1.Now()
	fresh := m.kubelet.NodeStatus(ctx)
	next.Status = merged(*node.Status.DeepCopy(), fresh, now)
	next.Status.VolumesInUse = m.volumesInUse(node.Status.VolumesInUse)
	recent := func(c corev1.NodeCondition) bool {
		return c.Type == corev1.NodeReady && now.Sub(c.LastHeartbeatTime.Time) < statusLasts
	}
	if ctx.Err() != nil || equality.Semantic.DeepEqual(next.Status, node.Status) && slices.ContainsFunc(node.Status.Conditions, recent) {
		return node, ctx.Err()
	}
	for _, c := range fresh.Conditions {
		next.Status.Conditions[conditionIndex(next.Status, c.Type)].LastHeartbeatTime = now
	}
	// The scheduler sends a pod that needs a feature only to a node that declares it. An
	// older server drops the list, so its absence is no reason to write.
	next.Status.DeclaredFeatures = []string{"RestartAllContainersOnContainerExits"}
	return m.Client.Nodes.UpdateStatus(ctx, &next)
}

// reportNodeAfresh is reportNode for the Node as the server has it now.
func (m *Member) reportNodeAfresh(ctx context.Context) (node *corev1.Node, err error) {
	err = retry.RetryOnConflict(retry.DefaultRetry, func() error {
		node, err = m.reportNode(ctx, func() (*corev1.Node, error) { return m.Client.Nodes.Get(ctx, m.Name) })
		return err
	})
	return node, err
}

func conditionIndex(status corev1.NodeStatus, kind corev1.NodeConditionType) int {
	return slices.IndexFunc(status.Conditions, func(c corev1.NodeCondition) bool { return c.Type == kind })
}

// NetworkClosed is the reason of the kubelet's own NetworkUnavailable condition, which is removed once it has passed.
const NetworkClosed = "PodNetworkClosed"

// merged keeps what others have written: their conditions and extended resources.
func merged(stored, fresh corev1.NodeStatus, now metav1.Time) corev1.NodeStatus {
	for name, amount := range stored.Capacity {
		if _, ours := fresh.Capacity[name]; !ours && strings.Contains(string(name), "/") {
			fresh.Capacity[name], fresh.Allocatable[name] = amount, amount
		}
	}
	stored.Capacity, stored.Allocatable, stored.Addresses = fresh.Capacity, fresh.Allocatable, fresh.Addresses
	stored.DaemonEndpoints, stored.NodeInfo = fresh.DaemonEndpoints, fresh.NodeInfo
	if conditionIndex(fresh, corev1.NodeNetworkUnavailable) < 0 {
		stored.Conditions = slices.DeleteFunc(stored.Conditions, func(c corev1.NodeCondition) bool { return c.Reason == NetworkClosed })
	}
	for _, c := range fresh.Conditions {
		c.LastTransitionTime = now
		i := conditionIndex(stored, c.Type)
		if i < 0 {
			stored.Conditions = append(stored.Conditions, c)
			continue
		}
		if c.LastHeartbeatTime = stored.Conditions[i].LastHeartbeatTime; c.Status == stored.Conditions[i].Status {
			c.LastTransitionTime = stored.Conditions[i].LastTransitionTime
		}
		stored.Conditions[i] = c
	}
	return stored
}

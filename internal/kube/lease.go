package kube

import (
	"context"
	"log/slog"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/base/async"
)

// Heartbeat is a Lease by which something on a node shows that it is alive.
type Heartbeat struct {
	Namespace, Name, NodeName string
	// Lasts is how long a renewal holds, and Every how often one is made.
	Lasts, Every time.Duration
	// Nodes has the Node, with which the Lease is deleted.
	Nodes *Cache[*corev1.Node]
}

// Beat renews the Lease until ctx ends.
func (c *Client) Beat(ctx context.Context, log *slog.Logger, h Heartbeat) {
	var lease *coordinationv1.Lease
	for ctx.Err() == nil {
		_ = Persist(ctx, log, func() (err error) { // Only ctx makes it fail.
			lease, err = h.renew(ctx, c.Leases.In(h.Namespace), lease)
			return err
		})
		_ = async.Sleep(ctx, h.Every)
	}
}

func (h Heartbeat) renew(ctx context.Context, leases Resource[*coordinationv1.Lease], lease *coordinationv1.Lease) (_ *coordinationv1.Lease, err error) {
	spec := coordinationv1.LeaseSpec{
		HolderIdentity:       &h.NodeName,
		LeaseDurationSeconds: new(int32(max(1, h.Lasts/time.Second))),
		RenewTime:            new(metav1.NowMicro()),
	}
	if lease == nil {
		lease, err = leases.Get(ctx, h.Name)
	}
	if apierrors.IsNotFound(err) {
		meta := metav1.ObjectMeta{Namespace: h.Namespace, Name: h.Name}
		if node := h.Nodes.Get(h.NodeName); node != nil {
			meta.OwnerReferences = OwnedBy(node)
		}
		return leases.Create(ctx, &coordinationv1.Lease{ObjectMeta: meta, Spec: spec})
	}
	if err != nil {
		return nil, err
	}
	lease.Spec = spec
	return leases.Update(ctx, lease)
}

// OwnedBy returns the references of an object that goes when its Node does.
func OwnedBy(node *corev1.Node) []metav1.OwnerReference {
	return []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID, Controller: new(true)}}
}

package clusteragent

import (
	"context"
	"time"

	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/clusterroom"
	"berth.io/berth/internal/kube"
)

// beatsPerSilence lets two heartbeats go missing before the node counts as silent.
const beatsPerSilence = 3

// beat renews the node's Lease until ctx ends. Only the controller watches
// Leases, so a heartbeat wakes no scheduler.
func (a *adapter) beat(ctx context.Context) {
	var lease *coordinationv1.Lease
	for ctx.Err() == nil {
		_ = kube.Persist(ctx, a.log, func() (err error) { // Only ctx makes it fail.
			lease, err = a.renew(ctx, lease)
			return err
		})
		_ = kube.Sleep(ctx, a.Silence/beatsPerSilence)
	}
}

func (a *adapter) renew(ctx context.Context, lease *coordinationv1.Lease) (_ *coordinationv1.Lease, err error) {
	leases, name := a.Client.Leases.In(a.Namespace), clusterroom.LeaseName(a.NodeName)
	spec := coordinationv1.LeaseSpec{
		HolderIdentity:       &a.NodeName,
		LeaseDurationSeconds: new(int32(max(1, a.Silence/time.Second))),
		RenewTime:            new(metav1.NowMicro()),
	}
	if lease == nil {
		lease, err = leases.Get(ctx, name)
	}
	if apierrors.IsNotFound(err) {
		meta := metav1.ObjectMeta{Namespace: a.Namespace, Name: name}
		if node := a.nodes.Get(a.NodeName); node != nil {
			meta.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: "Node", Name: node.Name, UID: node.UID}}
		}
		return leases.Create(ctx, &coordinationv1.Lease{ObjectMeta: meta, Spec: spec})
	}
	if err != nil {
		return nil, err
	}
	lease.Spec = spec
	return leases.Update(ctx, lease)
}

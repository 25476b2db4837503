package nodesync

import (
	"context"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/kube/resourceslice"
)

// publishSlices lists the node's devices for DRA until ctx ends.
func (a *adapter) publishSlices(ctx context.Context) {
	publisher := resourceslice.Publisher{
		Client: a.Client, NodeName: a.NodeName, Devices: a.core.DRA.Published, Follow: a.core.DRA.Follow, Log: a.log,
		Node: func() *corev1.Node { return a.nodes.Get(a.NodeName) },
	}
	publisher.Run(ctx)
}

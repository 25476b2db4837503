package clusteragent

import (
	"context"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"

	"berth.io/berth/internal/dra/publish"
)

// publishSlices lists the node's devices for DRA until ctx ends. A disk on its way
// back from a claim is left out, so that no pod is sent to wait for a long wipe.
func (a *adapter) publishSlices(ctx context.Context) {
	publisher := publish.Publisher{
		Client: a.Client, NodeName: a.NodeName, Follow: a.core.DRA.Follow, Log: a.log,
		Node: func() *corev1.Node { return a.nodes.Get(a.NodeName) },
		Devices: func() (devices []resourceapi.Device) {
			for _, d := range a.core.DRA.Devices() {
				if !d.Returning {
					devices = append(devices, d.Device)
				}
			}
			return devices
		},
	}
	publisher.Run(ctx)
}

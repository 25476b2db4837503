package nodesync

import (
	"context"

	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/nodecapacity"
)

// beatsPerSilence lets two heartbeats go missing before the node counts as silent.
const beatsPerSilence = 3

// beat renews the node's Lease until ctx ends. Only the controller watches
// Leases, so a heartbeat wakes no scheduler.
func (a *adapter) beat(ctx context.Context) {
	if a.Namespace == "" {
		return
	}
	a.Client.Beat(ctx, a.log, kube.Heartbeat{
		Namespace: a.Namespace, Name: nodecapacity.LeaseName(a.NodeName), NodeName: a.NodeName,
		Lasts: a.Silence, Every: a.Silence / beatsPerSilence, Nodes: a.nodes,
	})
}

package inspect

import (
	"cmp"
	"context"

	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/moveplan"
)

// ForMoves reads all that moves are planned by.
func ForMoves(ctx context.Context, client *kube.Client) (*moveplan.Cluster, error) {
	// In this order, room that a move has taken is counted at least once.
	moves, err1 := client.Moves.List(ctx)
	volumes, err2 := client.Volumes.Map(ctx)
	storages, err3 := client.NodeStorages.Map(ctx)
	nodes, err4 := client.Nodes.Map(ctx)
	claims, err5 := client.Claims.Map(ctx)
	persistent, err6 := client.PersistentVolumes.Map(ctx)
	pods, err7 := client.Pods.List(ctx)
	return &moveplan.Cluster{Nodes: nodes, Storages: storages, Volumes: volumes, Persistent: persistent, Claims: claims, Pods: pods, Moves: moves},
		cmp.Or(err1, err2, err3, err4, err5, err6, err7)
}

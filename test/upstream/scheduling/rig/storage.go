package rig

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/nodesync"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/sysfstree"
)

// quiet shows only errors.
func quiet() *slog.Logger {
	return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))
}

// shortDir returns a temporary directory that leaves space for a socket's path.
func (r *Rig) shortDir() string {
	dir, err := os.MkdirTemp("", "")
	r.Must(err)
	r.t.Cleanup(func() { r.Must(os.RemoveAll(dir)) })
	return dir
}

// StartAgents adds that many nodes, each with a real agent in this process and
// a file pool of that size.
func (r *Rig) StartAgents(nodes int, poolBytes int64) {
	dir, machine := r.shortDir(), sysfstree.New(r.t)
	r.Must(Err(r.Berth.Pools.Create(r.t.Context(), &v1alpha1.Pool{
		ObjectMeta: metav1.ObjectMeta{Name: Pool},
		Spec:       v1alpha1.PoolSpec{File: &v1alpha1.FilePool{Directory: filepath.Join(dir, anyNode, "pool"), Size: resource.NewQuantity(poolBytes, resource.BinarySI)}},
	})))
	r.Each(nodes, func(ctx context.Context, i int) error { return r.AddNode(ctx, NodeName(i)) })
	for i := range nodes {
		config := nodesync.Config{Client: r.agentClient(NodeName(i)), NodeName: NodeName(i), Namespace: Namespace, Agent: agent.Config{
			Root: filepath.Join(dir, NodeName(i)), KubeletDir: filepath.Join(dir, NodeName(i), "kubelet"), Log: quiet(),
			Eviction:  &model.Eviction{}, // The tests' own disk may be nearly full.
			Inventory: inventory.New(inventory.Options{Sys: machine.Sys, Dev: machine.Dev, Proc: machine.Proc, Log: quiet()}),
		}}
		r.Background(func(ctx context.Context) error { return nodesync.Run(ctx, config) })
	}
	r.AwaitFree(nodes, poolBytes)
}

// AwaitFree waits until that many nodes report exactly that much space.
func (r *Rig) AwaitFree(nodes int, bytes int64) {
	r.t.Helper()
	testbed.Eventually(r.t, func() error {
		storages, err := r.Berth.NodeStorages.List(r.t.Context())
		found := 0
		for _, storage := range storages {
			if pool, ok := nodecapacity.Capacity(storage, nil).Pool(Pool); ok && pool.Problem == "" && pool.FreeBytes() == bytes {
				found++
			}
		}
		if err == nil && found != nodes {
			err = fmt.Errorf("%d nodes have %d bytes free, want %d", found, bytes, nodes)
		}
		return err
	})
}

// Capacity returns a file pool for Report.
func Capacity(capacityBytes, freeBytes int64) placement.Pool {
	return placement.Pool{Name: Pool, Kind: placement.File, CapacityBytes: capacityBytes, QuotaBytes: freeBytes, FilesystemBytes: 2 * capacityBytes}
}

// Report writes a node's space in its agent's stead, over the last report or, if
// that has only a name, anew.
func (r *Rig) Report(ctx context.Context, last *v1alpha1.NodeStorage, pool placement.Pool, volumes []string) (_ *v1alpha1.NodeStorage, err error) {
	if last.UID == "" {
		if last, err = r.Berth.NodeStorages.Create(ctx, last); err != nil {
			return nil, err
		}
	}
	last.Status.NodeName = last.Name
	last.Status.Conditions = []metav1.Condition{{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue, Reason: "Running", LastTransitionTime: last.CreationTimestamp}}
	nodecapacity.Publish(&last.Status, placement.Node{Pools: []placement.Pool{pool}}, volumes)
	return r.Berth.NodeStorages.UpdateStatus(ctx, last)
}

package standalone

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
)

func (n *Node) routes() http.Handler {
	mux := http.NewServeMux()
	routes.State.Handle(mux, func(context.Context, control.Nothing) (routes.NodeState, error) { return n.state(), nil })
	routes.Apply.Handle(mux, func(ctx context.Context, items store.Items) (routes.Applied, error) {
		if n.config.Transient {
			return routes.Applied{}, errors.New("berth run has this root, and keeps nothing; use berth node")
		}
		outcomes, err := n.Apply(ctx, items)
		if err == nil {
			err = n.checkGrown(items)
		}
		return routes.Applied{Outcomes: outcomes, Warnings: slices.Concat(n.idlePools(items), n.storageWarnings(items), n.unschedulable(items))}, err
	})
	routes.Await.Handle(mux, func(ctx context.Context, request routes.Wait) (control.Nothing, error) {
		return control.Nothing{}, n.Await(ctx, request.Keys, Ready)
	})
	routes.Delete.Handle(mux, n.Delete)
	routes.PlanRollback.Handle(mux, func(_ context.Context, order model.RollbackOrder) (model.RollbackSummary, error) {
		r, err := n.planRollback(order)
		return r.RollbackSummary, err
	})
	routes.Rollback.Handle(mux, n.rollBack)
	routes.RunBackup.Handle(mux, n.runBackup)
	routes.Import.Handle(mux, n.importClaim)
	routes.EraseVolume.Handle(mux, n.EraseVolume)
	return mux
}

// state returns what commands need to know of the node.
func (n *Node) state() routes.NodeState {
	leaving, _ := n.cluster.departures()
	for i, pod := range leaving {
		leaving[i] = n.cluster.withBlockage(pod)
	}
	objects := n.store.Snapshot().All()
	for i, object := range objects {
		if pod, ok := object.(*corev1.Pod); ok {
			objects[i] = n.cluster.withBlockage(pod)
		}
	}
	return routes.NodeState{Name: n.Name, Labels: n.Labels, Cgroups: n.Cgroups, KubeletDir: n.KubeletDir(), Objects: objects, Leaving: leaving}
}

// idlePools says which of the Pools among items can give nothing, or select another's disks.
func (n *Node) idlePools(items store.Items) (warnings []string) {
	var names []string
	for _, pool := range store.List[*v1alpha1.Pool](items.Objects()) {
		if names = append(names, pool.Name); !n.Selected(pool) {
			warnings = append(warnings, fmt.Sprintf("pool %s: its nodeSelector does not match this node", pool.Name))
		}
	}
	return append(warnings, n.agent.View().PoolWarnings(names...)...)
}

// unschedulable says which pods of these objects the kubelet has not been given, and why.
func (n *Node) unschedulable(items store.Items) (warnings []string) {
	pods, _, _ := survey(n.store.Snapshot(), items.Keys(), Ready)
	for _, pod := range pods {
		if pod.Status.Reason == corev1.PodReasonUnschedulable {
			warnings = append(warnings, fmt.Sprintf("pod %s is pending: %s", pod.Name, pod.Status.Message))
		}
	}
	return warnings
}

package cli

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/driver/csi"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/host/teardown"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/node/supervisor"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
)

// leftovers reports the teardowns that a running node cannot finish, or the mounts that a stopped one has left.
func (n *nodeFiles) leftovers(ctx context.Context) (findings []model.Finding) {
	state, _ := routes.State.Call(ctx, n.app.root, control.Nothing{}) // With no node there are no pods.
	for _, pod := range slices.Concat(state.Leaving, store.List[*corev1.Pod](state.Objects.Objects())) {
		if podspec.BlocksTeardown(pod.Status.Reason) {
			findings = append(findings, model.Finding{Subject: "pod " + pod.Namespace + "/" + pod.Name, Problem: "its teardown is held up: " + pod.Status.Message})
		}
	}
	for _, path := range n.abandonedMounts(ctx) {
		findings = append(findings, model.Finding{Subject: "mount " + path, Problem: "no node or container uses it any longer; --repair unmounts it"})
	}
	return findings
}

func (n *nodeFiles) abandonedMounts(ctx context.Context) []string {
	if socket.Live(ctx, kubeletdir.Dir(n.kubeletDir()).DevicePluginSocket()) || socket.Live(ctx, csi.Socket(n.kubeletDir())) {
		return nil
	}
	paths, _ := teardown.Abandoned(n.kubeletDir()) // Without a mount table, the check of the volumes fails.
	return paths
}

// unmountAbandoned removes the mounts that leftovers reports.
func (n *nodeFiles) unmountAbandoned(ctx context.Context) (repairs []model.Repair, _ error) {
	paths := n.abandonedMounts(ctx)
	if len(paths) == 0 {
		return nil, nil
	}
	if err := supervisor.DetachAll(n.kubeletDir()); err != nil {
		return nil, fmt.Errorf("unmount what a node has left: %w", err)
	}
	for _, path := range paths {
		repairs = append(repairs, model.Repair{Subject: "mount " + path, Done: "unmounted"})
	}
	return repairs, nil
}

package worker

import (
	"context"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/lifecycle"
)

// Pauses is the kubelet's, which a Cluster may implement.
type Pauses interface {
	Paused(pod *corev1.Pod) (why string)
}

// syncOrPause is sync, unless the cluster wants the pod stopped for now.
func (w *Worker) syncOrPause(ctx context.Context) error {
	if pauses, ok := w.node.Cluster.(Pauses); ok {
		if why := pauses.Paused(w.pod); why != "" {
			return w.pause(ctx, why)
		}
	}
	if w.paused {
		// Its cgroup has gone, and its containers have not crashed.
		w.paused, w.progress.Stopping, w.progress.Cause, w.confined = false, false, lifecycle.Cause{}, nil
		clear(w.starts)
	}
	return w.sync(ctx)
}

// pause stops the pod gracefully and unmounts its volumes. It stays admitted, and keeps its files and devices.
func (w *Worker) pause(ctx context.Context, why string) error {
	state, err := w.observe(ctx)
	if err != nil {
		return err
	}
	if phase, _ := w.ending(state); phase != "" || len(state.Runs) > 0 && !podspec.Resumable(w.pod) {
		return w.sync(ctx)
	}
	w.paused, w.progress.Cause = true, lifecycle.Cause{Reason: podspec.ReasonPaused, Message: why}
	if state, _, err = w.halt(ctx); err != nil {
		return err
	}
	return w.report(ctx, state)
}

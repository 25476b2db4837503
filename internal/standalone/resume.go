package standalone

import (
	"context"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/host/containerd"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/node/supervisor"
	"berth.io/berth/internal/standalone/store"
)

// handOver stores the statuses of pods that keep running, so that the next node
// neither takes them out of their Services nor repeats their startup probes.
func (n *Node) handOver() error {
	return n.store.Edit(func(objects store.Objects) {
		for _, pod := range store.List[*corev1.Pod](objects) {
			setStatus(objects, pod, pod.Status)
		}
	})
}

// resume takes up the stored pods, or sets them aside if the node is transient.
// A stored status is used once, and only while containers still run.
func (n *Node) resume(ctx context.Context) error {
	stored := store.List[*corev1.Pod](n.store.Snapshot())
	if n.config.Transient {
		n.dormant = stored
		return n.store.Note(func(objects store.Objects) { objects.Delete(Running(objects).Keys()...) })
	}
	err := n.store.Edit(func(objects store.Objects) {
		for _, pod := range stored {
			if !podspec.Ended(pod) && pod.Status.Conditions != nil {
				setStatus(objects, pod, corev1.PodStatus{Phase: corev1.PodPending, StartTime: pod.Status.StartTime})
			}
		}
	})
	if err != nil || !containerd.InUse(ctx, supervisor.RuntimeDir(n.Root)) {
		return err
	}
	return n.store.Note(func(objects store.Objects) {
		for _, pod := range stored {
			objects.Put(pod)
		}
	})
}

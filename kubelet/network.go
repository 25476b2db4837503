package kubelet

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/kubelet/internal/member"
	"berth.io/berth/kubelet/internal/worker"
)

// awaitNetwork makes a cluster's pod wait until it can be put on the pod network. A
// runtime cannot remove a sandbox that it began to make with no network.
func (k *Kubelet) awaitNetwork(w *worker.Worker) error {
	if k.membership == nil || w.Pod().Spec.HostNetwork {
		return nil
	}
	_, err := k.node.Runtime.Health(k.life)
	if err == nil {
		err = k.networkClosed()
	}
	if err != nil {
		return worker.Postpone("NetworkNotReady", fmt.Errorf("the pod network is not ready: %w", err))
	}
	return nil
}

func (k *Kubelet) networkClosed() error {
	if k.options.NetworkClosed == nil {
		return nil
	}
	return k.options.NetworkClosed()
}

// networkConditions keeps a scheduler from a node whose network takes no new pod. Unlike
// a node that is not Ready, it has none of its pods evicted.
func (k *Kubelet) networkConditions() []corev1.NodeCondition {
	if err := k.networkClosed(); err != nil {
		return []corev1.NodeCondition{{Type: corev1.NodeNetworkUnavailable, Status: corev1.ConditionTrue, Reason: member.NetworkClosed, Message: err.Error()}}
	}
	return nil
}

package nodesync

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/usage"
	"berth.io/berth/internal/node/agent"
)

// followPods lets the agent name the pods that use its volumes. Nothing else
// waits for them, so an agent that may not read pods still works.
func (a *adapter) followPods(ctx context.Context) {
	pods := a.Client.Pods.Where("spec.nodeName", a.NodeName).Cache(kube.CacheOptions[*corev1.Pod]{Trim: trimPod})
	if kube.Follow(ctx, &a.tasks, pods) == nil {
		a.pods.Store(pods)
	}
}

func (a *adapter) listPods(context.Context) ([]*corev1.Pod, error) {
	if pods := a.pods.Load(); pods != nil {
		return pods.List(), nil
	}
	return nil, errors.New("the API server has not listed this node's pods")
}

// trimPod keeps what says which container has which claim.
func trimPod(pod *corev1.Pod) {
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i, c := range containers {
			containers[i] = corev1.Container{Name: c.Name, RestartPolicy: c.RestartPolicy, VolumeMounts: c.VolumeMounts, VolumeDevices: c.VolumeDevices}
		}
	}
	pod.Annotations, pod.Labels, pod.Status = nil, nil, corev1.PodStatus{Phase: pod.Status.Phase}
	pod.Spec = corev1.PodSpec{
		InitContainers: pod.Spec.InitContainers, Containers: pod.Spec.Containers,
		Volumes: slices.DeleteFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.PersistentVolumeClaim == nil && v.Ephemeral == nil }),
	}
}

// announce gives an event to the node, and to each claim and pod that is at risk.
// Only the node's names the others, which may be other tenants'.
func (a *adapter) announce(ctx context.Context, alarm agent.Alarm) error {
	reason := string(alarm.Cause)
	// The recorder gives up during a long outage of the server. After an error here the alarm is raised again.
	if _, err := a.Client.Nodes.Find(ctx, a.NodeName); err != nil {
		return err
	}
	// Its name stands for its UID in a kubelet's events too, and kubectl looks for that.
	node := &corev1.ObjectReference{APIVersion: "v1", Kind: "Node", Name: a.NodeName, UID: types.UID(a.NodeName)}
	a.events.Event(node, corev1.EventTypeWarning, reason, alarm.String())
	var failures []error
	warned, pods := map[usage.Stake]bool{}, a.pods.Load()
	for _, stake := range alarm.Stakes {
		message := "on node " + a.NodeName + ", " + agent.Alarm{Risk: alarm.Risk, Stakes: []usage.Stake{stake}}.String()
		if pods != nil {
			if pod := pods.Get(stake.Namespace + "/" + stake.Pod); pod != nil {
				a.events.Event(pod, corev1.EventTypeWarning, reason, message)
			}
		}
		if stake.Pod = ""; stake.Claim == "" || warned[stake] {
			continue
		}
		warned[stake] = true
		claim, err := a.Client.Claims.In(stake.Namespace).Find(ctx, stake.Claim)
		// A claim of that name may be a successor, with its data elsewhere.
		if claim != nil && slices.Contains(alarm.Volumes, claim.Spec.VolumeName) {
			a.events.Event(claim, corev1.EventTypeWarning, reason, message)
		}
		failures = append(failures, err)
	}
	return errors.Join(failures...)
}

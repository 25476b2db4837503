package cri

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func (r *Runtime) sandboxes(ctx context.Context, filter *runtimeapi.PodSandboxFilter) ([]*runtimeapi.PodSandbox, error) {
	reply, err := call(ctx, r.runtime.ListPodSandbox, &runtimeapi.ListPodSandboxRequest{Filter: filter})
	if err != nil {
		return nil, fmt.Errorf("list sandboxes: %w", err)
	}
	return reply.Items, nil
}

func (r *Runtime) containers(ctx context.Context, filter *runtimeapi.ContainerFilter) ([]*runtimeapi.Container, error) {
	reply, err := call(ctx, r.runtime.ListContainers, &runtimeapi.ListContainersRequest{Filter: filter})
	if err != nil {
		return nil, fmt.Errorf("list containers: %w", err)
	}
	return reply.Containers, nil
}

func (r *Runtime) running(ctx context.Context, labels map[string]string) ([]*runtimeapi.Container, error) {
	state := &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING}
	return r.containers(ctx, &runtimeapi.ContainerFilter{State: state, LabelSelector: labels})
}

// RunningID returns the id of a run, or "" if it is not running.
func (r *Runtime) RunningID(ctx context.Context, pod types.UID, container string, attempt uint32) (string, error) {
	runs, err := r.running(ctx, map[string]string{labelKubelet: r.owner, labelPodUID: string(pod), labelContainerName: container})
	for _, run := range runs {
		if run.Metadata.GetAttempt() == attempt {
			return run.Id, nil
		}
	}
	return "", err
}

// RunningPIDs returns the PID of each run that is running.
func (r *Runtime) RunningPIDs(ctx context.Context) (pids []int, err error) {
	runs, err := r.running(ctx, map[string]string{labelKubelet: r.owner})
	for _, run := range runs {
		pids = append(pids, r.ContainerPID(ctx, run.Id))
	}
	return pids, err
}

// Pods returns the name, namespace and UID of each pod that has a sandbox.
func (r *Runtime) Pods(ctx context.Context) (map[types.UID]*corev1.Pod, error) {
	sandboxes, err := r.sandboxes(ctx, &runtimeapi.PodSandboxFilter{LabelSelector: map[string]string{labelKubelet: r.owner}})
	pods := map[types.UID]*corev1.Pod{}
	for _, s := range sandboxes {
		uid := types.UID(s.Metadata.GetUid())
		pods[uid] = &corev1.Pod{ObjectMeta: metav1.ObjectMeta{UID: uid, Name: s.Metadata.GetName(), Namespace: s.Metadata.GetNamespace()}}
	}
	return pods, err
}

// ForeignPods returns the names of the running pods of any kubelet that is not berth's.
func (r *Runtime) ForeignPods(ctx context.Context) (names []string, err error) {
	ready, err := r.sandboxes(ctx, &runtimeapi.PodSandboxFilter{State: &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY}})
	for _, s := range ready {
		if s.Labels[labelPodUID] != "" && s.Labels[labelKubelet] == "" {
			names = append(names, s.Metadata.GetNamespace()+"/"+s.Metadata.GetName())
		}
	}
	return names, err
}

package cri

import (
	"context"

	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

func (r *Runtime) running(ctx context.Context, labels map[string]string) ([]*runtimeapi.Container, error) {
	reply, err := call(ctx, r.runtime.ListContainers, &runtimeapi.ListContainersRequest{Filter: &runtimeapi.ContainerFilter{
		State: &runtimeapi.ContainerStateValue{State: runtimeapi.ContainerState_CONTAINER_RUNNING}, LabelSelector: labels,
	}})
	return reply.GetContainers(), err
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
		pids = append(pids, r.PID(ctx, run.Id))
	}
	return pids, err
}

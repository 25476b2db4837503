package cri

import (
	"context"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// ContainerPID returns a run's first process, or 0 if the run has ended or the runtime does not say.
func (r *Runtime) ContainerPID(ctx context.Context, id string) int {
	reply, _ := call(ctx, r.runtime.ContainerStatus, &runtimeapi.ContainerStatusRequest{ContainerId: id, Verbose: true})
	if reply.GetStatus().GetState() != runtimeapi.ContainerState_CONTAINER_RUNNING {
		return 0
	}
	return pidOf(reply.GetInfo())
}

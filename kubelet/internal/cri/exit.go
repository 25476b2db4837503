package cri

import (
	"context"
	"encoding/json"
	"time"

	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/host/pidfd"
)

// liveness is one look at a container or sandbox.
type liveness struct {
	alive bool
	pid   int
}

// AwaitExit returns nil once the runtime reports that the run has ended, or the
// error of ctx.
func (r *Runtime) AwaitExit(ctx context.Context, id string) error {
	return await(ctx, func() (liveness, error) { return r.lookAtContainer(ctx, id) })
}

// AwaitSandboxExit is AwaitExit for a sandbox.
func (r *Runtime) AwaitSandboxExit(ctx context.Context, id string) error {
	return await(ctx, func() (liveness, error) { return r.lookAtSandbox(ctx, id) })
}

// ContainerPID returns a run's first process, or 0 if the run has ended or the runtime does not say.
func (r *Runtime) ContainerPID(ctx context.Context, id string) int {
	if look, _ := r.lookAtContainer(ctx, id); look.alive {
		return look.pid
	}
	return 0
}

func (r *Runtime) lookAtContainer(ctx context.Context, id string) (liveness, error) {
	reply, err := call(ctx, r.runtime.ContainerStatus, &runtimeapi.ContainerStatusRequest{ContainerId: id, Verbose: true})
	return liveness{reply.GetStatus().GetState() == runtimeapi.ContainerState_CONTAINER_RUNNING, pidOf(reply.GetInfo())}, err
}

// SandboxPID returns the process that holds a sandbox's namespaces.
func (r *Runtime) SandboxPID(ctx context.Context, id string) (int, error) {
	look, err := r.lookAtSandbox(ctx, id)
	return look.pid, err
}

func (r *Runtime) lookAtSandbox(ctx context.Context, id string) (liveness, error) {
	reply, err := call(ctx, r.runtime.PodSandboxStatus, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: id, Verbose: true})
	return liveness{reply.GetStatus().GetState() == runtimeapi.PodSandboxState_SANDBOX_READY, pidOf(reply.GetInfo())}, err
}

// await sleeps on the process, since containerd 1.6 has no CRI events. It polls
// only while the runtime catches up with an exit, is down, or names no process.
func await(ctx context.Context, look func() (liveness, error)) error {
	watched := false
	for pause := time.Millisecond; ; pause = min(pause*5/4, time.Second) {
		now, err := look()
		if hasCode(err, codes.NotFound) || err == nil && !now.alive {
			return nil
		}
		if err == nil && !watched {
			if process, err := pidfd.Open(now.pid); err == nil {
				watched, pause = process.Wait(ctx) == nil, time.Millisecond
				_ = process.Close()
			}
		}
		if err := async.Sleep(ctx, pause); err != nil {
			return err
		}
	}
}

func pidOf(info map[string]string) int {
	var verbose struct {
		PID int `json:"pid"`
	}
	_ = json.Unmarshal([]byte(info["info"]), &verbose) // Zero leads to polling.
	return verbose.PID
}

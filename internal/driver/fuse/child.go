package fuse

import (
	"context"
	"encoding/json"
	"os"
	"time"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/driver/fuse/mounter"
	"berth.io/berth/internal/host/cgroup"
)

// stopPatience is what a mounter still gets when the agent stops.
const stopPatience = time.Second

// child is a running mounter.
type child struct {
	*command.Process
	// container is a process of the container that it works for.
	container process
}

// startMounter calls ended once the mounter has, or if it cannot start.
func startMounter(job mounter.Job, container process, ended func(), more ...*os.File) (c child, err error) {
	defer func() {
		if err != nil {
			ended()
		}
	}()
	// The copy that containers have mounted is never run on the node.
	program, err := FindProgram()
	if err != nil {
		return child{}, err
	}
	text, err := json.Marshal(job)
	if err != nil {
		return child{}, err
	}
	started, err := command.Start(append([]*os.File{container.File}, more...), program, mounter.Flag, string(text))
	if err != nil {
		return child{}, err
	}
	go func() {
		<-started.Ended()
		ended()
	}()
	return child{started, container}, nil
}

// await returns the exit status, or kills a mounter that takes too long. One that waits for a daemon
// dies only with that, so it is left in the container's cgroup, where it keeps no agent from stopping.
func (c child) await(ctx context.Context, patience time.Duration) (status int, finished bool) {
	ctx, cancel := async.Outlast(ctx, func(ctx context.Context) { _ = async.Sleep(ctx, stopPatience) })
	defer cancel()
	select {
	case <-c.Ended():
		return c.Status(), true
	case <-time.After(patience):
	case <-ctx.Done():
	}
	if group, found := cgroup.OfProcess(c.container.dir()); found {
		_ = group.Adopt(c.PID()) // It or the container may have ended.
	}
	c.Kill()
	return 0, false
}

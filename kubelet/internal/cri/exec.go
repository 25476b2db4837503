package cri

import (
	"bytes"
	"context"
	"fmt"
	"time"

	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/kubelet/internal/probe"
)

// maxQuoted bounds the output that an error of ExecSync quotes.
const maxQuoted = 1024

// ExecSync runs argv in a container, and fails unless it exits with 0 within
// timeout, which is unbounded if 0. If the command could not be run at all, the
// error wraps probe.ErrUnavailable.
func (r *Runtime) ExecSync(ctx context.Context, id string, argv []string, timeout time.Duration) error {
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout+callTimeout)
		defer cancel()
	}
	reply, err := r.runtime.ExecSync(ctx, &runtimeapi.ExecSyncRequest{ContainerId: id, Cmd: argv, Timeout: wholeSeconds(timeout)})
	switch err = plain(err); {
	case hasCode(err, codes.DeadlineExceeded):
		return fmt.Errorf("%q timed out", argv)
	case err != nil:
		return fmt.Errorf("%w: %w", probe.ErrUnavailable, err)
	case reply.ExitCode != 0:
		output := bytes.TrimSpace(append(reply.Stdout, reply.Stderr...))
		return fmt.Errorf("%q exited with %d: %s", argv, reply.ExitCode, output[:min(len(output), maxQuoted)])
	}
	return nil
}

// ExecStream prepares a command, and returns the URL at which the runtime
// streams it, once.
func (r *Runtime) ExecStream(ctx context.Context, request *runtimeapi.ExecRequest) (string, error) {
	reply, err := call(ctx, r.runtime.Exec, request)
	return reply.GetUrl(), err
}

// AttachStream is ExecStream for a run's first process.
func (r *Runtime) AttachStream(ctx context.Context, request *runtimeapi.AttachRequest) (string, error) {
	reply, err := call(ctx, r.runtime.Attach, request)
	return reply.GetUrl(), err
}

// PortForwardStream is ExecStream for connections to a sandbox's ports.
func (r *Runtime) PortForwardStream(ctx context.Context, request *runtimeapi.PortForwardRequest) (string, error) {
	reply, err := call(ctx, r.runtime.PortForward, request)
	return reply.GetUrl(), err
}

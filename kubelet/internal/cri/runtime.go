// Package cri translates between pods and a CRI runtime. It carries out single
// steps, and never decides which comes next.
package cri

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/host/selinux"
	"berth.io/berth/kubelet/internal/lifecycle"
)

// The labels that upstream kubelet sets, by which crictl and log shippers find pods.
const (
	labelPodName       = "io.kubernetes.pod.name"
	labelPodNamespace  = "io.kubernetes.pod.namespace"
	labelPodUID        = "io.kubernetes.pod.uid"
	labelContainerName = "io.kubernetes.container.name"
)

const (
	// labelKubelet keeps a kubelet away from the pods that another runs on the same runtime.
	labelKubelet = kubeletdir.OwnerLabel
	// annotationImage is the image as the spec names it.
	annotationImage = "berth.io/image"
	// annotationRound is the run's lifecycle.Round. Without it, that is 0.
	annotationRound = "berth.io/round"

	callTimeout = 2 * time.Minute
)

// Runtime is a connection to a CRI runtime.
type Runtime struct {
	// SELinux says that pods' labels are passed on. containerd checks a label even on a machine that has no use for it.
	SELinux bool

	conn    *grpc.ClientConn
	runtime runtimeapi.RuntimeServiceClient
	images  runtimeapi.ImageServiceClient
	owner   string
}

// Dial connects on first use to the runtime at path. The Runtime sees only pods
// that were made under the same owner, which is its kubelet's directory.
func Dial(path, owner string) (*Runtime, error) {
	conn, err := socket.GRPC(path)
	if err != nil {
		return nil, err
	}
	return &Runtime{selinux.Enabled("/proc"), conn, runtimeapi.NewRuntimeServiceClient(conn), runtimeapi.NewImageServiceClient(conn), owner}, nil
}

// Close ends the connection, and leaves containers running.
func (r *Runtime) Close() error { return r.conn.Close() }

// call makes one call that changes nothing.
func call[Request, Reply any](ctx context.Context, method func(context.Context, Request, ...grpc.CallOption) (Reply, error), request Request) (Reply, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	reply, err := method(ctx, request)
	return reply, plain(err)
}

// change makes one call that changes something. It is never cancelled, since a
// runtime that is interrupted can leave half a sandbox that no listing shows.
func change[Request, Reply any](ctx context.Context, method func(context.Context, Request, ...grpc.CallOption) (Reply, error), request Request) (Reply, error) {
	if err := ctx.Err(); err != nil {
		var none Reply
		return none, err
	}
	return call(context.WithoutCancel(ctx), method, request)
}

// runtimeError keeps a gRPC status, but reads as its message alone.
type runtimeError struct{ *status.Status }

func (e runtimeError) Error() string { return e.Message() }

func plain(err error) error {
	if err == nil {
		return nil
	}
	return runtimeError{status.Convert(err)}
}

func hasCode(err error, code codes.Code) bool {
	e, ok := errors.AsType[runtimeError](err)
	return ok && e.Code() == code
}

func ignoreGone(err error) error {
	if hasCode(err, codes.NotFound) {
		return nil
	}
	return err
}

// Observe returns everything that the runtime holds of a pod.
func (r *Runtime) Observe(ctx context.Context, uid types.UID) (lifecycle.State, error) {
	selector := map[string]string{labelKubelet: r.owner, labelPodUID: string(uid)}
	state := lifecycle.State{Runs: map[string][]*lifecycle.Run{}}
	sandboxes, err := r.sandboxes(ctx, &runtimeapi.PodSandboxFilter{LabelSelector: selector})
	if err != nil || len(sandboxes) == 0 {
		return state, err
	}
	for _, item := range sandboxes {
		sandbox := lifecycle.Sandbox{ID: item.Id, Attempt: item.Metadata.GetAttempt(), Ready: item.State == runtimeapi.PodSandboxState_SANDBOX_READY}
		if sandbox.Ready {
			if sandbox.IPs, err = r.addresses(ctx, item.Id); err != nil {
				return state, err
			}
		}
		state.Sandboxes = append(state.Sandboxes, sandbox)
	}
	slices.SortFunc(state.Sandboxes, func(a, b lifecycle.Sandbox) int { return cmp.Compare(b.Attempt, a.Attempt) })

	containers, err := r.containers(ctx, &runtimeapi.ContainerFilter{LabelSelector: selector})
	if err != nil {
		return state, err
	}
	slices.SortFunc(containers, func(a, b *runtimeapi.Container) int {
		return cmp.Compare(b.Metadata.GetAttempt(), a.Metadata.GetAttempt())
	})
	for _, item := range containers {
		reply, err := call(ctx, r.runtime.ContainerStatus, &runtimeapi.ContainerStatusRequest{ContainerId: item.Id})
		if err != nil {
			return state, fmt.Errorf("inspect container %s: %w", item.Metadata.GetName(), err)
		}
		run := runOf(reply.Status, item.PodSandboxId)
		state.Runs[run.Container] = append(state.Runs[run.Container], run)
	}
	return state, nil
}

func (r *Runtime) addresses(ctx context.Context, sandboxID string) (ips []string, err error) {
	reply, err := call(ctx, r.runtime.PodSandboxStatus, &runtimeapi.PodSandboxStatusRequest{PodSandboxId: sandboxID})
	if err != nil {
		return nil, fmt.Errorf("inspect the sandbox: %w", err)
	}
	network := reply.Status.GetNetwork()
	if network.GetIp() != "" {
		ips = append(ips, network.Ip)
	}
	for _, more := range network.GetAdditionalIps() {
		ips = append(ips, more.Ip)
	}
	return ips, nil
}

func runOf(s *runtimeapi.ContainerStatus, sandboxID string) *lifecycle.Run {
	run := &lifecycle.Run{
		ID: s.Id, SandboxID: sandboxID, Container: s.Metadata.GetName(), Attempt: s.Metadata.GetAttempt(),
		Stage: lifecycle.Running, Image: s.Annotations[annotationImage], ImageID: s.ImageRef,
		ExitCode: s.ExitCode, Reason: s.Reason, Message: s.Message,
	}
	if round, err := strconv.ParseUint(s.Annotations[annotationRound], 10, 32); err == nil {
		run.Round = uint32(round)
	}
	if s.StartedAt != 0 {
		run.StartedAt = time.Unix(0, s.StartedAt)
	}
	switch s.State {
	case runtimeapi.ContainerState_CONTAINER_CREATED:
		run.Stage = lifecycle.Created
	case runtimeapi.ContainerState_CONTAINER_EXITED:
		run.Stage, run.FinishedAt = lifecycle.Exited, time.Unix(0, s.FinishedAt)
	case runtimeapi.ContainerState_CONTAINER_UNKNOWN:
		// It may still be writing, so it must be stopped before another starts.
		run.Unhealthy = true
	}
	return run
}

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

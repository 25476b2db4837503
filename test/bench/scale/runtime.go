package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"
)

const (
	podLabel      = "io.kubernetes.pod.uid"
	sandboxPrefix = "sandbox-"
)

// runtime is a CRI runtime that only keeps records. A pod has one sandbox and one
// container. The container's id is the pod's UID, and the sandbox's is that with a prefix.
type runtime struct {
	cri.UnimplementedRuntimeServiceServer
	cri.UnimplementedImageServiceServer
	// info names the one process that stands for all of them, on which the kubelet waits.
	info map[string]string

	mu         sync.Mutex
	sandboxes  map[string]*cri.PodSandbox
	containers map[string]*cri.ContainerStatus
}

func startRuntime(path string) (stop func(), _ error) {
	// The kubelet requires that a sandbox's root is nodev.
	process := exec.Command("sh", "-c", "mount -o remount,bind,nodev / && echo && exec sleep infinity")
	process.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	ready, err := process.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := process.Start(); err != nil {
		return nil, err
	}
	server := grpc.NewServer()
	stop = func() { server.Stop(); _, _ = process.Process.Kill(), process.Wait() }
	_, failure := bufio.NewReader(ready).ReadByte()
	listener, err := net.Listen("unix", path)
	if err = errors.Join(failure, err); err != nil {
		stop()
		return nil, fmt.Errorf("start the stand-in runtime: %w", err)
	}
	r := &runtime{
		info:      map[string]string{"info": fmt.Sprintf(`{"pid": %d}`, process.Process.Pid)},
		sandboxes: map[string]*cri.PodSandbox{}, containers: map[string]*cri.ContainerStatus{},
	}
	cri.RegisterRuntimeServiceServer(server, r)
	cri.RegisterImageServiceServer(server, r)
	go func() { _ = server.Serve(listener) }() // It ends with stop.
	return stop, nil
}

func podOf(sandboxID string) string { return strings.TrimPrefix(sandboxID, sandboxPrefix) }

func (r *runtime) lock() (unlock func()) {
	r.mu.Lock()
	return r.mu.Unlock
}

// selected returns copies of the record of the selector's pod, or of all if it names none.
func selected[T proto.Message](records map[string]T, selector map[string]string) (found []T) {
	if record, ok := records[selector[podLabel]]; ok {
		return []T{proto.CloneOf(record)}
	}
	if selector[podLabel] == "" {
		for _, record := range records {
			found = append(found, proto.CloneOf(record))
		}
	}
	return found
}

func (r *runtime) Version(context.Context, *cri.VersionRequest) (*cri.VersionResponse, error) {
	return &cri.VersionResponse{RuntimeName: "stand-in"}, nil
}

func (r *runtime) ImageStatus(context.Context, *cri.ImageStatusRequest) (*cri.ImageStatusResponse, error) {
	return &cri.ImageStatusResponse{Image: &cri.Image{Id: "none"}}, nil
}

func (r *runtime) ListImages(context.Context, *cri.ListImagesRequest) (*cri.ListImagesResponse, error) {
	return &cri.ListImagesResponse{Images: []*cri.Image{{Id: "none"}}}, nil
}

func (r *runtime) RunPodSandbox(_ context.Context, request *cri.RunPodSandboxRequest) (*cri.RunPodSandboxResponse, error) {
	defer r.lock()()
	uid := request.Config.Labels[podLabel]
	r.sandboxes[uid] = &cri.PodSandbox{Id: sandboxPrefix + uid, Metadata: request.Config.Metadata, Labels: request.Config.Labels}
	return &cri.RunPodSandboxResponse{PodSandboxId: sandboxPrefix + uid}, nil
}

func (r *runtime) ListPodSandbox(_ context.Context, request *cri.ListPodSandboxRequest) (*cri.ListPodSandboxResponse, error) {
	defer r.lock()()
	return &cri.ListPodSandboxResponse{Items: selected(r.sandboxes, request.GetFilter().GetLabelSelector())}, nil
}

func (r *runtime) PodSandboxStatus(_ context.Context, request *cri.PodSandboxStatusRequest) (*cri.PodSandboxStatusResponse, error) {
	defer r.lock()()
	sandbox := r.sandboxes[podOf(request.PodSandboxId)]
	if sandbox == nil {
		return nil, status.Error(codes.NotFound, "no such sandbox")
	}
	return &cri.PodSandboxStatusResponse{Status: &cri.PodSandboxStatus{Id: sandbox.Id, State: sandbox.State}, Info: r.info}, nil
}

func (r *runtime) StopPodSandbox(_ context.Context, request *cri.StopPodSandboxRequest) (*cri.StopPodSandboxResponse, error) {
	defer r.lock()()
	if sandbox := r.sandboxes[podOf(request.PodSandboxId)]; sandbox != nil {
		sandbox.State = cri.PodSandboxState_SANDBOX_NOTREADY
	}
	return &cri.StopPodSandboxResponse{}, nil
}

func (r *runtime) RemovePodSandbox(_ context.Context, request *cri.RemovePodSandboxRequest) (*cri.RemovePodSandboxResponse, error) {
	defer r.lock()()
	delete(r.sandboxes, podOf(request.PodSandboxId))
	delete(r.containers, podOf(request.PodSandboxId))
	return &cri.RemovePodSandboxResponse{}, nil
}

func (r *runtime) CreateContainer(_ context.Context, request *cri.CreateContainerRequest) (*cri.CreateContainerResponse, error) {
	defer r.lock()()
	id, config := podOf(request.PodSandboxId), request.Config
	r.containers[id] = &cri.ContainerStatus{Id: id, Metadata: config.Metadata, Labels: config.Labels, Annotations: config.Annotations}
	return &cri.CreateContainerResponse{ContainerId: id}, nil
}

func (r *runtime) StartContainer(_ context.Context, request *cri.StartContainerRequest) (*cri.StartContainerResponse, error) {
	defer r.lock()()
	if c := r.containers[request.ContainerId]; c != nil {
		c.State, c.StartedAt = cri.ContainerState_CONTAINER_RUNNING, time.Now().UnixNano()
	}
	return &cri.StartContainerResponse{}, nil
}

func (r *runtime) StopContainer(_ context.Context, request *cri.StopContainerRequest) (*cri.StopContainerResponse, error) {
	defer r.lock()()
	if c := r.containers[request.ContainerId]; c != nil {
		c.State, c.FinishedAt = cri.ContainerState_CONTAINER_EXITED, time.Now().UnixNano()
	}
	return &cri.StopContainerResponse{}, nil
}

func (r *runtime) RemoveContainer(_ context.Context, request *cri.RemoveContainerRequest) (*cri.RemoveContainerResponse, error) {
	defer r.lock()()
	delete(r.containers, request.ContainerId)
	return &cri.RemoveContainerResponse{}, nil
}

func (r *runtime) ListContainers(_ context.Context, request *cri.ListContainersRequest) (*cri.ListContainersResponse, error) {
	defer r.lock()()
	reply, state := new(cri.ListContainersResponse), request.GetFilter().GetState()
	for _, c := range selected(r.containers, request.GetFilter().GetLabelSelector()) {
		if state == nil || state.State == c.State {
			reply.Containers = append(reply.Containers, &cri.Container{Id: c.Id, PodSandboxId: sandboxPrefix + c.Id, Metadata: c.Metadata, Labels: c.Labels, State: c.State})
		}
	}
	return reply, nil
}

func (r *runtime) ContainerStatus(_ context.Context, request *cri.ContainerStatusRequest) (*cri.ContainerStatusResponse, error) {
	defer r.lock()()
	c := r.containers[request.ContainerId]
	if c == nil {
		return nil, status.Error(codes.NotFound, "no such container")
	}
	return &cri.ContainerStatusResponse{Status: proto.CloneOf(c), Info: r.info}, nil
}

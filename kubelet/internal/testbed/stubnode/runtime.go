package stubnode

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"k8s.io/apimachinery/pkg/labels"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
)

// Image is on the node from the start, for every pod.
const Image = "app"

// Runtime is a CRI runtime in memory. Its containers run until they are stopped, or a test ends them.
type Runtime struct {
	runtimeapi.UnimplementedRuntimeServiceServer
	runtimeapi.UnimplementedImageServiceServer

	mu         sync.Mutex
	made       int
	sandboxes  map[string]*runtimeapi.PodSandbox
	containers map[string]*container
	images     map[string]*runtimeapi.Image
	history    []string
	intercept  func(request any) (reply any, err error)
}

type container struct {
	*runtimeapi.ContainerStatus
	sandbox string
}

// Intercept has f see each request first. A reply or an error from it stands for the runtime's.
func (r *Runtime) Intercept(f func(request any) (reply any, err error)) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.intercept = f
}

// serve gives each call the lock, and sends a copy of its reply.
func (r *Runtime) serve(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	r.mu.Lock()
	intercept := r.intercept
	r.mu.Unlock()
	if intercept != nil {
		if reply, err := intercept(request); reply != nil || err != nil {
			return reply, err
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	reply, err := handle(ctx, request)
	if err != nil {
		return nil, err
	}
	return proto.Clone(reply.(proto.Message)), nil
}

// History lists what has been done to containers and images, such as "start db", "stop db" or "kill db".
func (r *Runtime) History() []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.history)
}

// Holds counts the sandboxes and containers, running or not.
func (r *Runtime) Holds() (sandboxes, containers int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.sandboxes), len(r.containers)
}

// Exit ends the running containers of that name.
func (r *Runtime) Exit(name string, code int32) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, c := range r.containers {
		if c.Metadata.Name == name {
			c.exit(code)
		}
	}
}

// Forget loses every sandbox and container.
func (r *Runtime) Forget() {
	r.mu.Lock()
	defer r.mu.Unlock()
	clear(r.sandboxes)
	clear(r.containers)
}

func (c *container) exit(code int32) {
	if c.State == runtimeapi.ContainerState_CONTAINER_RUNNING {
		c.State, c.ExitCode, c.FinishedAt = runtimeapi.ContainerState_CONTAINER_EXITED, code, time.Now().UnixNano()
	}
}

func (r *Runtime) newID() string {
	r.made++
	return fmt.Sprint("id", r.made)
}

func notFound(id string) error { return status.Errorf(codes.NotFound, "there is no %s", id) }

func matches(selector, set map[string]string) bool {
	return labels.SelectorFromSet(selector).Matches(labels.Set(set))
}

// Version does not say containerd, whose own API a kubelet would then call.
func (*Runtime) Version(context.Context, *runtimeapi.VersionRequest) (*runtimeapi.VersionResponse, error) {
	return &runtimeapi.VersionResponse{RuntimeName: "stub", RuntimeVersion: "1"}, nil
}

// RunPodSandbox implements CRI.
func (r *Runtime) RunPodSandbox(_ context.Context, q *runtimeapi.RunPodSandboxRequest) (*runtimeapi.RunPodSandboxResponse, error) {
	id := r.newID()
	r.sandboxes[id] = &runtimeapi.PodSandbox{Id: id, Metadata: q.Config.Metadata, Labels: q.Config.Labels}
	return &runtimeapi.RunPodSandboxResponse{PodSandboxId: id}, nil
}

// StopPodSandbox implements CRI.
func (r *Runtime) StopPodSandbox(_ context.Context, q *runtimeapi.StopPodSandboxRequest) (*runtimeapi.StopPodSandboxResponse, error) {
	if r.sandboxes[q.PodSandboxId] == nil {
		return nil, notFound(q.PodSandboxId)
	}
	r.sandboxes[q.PodSandboxId].State = runtimeapi.PodSandboxState_SANDBOX_NOTREADY
	for _, c := range r.containers {
		if c.sandbox == q.PodSandboxId {
			c.exit(killed)
		}
	}
	return &runtimeapi.StopPodSandboxResponse{}, nil
}

// RemovePodSandbox implements CRI.
func (r *Runtime) RemovePodSandbox(_ context.Context, q *runtimeapi.RemovePodSandboxRequest) (*runtimeapi.RemovePodSandboxResponse, error) {
	delete(r.sandboxes, q.PodSandboxId)
	maps.DeleteFunc(r.containers, func(_ string, c *container) bool { return c.sandbox == q.PodSandboxId })
	return &runtimeapi.RemovePodSandboxResponse{}, nil
}

// ListPodSandbox implements CRI.
func (r *Runtime) ListPodSandbox(_ context.Context, q *runtimeapi.ListPodSandboxRequest) (*runtimeapi.ListPodSandboxResponse, error) {
	reply := &runtimeapi.ListPodSandboxResponse{}
	for _, s := range r.sandboxes {
		if state := q.Filter.GetState(); matches(q.Filter.GetLabelSelector(), s.Labels) && (state == nil || state.State == s.State) {
			reply.Items = append(reply.Items, s)
		}
	}
	return reply, nil
}

// PodSandboxStatus implements CRI. It names no process and no address.
func (r *Runtime) PodSandboxStatus(_ context.Context, q *runtimeapi.PodSandboxStatusRequest) (*runtimeapi.PodSandboxStatusResponse, error) {
	if s := r.sandboxes[q.PodSandboxId]; s != nil {
		return &runtimeapi.PodSandboxStatusResponse{Status: &runtimeapi.PodSandboxStatus{Id: s.Id, State: s.State}}, nil
	}
	return nil, notFound(q.PodSandboxId)
}

// CreateContainer implements CRI.
func (r *Runtime) CreateContainer(_ context.Context, q *runtimeapi.CreateContainerRequest) (*runtimeapi.CreateContainerResponse, error) {
	id, config := r.newID(), q.Config
	r.containers[id] = &container{&runtimeapi.ContainerStatus{
		Id: id, Metadata: config.Metadata, Labels: config.Labels, Annotations: config.Annotations, ImageRef: config.Image.Image,
	}, q.PodSandboxId}
	return &runtimeapi.CreateContainerResponse{ContainerId: id}, nil
}

// StartContainer implements CRI.
func (r *Runtime) StartContainer(_ context.Context, q *runtimeapi.StartContainerRequest) (*runtimeapi.StartContainerResponse, error) {
	c := r.containers[q.ContainerId]
	if c == nil {
		return nil, notFound(q.ContainerId)
	}
	c.State, c.StartedAt = runtimeapi.ContainerState_CONTAINER_RUNNING, time.Now().UnixNano()
	r.history = append(r.history, "start "+c.Metadata.Name)
	return &runtimeapi.StartContainerResponse{}, nil
}

// killed is the status after SIGKILL.
const killed = 137

// StopContainer implements CRI. A container that is given any time exits with 0, as a database does.
func (r *Runtime) StopContainer(_ context.Context, q *runtimeapi.StopContainerRequest) (*runtimeapi.StopContainerResponse, error) {
	c := r.containers[q.ContainerId]
	if c == nil {
		return nil, notFound(q.ContainerId)
	}
	if q.Timeout > 0 {
		c.exit(0)
		r.history = append(r.history, "stop "+c.Metadata.Name)
	} else {
		c.exit(killed)
		r.history = append(r.history, "kill "+c.Metadata.Name)
	}
	return &runtimeapi.StopContainerResponse{}, nil
}

// RemoveContainer implements CRI.
func (r *Runtime) RemoveContainer(_ context.Context, q *runtimeapi.RemoveContainerRequest) (*runtimeapi.RemoveContainerResponse, error) {
	delete(r.containers, q.ContainerId)
	return &runtimeapi.RemoveContainerResponse{}, nil
}

// ListContainers implements CRI.
func (r *Runtime) ListContainers(_ context.Context, q *runtimeapi.ListContainersRequest) (*runtimeapi.ListContainersResponse, error) {
	reply := &runtimeapi.ListContainersResponse{}
	for _, c := range r.containers {
		if state := q.Filter.GetState(); matches(q.Filter.GetLabelSelector(), c.Labels) && (state == nil || state.State == c.State) {
			reply.Containers = append(reply.Containers, &runtimeapi.Container{Id: c.Id, PodSandboxId: c.sandbox, Metadata: c.Metadata, State: c.State})
		}
	}
	return reply, nil
}

// ContainerStatus implements CRI. It names no process.
func (r *Runtime) ContainerStatus(_ context.Context, q *runtimeapi.ContainerStatusRequest) (*runtimeapi.ContainerStatusResponse, error) {
	if c := r.containers[q.ContainerId]; c != nil {
		return &runtimeapi.ContainerStatusResponse{Status: c.ContainerStatus}, nil
	}
	return nil, notFound(q.ContainerId)
}

// ExecSync implements CRI. Every command succeeds, but for false.
func (r *Runtime) ExecSync(_ context.Context, q *runtimeapi.ExecSyncRequest) (*runtimeapi.ExecSyncResponse, error) {
	r.history = append(r.history, "exec "+q.Cmd[0])
	if q.Cmd[0] == "false" {
		return &runtimeapi.ExecSyncResponse{ExitCode: 1}, nil
	}
	return &runtimeapi.ExecSyncResponse{}, nil
}

// PullImage implements CRI. An image's id is its name.
func (r *Runtime) PullImage(_ context.Context, q *runtimeapi.PullImageRequest) (*runtimeapi.PullImageResponse, error) {
	name := q.Image.Image
	r.images[name] = &runtimeapi.Image{Id: name, RepoDigests: []string{name + "@sha256:0"}}
	r.history = append(r.history, "pull "+name)
	return &runtimeapi.PullImageResponse{ImageRef: name}, nil
}

// ImageStatus implements CRI.
func (r *Runtime) ImageStatus(_ context.Context, q *runtimeapi.ImageStatusRequest) (*runtimeapi.ImageStatusResponse, error) {
	return &runtimeapi.ImageStatusResponse{Image: r.images[q.Image.Image]}, nil
}

// ListImages implements CRI.
func (r *Runtime) ListImages(context.Context, *runtimeapi.ListImagesRequest) (*runtimeapi.ListImagesResponse, error) {
	return &runtimeapi.ListImagesResponse{Images: slices.Collect(maps.Values(r.images))}, nil
}

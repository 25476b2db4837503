package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sync/errgroup"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/testbed/berthnode"
)

// bare is the baseline: the three calls that give a running container.
type bare struct {
	runtimeapi.RuntimeServiceClient
	network runtimeapi.NamespaceMode
}

func dialBare(path string, network runtimeapi.NamespaceMode) (bare, error) {
	conn, err := socket.GRPC(path)
	return bare{runtimeapi.NewRuntimeServiceClient(conn), network}, err
}

// time starts that many pods at once, and then removes them.
func (b bare) time(ctx context.Context, pods int) (time.Duration, error) {
	began := time.Now()
	var starts errgroup.Group
	for i := range pods {
		starts.Go(func() error { return b.start(ctx, fmt.Sprint("bare-", i)) })
	}
	err := starts.Wait()
	return time.Since(began), errors.Join(err, b.clear(ctx))
}

// clear removes every pod of the runtime, which is this program's own.
func (b bare) clear(ctx context.Context) error {
	list, err := b.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{})
	var removals errgroup.Group
	removals.SetLimit(8)
	for _, sandbox := range list.GetItems() {
		removals.Go(func() error {
			_, err := b.StopPodSandbox(ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: sandbox.Id})
			if err == nil {
				_, err = b.RemovePodSandbox(ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: sandbox.Id})
			}
			return err
		})
	}
	return errors.Join(err, removals.Wait())
}

func (b bare) start(ctx context.Context, name string) error {
	namespaces := &runtimeapi.NamespaceOption{Pid: runtimeapi.NamespaceMode_CONTAINER, Network: b.network}
	config := &runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Name: name, Namespace: "by-hand", Uid: name}, LogDirectory: os.TempDir(),
		Linux: &runtimeapi.LinuxPodSandboxConfig{SecurityContext: &runtimeapi.LinuxSandboxSecurityContext{NamespaceOptions: namespaces}},
	}
	sandbox, err := b.RunPodSandbox(ctx, &runtimeapi.RunPodSandboxRequest{Config: config})
	if err != nil {
		return err
	}
	created, err := b.CreateContainer(ctx, &runtimeapi.CreateContainerRequest{PodSandboxId: sandbox.PodSandboxId, SandboxConfig: config, Config: &runtimeapi.ContainerConfig{
		Metadata: &runtimeapi.ContainerMetadata{Name: "c"}, Image: &runtimeapi.ImageSpec{Image: berthnode.Image},
		Command: []string{"sleep", "99999"}, LogPath: name + ".log",
		Linux: &runtimeapi.LinuxContainerConfig{SecurityContext: &runtimeapi.LinuxContainerSecurityContext{NamespaceOptions: namespaces}},
	}})
	if err == nil {
		_, err = b.StartContainer(ctx, &runtimeapi.StartContainerRequest{ContainerId: created.ContainerId})
	}
	return err
}

// process returns the container of a pod that has one, and its first process.
func (b bare) process(ctx context.Context, pod string) (id string, pid int, _ error) {
	list, err := b.ListContainers(ctx, &runtimeapi.ListContainersRequest{
		Filter: &runtimeapi.ContainerFilter{LabelSelector: map[string]string{"io.kubernetes.pod.name": pod}},
	})
	if len(list.GetContainers()) != 1 {
		return "", 0, errors.Join(err, fmt.Errorf("pod %s has %d containers", pod, len(list.GetContainers())))
	}
	id = list.Containers[0].Id
	reply, err := b.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: id, Verbose: true})
	var info struct{ PID int }
	if err != nil || json.Unmarshal([]byte(reply.Info["info"]), &info) != nil || info.PID <= 1 {
		return "", 0, errors.Join(err, fmt.Errorf("the runtime names no process of pod %s", pod))
	}
	return id, info.PID, nil
}

func (b bare) exited(ctx context.Context, id string) bool {
	reply, _ := b.ContainerStatus(ctx, &runtimeapi.ContainerStatusRequest{ContainerId: id}) // The caller asks again.
	return reply.GetStatus().GetState() == runtimeapi.ContainerState_CONTAINER_EXITED
}

// empty reports whether the runtime has no pod that runs.
func (b bare) empty(ctx context.Context) bool {
	list, err := b.ListPodSandbox(ctx, &runtimeapi.ListPodSandboxRequest{
		Filter: &runtimeapi.PodSandboxFilter{State: &runtimeapi.PodSandboxStateValue{State: runtimeapi.PodSandboxState_SANDBOX_READY}},
	})
	return err == nil && len(list.Items) == 0
}

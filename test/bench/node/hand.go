package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/testbed/berthnode"
)

// hand is the baseline: the fewest calls and commands that give a running container.
type hand struct {
	runtime runtimeapi.RuntimeServiceClient
	// dir lies where containerd sees new mounts.
	dir string
}

func newHand(root string) (hand, error) {
	conn, err := socket.GRPC(filepath.Join(root, "containerd", "containerd.sock"))
	return hand{runtimeapi.NewRuntimeServiceClient(conn), filepath.Join(root, "kubelet", "by-hand")}, err
}

func commands(ctx context.Context, argvs ...[]string) error {
	for _, argv := range argvs {
		if _, err := command.Run(ctx, argv[0], argv[1:]...); err != nil {
			return err
		}
	}
	return nil
}

func (h hand) start(ctx context.Context, name string, withClaim bool) (func() error, error) {
	file, target := filepath.Join(h.dir, "volume.img"), filepath.Join(h.dir, "volume")
	if err := os.MkdirAll(target, 0o700); err != nil {
		return nil, err
	}
	namespaces := &runtimeapi.NamespaceOption{Pid: runtimeapi.NamespaceMode_CONTAINER}
	container := &runtimeapi.ContainerConfig{
		Metadata: &runtimeapi.ContainerMetadata{Name: "c"}, Image: &runtimeapi.ImageSpec{Image: berthnode.Image},
		Command: []string{"sleep", "9999"}, LogPath: "c.log",
		Linux: &runtimeapi.LinuxContainerConfig{SecurityContext: &runtimeapi.LinuxContainerSecurityContext{NamespaceOptions: namespaces}},
	}
	var cleanup [][]string
	if withClaim {
		err := commands(ctx,
			[]string{"fallocate", "-l", fmt.Sprint(claimBytes), file},
			[]string{"mkfs.ext4", "-q", "-b", "4096", "-E", "nodiscard", file},
			[]string{"mount", "-o", "loop", file, target},
		)
		if err != nil {
			return nil, err
		}
		container.Mounts, cleanup = []*runtimeapi.Mount{{HostPath: target, ContainerPath: "/data"}}, [][]string{{"umount", target}, {"rm", file}}
	}
	config := &runtimeapi.PodSandboxConfig{
		Metadata: &runtimeapi.PodSandboxMetadata{Name: name, Namespace: "by-hand", Uid: name}, Hostname: name, LogDirectory: h.dir,
		Linux: &runtimeapi.LinuxPodSandboxConfig{SecurityContext: &runtimeapi.LinuxSandboxSecurityContext{NamespaceOptions: namespaces}},
	}
	sandbox, err := h.runtime.RunPodSandbox(ctx, &runtimeapi.RunPodSandboxRequest{Config: config})
	if err != nil {
		return nil, err
	}
	created, err := h.runtime.CreateContainer(ctx, &runtimeapi.CreateContainerRequest{PodSandboxId: sandbox.PodSandboxId, SandboxConfig: config, Config: container})
	if err == nil {
		_, err = h.runtime.StartContainer(ctx, &runtimeapi.StartContainerRequest{ContainerId: created.ContainerId})
	}
	return func() error {
		_, stop := h.runtime.StopPodSandbox(ctx, &runtimeapi.StopPodSandboxRequest{PodSandboxId: sandbox.PodSandboxId})
		_, remove := h.runtime.RemovePodSandbox(ctx, &runtimeapi.RemovePodSandboxRequest{PodSandboxId: sandbox.PodSandboxId})
		return errors.Join(stop, remove, commands(ctx, cleanup...))
	}, err
}

package cri

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/host/cgroup"
)

// Health returns the runtime's name and version as a Node shows them, and why it cannot run pods.
func (r *Runtime) Health(ctx context.Context) (version string, err error) {
	about, err := call(ctx, r.runtime.Version, &runtimeapi.VersionRequest{})
	if err != nil {
		return "", fmt.Errorf("the container runtime does not answer: %w", err)
	}
	reply, err := call(ctx, r.runtime.Status, &runtimeapi.StatusRequest{})
	for _, c := range reply.GetStatus().GetConditions() {
		if (c.Type == runtimeapi.RuntimeReady || c.Type == runtimeapi.NetworkReady) && !c.Status {
			err = fmt.Errorf("the container runtime reports %s=false: %s", c.Type, c.Message)
		}
	}
	return about.RuntimeName + "://" + about.RuntimeVersion, err
}

// SetPodCIDR tells the runtime the node's addresses, for a network configuration that uses them.
func (r *Runtime) SetPodCIDR(ctx context.Context, cidrs string) error {
	_, err := call(ctx, r.runtime.UpdateRuntimeConfig, &runtimeapi.UpdateRuntimeConfigRequest{
		RuntimeConfig: &runtimeapi.RuntimeConfig{NetworkConfig: &runtimeapi.NetworkConfig{PodCidr: cidrs}},
	})
	return err
}

// Usage returns what the runtime has measured, by run. It has little without cgroups.
func (r *Runtime) Usage(ctx context.Context) (map[string]*runtimeapi.ContainerStats, error) {
	reply, err := call(ctx, r.runtime.ListContainerStats, &runtimeapi.ListContainerStatsRequest{
		Filter: &runtimeapi.ContainerStatsFilter{LabelSelector: map[string]string{labelKubelet: r.owner}},
	})
	usage := map[string]*runtimeapi.ContainerStats{}
	for _, stats := range reply.GetStats() {
		usage[stats.GetAttributes().GetId()] = stats
	}
	return usage, err
}

// Name returns the runtime's name.
func (r *Runtime) Name(ctx context.Context) (string, error) {
	reply, err := call(ctx, r.runtime.Version, &runtimeapi.VersionRequest{})
	return reply.GetRuntimeName(), err
}

// HasCDI says whether the runtime is known to resolve CDI devices. Before
// version 2, containerd drops them unless it was configured not to.
func (r *Runtime) HasCDI(ctx context.Context) bool {
	reply, err := call(ctx, r.runtime.Version, &runtimeapi.VersionRequest{})
	old := strings.HasPrefix(strings.TrimPrefix(reply.GetRuntimeVersion(), "v"), "1.")
	return err == nil && (reply.GetRuntimeName() == "cri-o" || reply.GetRuntimeName() == "containerd" && !old)
}

// CgroupDriver asks the runtime how it makes cgroups.
func (r *Runtime) CgroupDriver(ctx context.Context) (cgroup.Driver, error) {
	reply, err := call(ctx, r.runtime.RuntimeConfig, &runtimeapi.RuntimeConfigRequest{})
	switch {
	case err != nil && !hasCode(err, codes.Unimplemented):
		return "", fmt.Errorf("ask the runtime for its cgroup driver: %w", err)
	case reply.GetLinux() == nil:
		return r.configuredDriver(ctx)
	case reply.Linux.CgroupDriver == runtimeapi.CgroupDriver_SYSTEMD:
		return cgroup.Systemd, nil
	}
	return cgroup.Cgroupfs, nil
}

// configuredDriver reads the configuration that containerd shows, since before version 2 it cannot be asked.
func (r *Runtime) configuredDriver(ctx context.Context) (cgroup.Driver, error) {
	reply, err := call(ctx, r.runtime.Status, &runtimeapi.StatusRequest{Verbose: true})
	if err != nil {
		return "", fmt.Errorf("ask the runtime for its configuration: %w", err)
	}
	var config struct {
		Containerd struct {
			DefaultRuntimeName string
			Runtimes           map[string]struct{ Options struct{ SystemdCgroup bool } }
		}
	}
	_ = json.Unmarshal([]byte(reply.Info["config"]), &config) // A runtime that does not say has the default.
	if c := config.Containerd; c.Runtimes[c.DefaultRuntimeName].Options.SystemdCgroup {
		return cgroup.Systemd, nil
	}
	return cgroup.Cgroupfs, nil
}

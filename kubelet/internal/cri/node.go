package cri

import (
	"context"
	"fmt"

	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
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

// PID returns a run's first process, or 0 if the runtime names none.
func (r *Runtime) PID(ctx context.Context, id string) int {
	reply, _ := call(ctx, r.runtime.ContainerStatus, &runtimeapi.ContainerStatusRequest{ContainerId: id, Verbose: true})
	return pidOf(reply.GetInfo())
}

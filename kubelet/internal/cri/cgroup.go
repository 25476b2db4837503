package cri

import (
	"context"
	"encoding/json"
	"fmt"

	"google.golang.org/grpc/codes"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/internal/host/cgroup"
)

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

package generic

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/driver/device/server"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
)

// plugin offers one resource.
type plugin struct {
	server        *server.Server
	resource, dir string
	guard         guard
	log           *slog.Logger
	// faults holds those that were last logged.
	faults map[string]bool

	mu sync.Mutex
	// bundles holds by ID what was found, offered or not, and what has gone while a pod holds it.
	bundles map[string]bundle
}

func newPlugin(resource, dir string, guard guard, log *slog.Logger) *plugin {
	p := &plugin{resource: resource, dir: dir, guard: guard, log: log.With("resource", resource)}
	p.server = server.New(server.Config{
		Resource: resource,
		Dir:      dir,
		Allocate: p.allocate,
		PreStart: p.preStart,
		Log:      log,
	})
	return p
}

// refresh lists what the host has now. Calls must not overlap.
func (p *plugin) refresh(s spec) error {
	bundles, health, faults := map[string]bundle{}, map[string]string{}, map[string]bool{}
	for _, b := range p.guard.discover(s) {
		if len(bundles)+b.count > maxDevices {
			faults[fmt.Sprintf("a kubelet can list only %d devices of one resource", maxDevices)] = true
			break
		}
		state := pluginapi.Healthy
		if err := p.guard.check(b); err != nil {
			state, faults[err.Error()] = "", true
		} else if err := b.fault(); err != nil {
			state, faults[err.Error()] = pluginapi.Unhealthy, true
		}
		for replica := range b.count {
			id := b.id(replica)
			if bundles[id] = b; state != "" {
				health[id] = state
			}
		}
	}
	held := p.held()
	p.mu.Lock()
	for _, id := range held {
		// The kubelet shows an unhealthy device in its pod's status; one that is unlisted, it does not.
		if last, known := p.bundles[id]; known && health[id] == "" && len(health) < maxDevices {
			bundles[id], health[id] = last, pluginapi.Unhealthy
		}
	}
	p.bundles = bundles
	p.mu.Unlock()
	for fault := range faults {
		if !p.faults[fault] {
			p.log.Warn("A device is not offered", "cause", fault)
		}
	}
	p.faults = faults
	var devices []*pluginapi.Device
	for _, id := range slices.Sorted(maps.Keys(health)) {
		devices = append(devices, &pluginapi.Device{ID: id, Health: health[id]})
	}
	return p.server.SetDevices(devices)
}

// held returns the IDs that the kubelet has given out, as far as can be told.
func (p *plugin) held() []string {
	grants, _ := checkpoint.Read(p.dir)
	var ids []string
	for _, g := range grants {
		if g.Resource == p.resource {
			ids = append(ids, g.Devices.IDs()...)
		}
	}
	return ids
}

func (p *plugin) bundle(id string) (bundle, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	b, found := p.bundles[id]
	return b, found
}

func (p *plugin) allocate(_ context.Context, ids []string) (*pluginapi.ContainerAllocateResponse, error) {
	if err := p.check(ids); err != nil {
		return nil, err
	}
	response := new(pluginapi.ContainerAllocateResponse)
	given := map[string]string{}
	for _, id := range ids {
		b, found := p.bundle(id)
		if !found {
			return nil, status.Errorf(codes.NotFound, "%s has no device %q", p.resource, id)
		}
		for _, f := range b.files {
			target := f.ContainerPath
			if other, taken := given[target]; taken && other != f.HostPath {
				// A kubelet drops the second too, without a word to the pod.
				p.log.Warn("A container gets only one of two files; end their mountPath with a slash", "mountPath", target, "gets", other, "lacks", f.HostPath)
			}
			if given[target] != "" {
				continue
			}
			if given[target] = f.HostPath; f.Mount {
				response.Mounts = append(response.Mounts, &pluginapi.Mount{HostPath: f.HostPath, ContainerPath: target, ReadOnly: f.ReadOnly})
			} else {
				response.Devices = append(response.Devices, &pluginapi.DeviceSpec{HostPath: f.HostPath, ContainerPath: target, Permissions: f.Permissions})
			}
		}
	}
	return response, nil
}

// check looks again, because a path may have come to mean a Pool's disk since it was listed.
func (p *plugin) check(ids []string) error {
	for _, id := range ids {
		if b, found := p.bundle(id); found {
			if err := p.guard.check(b); err != nil {
				return status.Errorf(codes.FailedPrecondition, "%s: %v", p.resource, err)
			}
		}
	}
	return nil
}

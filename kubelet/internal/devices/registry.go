package devices

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/model/podspec"
)

// callTimeout bounds every call to a plugin but ListAndWatch.
const callTimeout = pluginapi.KubeletPreStartContainerRPCTimeoutInSecs * time.Second

// plugin is one registration. All but client and hangUp is guarded by Manager.mu.
type plugin struct {
	client pluginapi.DevicePluginClient
	hangUp context.CancelFunc
	// options is nil until the plugin has answered, and outlives its connection.
	options *pluginapi.DevicePluginOptions
	// live holds from the first device list until the connection ends.
	live bool
	// healthy is replaced, never changed.
	healthy []device
	total   int
}

type device struct {
	id string
	// nodes are the NUMA nodes that it is close to, sorted.
	nodes []int64
}

// Run accepts plugins on kubelet.sock until ctx ends. It first deletes the
// directory's sockets, which is how plugins learn to register again.
func (m *Manager) Run(ctx context.Context) error {
	path := filepath.Join(m.config.Dir, filepath.Base(pluginapi.KubeletSocket))
	if socket.Live(ctx, path) {
		return fmt.Errorf("another kubelet serves %s", path)
	}
	if err := removeSockets(m.config.Dir); err != nil {
		return err
	}
	listener, err := socket.Listen(path)
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(ctx)
	r := &registry{manager: m, ctx: ctx}
	rpc := grpc.NewServer(grpc.WaitForHandlers(true))
	pluginapi.RegisterRegistrationServer(rpc, r)
	err = socket.ServeGRPC(ctx, rpc, listener)
	cancel()
	r.done.Wait()
	return err
}

func removeSockets(dir string) error {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if entry.Type() == fs.ModeSocket {
			err = errors.Join(err, files.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	return err
}

// registry is the Registration service of one Run.
type registry struct {
	pluginapi.UnimplementedRegistrationServer
	manager *Manager
	ctx     context.Context
	done    sync.WaitGroup
}

// Register replaces the resource's plugin, if it has one.
func (r *registry) Register(_ context.Context, request *pluginapi.RegisterRequest) (*pluginapi.Empty, error) {
	m, resource := r.manager, request.ResourceName
	if request.Version != pluginapi.Version {
		return nil, status.Errorf(codes.InvalidArgument, "API version %q is not supported: use %s", request.Version, pluginapi.Version)
	}
	if err := podspec.CheckResourceName(resource); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	if !filepath.IsLocal(request.Endpoint) {
		return nil, status.Errorf(codes.InvalidArgument, "endpoint %q is not the name of a socket in %s", request.Endpoint, m.config.Dir)
	}
	conn, err := socket.GRPC(filepath.Join(m.config.Dir, request.Endpoint))
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(r.ctx)
	p := &plugin{client: pluginapi.NewDevicePluginClient(conn), hangUp: cancel}
	m.mu.Lock()
	if old := m.plugins[resource]; old != nil {
		old.hangUp()
	}
	m.plugins[resource] = p
	m.mu.Unlock()
	r.done.Go(func() {
		defer cancel()
		err := m.follow(ctx, p)
		m.mu.Lock()
		p.live, p.healthy, p.total = false, nil, 0
		m.mu.Unlock()
		_ = conn.Close() // This also ends the calls that a hung plugin holds.
		if ctx.Err() == nil {
			m.config.Log.Info("a device plugin has left", "resource", resource, "cause", err)
			m.config.OnChange()
		}
	})
	return new(pluginapi.Empty), nil
}

// follow keeps p's device list current, and returns why it no longer can.
func (m *Manager) follow(ctx context.Context, p *plugin) error {
	// Some plugins register just before they listen.
	call, cancel := context.WithTimeout(ctx, callTimeout)
	options, err := p.client.GetDevicePluginOptions(call, new(pluginapi.Empty), grpc.WaitForReady(true))
	cancel()
	if err != nil {
		return err
	}
	stream, err := p.client.ListAndWatch(ctx, new(pluginapi.Empty))
	if err != nil {
		return err
	}
	for {
		list, err := stream.Recv()
		if err != nil {
			return err
		}
		healthy, total := healthyDevices(list.Devices)
		m.mu.Lock()
		p.options, p.live, p.healthy, p.total = options, true, healthy, total
		m.mu.Unlock()
		m.config.OnChange()
	}
}

// healthyDevices keeps the plugin's order. An ID that is listed twice counts once.
func healthyDevices(list []*pluginapi.Device) (healthy []device, total int) {
	seen := make(map[string]bool, len(list))
	for _, d := range list {
		if !seen[d.ID] && d.Health == pluginapi.Healthy {
			var nodes []int64
			for _, node := range d.Topology.GetNodes() {
				nodes = append(nodes, node.ID)
			}
			slices.Sort(nodes)
			healthy = append(healthy, device{d.ID, slices.Compact(nodes)})
		}
		seen[d.ID] = true
	}
	return healthy, len(seen)
}

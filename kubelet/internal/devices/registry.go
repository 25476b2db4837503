package devices

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/registry"
)

// callTimeout bounds every call to a plugin but ListAndWatch.
const callTimeout = pluginapi.KubeletPreStartContainerRPCTimeoutInSecs * time.Second

// plugin is one registration. All but client, hangUp and gone is guarded by Manager.mu.
type plugin struct {
	client pluginapi.DevicePluginClient
	hangUp context.CancelFunc
	// gone is closed once the connection has ended.
	gone chan struct{}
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
	r := &registrar{manager: m, ctx: ctx}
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

// registrar is the Registration service of one Run.
type registrar struct {
	pluginapi.UnimplementedRegistrationServer
	manager *Manager
	ctx     context.Context
	done    sync.WaitGroup
}

// Register replaces the resource's plugin, if it has one.
func (r *registrar) Register(_ context.Context, request *pluginapi.RegisterRequest) (*pluginapi.Empty, error) {
	dir := r.manager.config.Dir
	if err := checkPlugin(request.ResourceName, request.Version); err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	if !filepath.IsLocal(request.Endpoint) {
		return nil, status.Errorf(codes.InvalidArgument, "endpoint %q is not the name of a socket in %s", request.Endpoint, dir)
	}
	p, err := r.manager.connect(r.ctx, request.ResourceName, filepath.Join(dir, request.Endpoint))
	if err != nil {
		return nil, err
	}
	r.done.Go(func() { <-p.gone })
	return new(pluginapi.Empty), nil
}

// Register implements registry.Handler, for the plugins that put a socket in the plugin registry. Such a plugin's name is its resource.
func (m *Manager) Register(ctx context.Context, found registry.Plugin) error {
	if err := checkPlugin(found.Name, found.Versions...); err != nil {
		return err
	}
	p, err := m.connect(ctx, found.Name, strings.TrimPrefix(found.Endpoint, "unix://"))
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.registered[found.Socket] = p
	return nil
}

// Deregister implements registry.Handler.
func (m *Manager) Deregister(found registry.Plugin) {
	m.mu.Lock()
	p := m.registered[found.Socket]
	delete(m.registered, found.Socket)
	m.mu.Unlock()
	p.hangUp()
	<-p.gone
	m.config.OnChange()
}

func checkPlugin(resource string, versions ...string) error {
	if !slices.Contains(versions, pluginapi.Version) {
		return fmt.Errorf("API version %q is not supported: use %s", strings.Join(versions, ", "), pluginapi.Version)
	}
	return podspec.CheckResourceName(resource)
}

// connect makes the plugin at endpoint the resource's, and follows it until ctx ends or it leaves.
func (m *Manager) connect(ctx context.Context, resource, endpoint string) (*plugin, error) {
	conn, err := socket.GRPC(endpoint)
	if err != nil {
		return nil, err
	}
	m.noteServed(resource)
	ctx, cancel := context.WithCancel(ctx)
	p := &plugin{client: pluginapi.NewDevicePluginClient(conn), hangUp: cancel, gone: make(chan struct{})}
	m.mu.Lock()
	if old := m.plugins[resource]; old != nil {
		old.hangUp()
	}
	m.plugins[resource] = p
	m.mu.Unlock()
	go func() {
		defer close(p.gone)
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
	}()
	return p, nil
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

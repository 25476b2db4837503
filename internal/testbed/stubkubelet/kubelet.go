// Package stubkubelet lets a test make a kubelet's calls to device plugins by
// hand, over the real sockets. It grants nothing and keeps no checkpoint.
package stubkubelet

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"google.golang.org/grpc"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/testbed"
)

// Kubelet accepts every plugin, and follows its device list.
type Kubelet struct {
	pluginapi.UnimplementedRegistrationServer
	t      testing.TB
	dir    string
	rpc    *grpc.Server
	ctx    context.Context
	cancel context.CancelFunc
	done   sync.WaitGroup

	mu            sync.Mutex
	plugins       map[string]*plugin
	registrations int
}

type plugin struct {
	client pluginapi.DevicePluginClient
	// list is nil before the first one, and after the stream has ended.
	list *pluginapi.ListAndWatchResponse
}

// Start serves kubelet.sock in dir, until Stop or the end of the test.
func Start(t testing.TB, dir string) *Kubelet {
	t.Helper()
	listener, err := socket.Listen(filepath.Join(dir, "kubelet.sock"))
	if err != nil {
		t.Fatal(err)
	}
	k := &Kubelet{t: t, dir: dir, rpc: grpc.NewServer(grpc.WaitForHandlers(true)), plugins: map[string]*plugin{}}
	k.ctx, k.cancel = context.WithCancel(context.Background())
	pluginapi.RegisterRegistrationServer(k.rpc, k)
	k.done.Go(func() { _ = k.rpc.Serve(listener) })
	t.Cleanup(k.Stop)
	return k
}

// Stop hangs up on every plugin, and leaves their sockets.
func (k *Kubelet) Stop() {
	k.rpc.Stop()
	k.cancel()
	k.done.Wait()
}

// Register implements the Registration service.
func (k *Kubelet) Register(_ context.Context, request *pluginapi.RegisterRequest) (*pluginapi.Empty, error) {
	conn, err := socket.GRPC(filepath.Join(k.dir, request.Endpoint))
	if err != nil {
		return nil, err
	}
	p := &plugin{client: pluginapi.NewDevicePluginClient(conn)}
	k.mu.Lock()
	k.plugins[request.ResourceName] = p
	k.registrations++
	k.mu.Unlock()
	k.done.Go(func() {
		defer conn.Close()
		stream, err := p.client.ListAndWatch(k.ctx, new(pluginapi.Empty), grpc.MaxCallRecvMsgSize(4<<20))
		for err == nil {
			var list *pluginapi.ListAndWatchResponse
			list, err = stream.Recv()
			k.mu.Lock()
			p.list = list
			k.mu.Unlock()
		}
	})
	return new(pluginapi.Empty), nil
}

// Registrations counts the calls to Register.
func (k *Kubelet) Registrations() int {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.registrations
}

func (k *Kubelet) plugin(resource string) plugin {
	k.mu.Lock()
	defer k.mu.Unlock()
	if p := k.plugins[resource]; p != nil {
		return *p
	}
	return plugin{}
}

// Await waits until resource lists so many devices, and returns the healthy IDs, sorted.
func (k *Kubelet) Await(resource string, healthy, unhealthy int) []string {
	k.t.Helper()
	var ids []string
	testbed.Eventually(k.t, func() error {
		list := k.plugin(resource).list
		if list == nil {
			return fmt.Errorf("no plugin lists %s", resource)
		}
		if ids = healthyIDs(list); len(ids) != healthy || len(list.Devices) != healthy+unhealthy {
			return fmt.Errorf("%s has %d healthy devices of %d, want %d of %d", resource, len(ids), len(list.Devices), healthy, healthy+unhealthy)
		}
		return nil
	})
	return ids
}

// Healthy returns the healthy IDs that resource lists now, sorted.
func (k *Kubelet) Healthy(resource string) []string { return healthyIDs(k.plugin(resource).list) }

func healthyIDs(list *pluginapi.ListAndWatchResponse) (ids []string) {
	for _, d := range list.GetDevices() {
		if d.Health == pluginapi.Healthy {
			ids = append(ids, d.ID)
		}
	}
	slices.Sort(ids)
	return ids
}

// AwaitGone waits until no plugin lists resource.
func (k *Kubelet) AwaitGone(resource string) {
	k.t.Helper()
	testbed.Eventually(k.t, func() error {
		if k.plugin(resource).list != nil {
			return fmt.Errorf("%s is still listed", resource)
		}
		return nil
	})
}

// Client returns the connection to the plugin of resource, which has registered.
func (k *Kubelet) Client(resource string) pluginapi.DevicePluginClient {
	return k.plugin(resource).client
}

// Allocate asks the plugin of resource for these devices, for one container.
func (k *Kubelet) Allocate(resource string, ids ...string) (*pluginapi.ContainerAllocateResponse, error) {
	response, err := k.Client(resource).Allocate(k.ctx, &pluginapi.AllocateRequest{
		ContainerRequests: []*pluginapi.ContainerAllocateRequest{{DevicesIds: ids}},
	})
	if err != nil {
		return nil, err
	}
	return response.ContainerResponses[0], nil
}

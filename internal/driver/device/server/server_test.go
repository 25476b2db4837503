package server_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/driver/device/server"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/stubkubelet"
)

const resource = "example.com/disk"

// devices are healthy, but for the one named bad.
func devices(ids ...string) (all []*pluginapi.Device) {
	for _, id := range ids {
		all = append(all, &pluginapi.Device{ID: id, Health: map[bool]string{false: pluginapi.Healthy, true: pluginapi.Unhealthy}[id == "bad"]})
	}
	return all
}

func newServer(t *testing.T, dir string) (s *server.Server, allocations *atomic.Int32) {
	allocations = new(atomic.Int32)
	s = server.New(server.Config{
		Resource: resource, Dir: dir, Socket: "disk.sock", Log: slog.New(slog.DiscardHandler),
		Allocate: func(context.Context, []string) (*pluginapi.ContainerAllocateResponse, error) {
			allocations.Add(1)
			return &pluginapi.ContainerAllocateResponse{}, nil
		},
	})
	testbed.Check(t, s.SetDevices(devices("a", "b", "bad")))
	t.Cleanup(func() { testbed.Check(t, s.Stop()) })
	return s, allocations
}

func TestEachKubeletThatComesGetsTheCurrentList(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "not yet")
	s, _ := newServer(t, dir)
	testbed.Check(t, s.Serve())
	first := stubkubelet.Start(t, dir)
	first.Await(resource, 2, 1)
	testbed.Check(t, s.SetDevices(devices("c")))
	testbed.WantEqual(t, "the list", first.Await(resource, 1, 0), []string{"c"})
	first.Stop()
	testbed.Check(t, os.Remove(filepath.Join(dir, "disk.sock")))
	second := stubkubelet.Start(t, dir)
	second.Await(resource, 1, 0)
	testbed.Check(t, s.Stop())
	second.AwaitGone(resource)
}

func TestAListThatAKubeletCouldNotTakeLeavesTheLastInForce(t *testing.T) {
	s, _ := newServer(t, t.TempDir())
	huge := devices("huge")
	huge[0].Health = strings.Repeat("x", server.MaxListSize)
	for want, list := range map[string][]*pluginapi.Device{
		`ID "" must have`: devices(""), "1 to 63 characters": devices(strings.Repeat("x", 64)), `two devices have the ID "x"`: devices("x", "x"), "4 MiB": huge,
	} {
		testbed.WantError(t, s.SetDevices(list), want)
		testbed.Check(t, allocate(t, s, "a"))
	}
}

// allocate asks for one device for each container.
func allocate(t *testing.T, s *server.Server, ids ...string) error {
	request := new(pluginapi.AllocateRequest)
	for _, id := range ids {
		request.ContainerRequests = append(request.ContainerRequests, &pluginapi.ContainerAllocateRequest{DevicesIds: []string{id}})
	}
	_, err := s.Allocate(t.Context(), request)
	return err
}

func TestNothingIsAllocatedIfOneDeviceIsUnhealthyOrUnlisted(t *testing.T) {
	s, allocations := newServer(t, t.TempDir())
	testbed.WantError(t, allocate(t, s, "a", "bad"), "is unhealthy")
	testbed.WantError(t, allocate(t, s, "a", "gone"), `has no device "gone"`)
	testbed.Check(t, allocate(t, s, "a", "b"))
	testbed.WantEqual(t, "allocations", allocations.Load(), 2)
}

func TestThePreferredDevicesIncludeThoseThatMustBe(t *testing.T) {
	s, _ := newServer(t, t.TempDir())
	reply, err := s.GetPreferredAllocation(t.Context(), &pluginapi.PreferredAllocationRequest{ContainerRequests: []*pluginapi.ContainerPreferredAllocationRequest{
		{AvailableDeviceIDs: []string{"a", "b", "c", "d"}, MustIncludeDeviceIDs: []string{"b"}, AllocationSize: 3},
	}})
	testbed.Check(t, err)
	testbed.WantEqual(t, "the devices", reply.ContainerResponses[0].DeviceIDs, []string{"b", "a", "c"})
}

// stuckKubelet refuses disk.sock for good, as upstream's does after a registration that timed out.
type stuckKubelet struct {
	pluginapi.UnimplementedRegistrationServer
	accepted chan string
}

func (k stuckKubelet) Register(_ context.Context, r *pluginapi.RegisterRequest) (*pluginapi.Empty, error) {
	if r.Endpoint == "disk.sock" {
		return nil, errors.New("device plugin already connected")
	}
	k.accepted <- r.Endpoint
	return &pluginapi.Empty{}, nil
}

func TestASocketThatTheKubeletRefusesForGoodIsReplaced(t *testing.T) {
	dir, kubelet, rpc := t.TempDir(), stuckKubelet{accepted: make(chan string, 10)}, grpc.NewServer()
	pluginapi.RegisterRegistrationServer(rpc, kubelet)
	testbed.ServeGRPC(t, rpc, filepath.Join(dir, "kubelet.sock"))
	s, _ := newServer(t, dir)
	testbed.Check(t, s.Serve())
	sockets, err := filepath.Glob(filepath.Join(dir, "*"))
	testbed.Check(t, err)
	testbed.WantEqual(t, "the sockets", sockets, []string{filepath.Join(dir, <-kubelet.accepted), filepath.Join(dir, "kubelet.sock")})
}

func TestEachResourceHasASocketThatUpstreamsKubeletCanDial(t *testing.T) {
	seen := map[string]bool{}
	for _, name := range []string{"a.com/disk", "b.com/disk", fmt.Sprintf("a.com/%063d", 1), fmt.Sprintf("a.com/%063d", 2)} {
		path := pluginapi.DevicePluginPath + server.SocketName(name)
		if seen[path] || len(path) > 107 {
			t.Errorf("%s has the socket %s", name, path)
		}
		seen[path] = true
	}
}

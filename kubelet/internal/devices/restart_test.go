package devices_test

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/testing/protocmp"
	corev1 "k8s.io/api/core/v1"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/driver/device/server"
	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/kubelet/internal/devices"
)

func TestPodsKeepTheirDevicesBeforeAnyPluginReturns(t *testing.T) {
	n := newNode(t)
	started := make(chan []string, 2)
	config := server.Config{
		Resource: disk,
		PreStart: func(_ context.Context, ids []string) error { started <- ids; return nil },
		Allocate: func(context.Context, []string) (*pluginapi.ContainerAllocateResponse, error) {
			return &pluginapi.ContainerAllocateResponse{
				Envs:        map[string]string{"A": "1"},
				Mounts:      []*pluginapi.Mount{{HostPath: "/h", ContainerPath: "/c", ReadOnly: true}},
				Devices:     []*pluginapi.DeviceSpec{{HostPath: "/dev/h", ContainerPath: "/dev/c", Permissions: "r"}},
				Annotations: map[string]string{"k": "v"},
				CdiDevices:  []*pluginapi.CDIDevice{{Name: "example.com/disk=a"}},
			}, nil
		},
	}
	plugin := n.plug(config, "a", "b")
	pod := newPod("p", wants("app", disk, 1))
	check(t, n.allocate(pod))
	check(t, plugin.Stop())
	n.stop()

	n = startNode(t, n.dir)
	check(t, n.allocate(pod))
	n.assertHolds("p", "app", "a")
	_, err := n.Prepare(t.Context(), pod, &pod.Spec.Containers[0])
	assertNoPlugin(t, err)

	n.plug(config, "a", "b")
	<-n.changed
	assertShort(t, n.allocate(newPod("q", wants("app", disk, 2))), 2, 1)
	want := devices.Edits{
		Envs:        []*runtimeapi.KeyValue{{Key: "A", Value: []byte("1")}},
		Mounts:      []*runtimeapi.Mount{{HostPath: "/h", ContainerPath: "/c", Readonly: true}},
		Devices:     []*runtimeapi.Device{{HostPath: "/dev/h", ContainerPath: "/dev/c", Permissions: "r"}},
		Annotations: map[string]string{"k": "v"},
		CDIDevices:  []*runtimeapi.CDIDevice{{Name: "example.com/disk=a"}},
	}
	for range 2 {
		got, err := n.Prepare(t.Context(), pod, &pod.Spec.Containers[0])
		check(t, err)
		if diff := cmp.Diff(want, got, protocmp.Transform()); diff != "" {
			t.Error(diff)
		}
		if ids := <-started; !slices.Equal(ids, []string{"a"}) {
			t.Errorf("PreStartContainer got %v", ids)
		}
	}
}

func TestARunningPluginFindsARestartedKubelet(t *testing.T) {
	n := newNode(t)
	n.plug(server.Config{Resource: disk}, "a")
	for range 10 {
		n.stop()
		n = startNode(t, n.dir)
		n.await(disk, 1)
	}
	if err := n.Run(t.Context()); err == nil || !strings.Contains(err.Error(), "another kubelet") {
		t.Errorf("a second kubelet got %v", err)
	}
}

func TestAContainerRestartsWithoutAPluginThatNeedsNoSay(t *testing.T) {
	n := newNode(t)
	plugin := n.plug(server.Config{Resource: disk}, "a", "b")
	pod := newPod("p", wants("app", disk, 1))
	if _, err := n.Prepare(t.Context(), pod, &pod.Spec.Containers[0]); err == nil {
		t.Error("a container was prepared without its devices")
	}
	check(t, n.allocate(pod))
	check(t, plugin.Stop())
	n.await(disk, 0)
	assertNoPlugin(t, n.allocate(newPod("q", wants("app", disk, 1))))
	edits, err := n.Prepare(t.Context(), pod, &pod.Spec.Containers[0])
	if err != nil || len(edits.Envs) != 1 {
		t.Errorf("got %v, %v", edits, err)
	}
}

func TestARefusedPreStartFailsTheStart(t *testing.T) {
	n := newNode(t)
	n.plug(server.Config{Resource: disk, PreStart: func(context.Context, []string) error { return errors.New("still wiping") }}, "a")
	pod := newPod("p", wants("app", disk, 1))
	check(t, n.allocate(pod))
	if _, err := n.Prepare(t.Context(), pod, &pod.Spec.Containers[0]); err == nil || !strings.Contains(err.Error(), "still wiping") {
		t.Errorf("got %v", err)
	}
}

func TestUnhealthyDevicesCountButAreNotGranted(t *testing.T) {
	n := newNode(t)
	plugin := n.plug(server.Config{Resource: disk}, "a", "b")
	check(t, plugin.SetDevices([]*pluginapi.Device{{ID: "a", Health: pluginapi.Unhealthy}, {ID: "b", Health: pluginapi.Healthy}}))
	n.await(disk, 1)
	if capacity, _ := n.Capacity(); capacity.Name(corev1.ResourceName(disk), "").Value() != 2 {
		t.Errorf("capacity is %v", capacity)
	}
	assertShort(t, n.allocate(newPod("p", wants("app", disk, 2))), 2, 1)
}

func TestAHungPluginStallsOnlyItsOwnPodsUntilItIsReplaced(t *testing.T) {
	n := newNode(t)
	asked := make(chan struct{})
	n.plug(server.Config{Resource: gpu, Allocate: func(ctx context.Context, _ []string) (*pluginapi.ContainerAllocateResponse, error) {
		close(asked)
		<-ctx.Done()
		return nil, ctx.Err()
	}}, "g")
	n.plug(server.Config{Resource: disk}, "a")
	pod, stalled := newPod("p", wants("app", gpu, 1)), make(chan error)
	go func() { stalled <- n.allocate(pod) }()
	<-asked
	check(t, n.allocate(newPod("q", wants("app", disk, 1))))
	check(t, n.Release("q"))

	n.plug(server.Config{Resource: gpu, Socket: "successor.sock"}, "g", "h")
	if err := <-stalled; err == nil {
		t.Fatal("the hung call succeeded")
	}
	check(t, n.allocate(pod))
	n.assertHolds("p", "app", "g")
}

func TestAnUnreadableCheckpointIsRefusedAndKept(t *testing.T) {
	n := newNode(t)
	n.plug(server.Config{Resource: disk}, "a")
	check(t, n.allocate(newPod("p", wants("app", disk, 1))))
	n.stop()
	path := filepath.Join(n.dir, checkpoint.FileName)
	good, err := os.ReadFile(path)
	check(t, err)
	for _, bad := range [][]byte{{}, []byte("{}"), good[:len(good)/2], bytes.Replace(good, []byte(`"a"`), []byte(`"b"`), 1)} {
		check(t, os.WriteFile(path, bad, 0o600))
		if _, err := devices.New(devices.Config{Dir: n.dir}); err == nil || !strings.Contains(err.Error(), path) {
			t.Errorf("%q: got %v", bad, err)
		}
		if now, _ := os.ReadFile(path); !bytes.Equal(now, bad) {
			t.Errorf("%q was overwritten", bad)
		}
	}
}

func TestBadRegistrationsAreRefused(t *testing.T) {
	n := newNode(t)
	n.plug(server.Config{Resource: disk}, "a")
	conn, err := socket.GRPC(filepath.Join(n.dir, "kubelet.sock"))
	check(t, err)
	defer conn.Close()
	for _, request := range []*pluginapi.RegisterRequest{
		{Version: "v1alpha", ResourceName: gpu, Endpoint: "x.sock"},
		{Version: pluginapi.Version, ResourceName: "cpu", Endpoint: "x.sock"},
		{Version: pluginapi.Version, ResourceName: "kubernetes.io/gpu", Endpoint: "x.sock"},
		{Version: pluginapi.Version, ResourceName: gpu, Endpoint: "../x.sock"},
		{Version: pluginapi.Version, ResourceName: gpu},
	} {
		if _, err := pluginapi.NewRegistrationClient(conn).Register(t.Context(), request); status.Code(err) != codes.InvalidArgument {
			t.Errorf("%v: got %v", request, err)
		}
	}
}

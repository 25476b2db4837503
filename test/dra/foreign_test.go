package dra_test

import (
	"context"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	draapi "k8s.io/kubelet/pkg/apis/dra/v1beta1"
	registration "k8s.io/kubelet/pkg/apis/pluginregistration/v1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/testbed/berthnode"
)

// foreignDriver is someone else's, and speaks only the older protocol.
type foreignDriver struct {
	draapi.UnimplementedDRAPluginServer
	registration.UnimplementedRegistrationServer
	unprepared atomic.Int32
}

func (*foreignDriver) GetInfo(context.Context, *registration.InfoRequest) (*registration.PluginInfo, error) {
	return &registration.PluginInfo{Type: registration.DRAPlugin, Name: "gpu.example.com", SupportedVersions: []string{draapi.DRAPluginService}}, nil
}

func (*foreignDriver) NotifyRegistrationStatus(context.Context, *registration.RegistrationStatus) (*registration.RegistrationStatusResponse, error) {
	return &registration.RegistrationStatusResponse{}, nil
}

func (*foreignDriver) NodePrepareResources(_ context.Context, r *draapi.NodePrepareResourcesRequest) (*draapi.NodePrepareResourcesResponse, error) {
	device := &draapi.Device{PoolName: "gpus", DeviceName: "gpu-0", CdiDeviceIds: []string{"example.com/gpu=first"}}
	return &draapi.NodePrepareResourcesResponse{Claims: map[string]*draapi.NodePrepareResourceResponse{r.Claims[0].Uid: {Devices: []*draapi.Device{device}}}}, nil
}

func (d *foreignDriver) NodeUnprepareResources(_ context.Context, r *draapi.NodeUnprepareResourcesRequest) (*draapi.NodeUnprepareResourcesResponse, error) {
	d.unprepared.Add(1)
	return &draapi.NodeUnprepareResourcesResponse{Claims: map[string]*draapi.NodeUnprepareResourceResponse{r.Claims[0].Uid: {}}}, nil
}

func TestAnotherDriversClaimIsPreparedAndUnpreparedAfterItsLastPod(t *testing.T) {
	b := berthnode.New(t).Start()
	b.MustWith(documents(
		`{apiVersion: resource.k8s.io/v1, kind: DeviceClass, metadata: {name: gpu}, spec: {selectors: [{cel: {expression: 'device.driver == "gpu.example.com"'}}]}}`,
		`{apiVersion: resource.k8s.io/v1, kind: ResourceSlice, metadata: {name: gpus},
  spec: {driver: gpu.example.com, allNodes: true, pool: {name: gpus, resourceSliceCount: 1}, devices: [{name: gpu-0}]}}`,
		claim("gpu", `{devices: {requests: [{name: gpu, exactly: {deviceClassName: gpu}}]}}`),
		pod("one", "resourceClaimName: gpu"), pod("two", "resourceClaimName: gpu")), "apply", "-f", "-")
	b.AwaitPod("one", saying("no DRA driver has registered as gpu.example.com"))

	dir := kubeletdir.Dir(filepath.Join(b.Root, "kubelet"))
	check(t, os.MkdirAll(dir.CDI(), 0o755))
	check(t, os.WriteFile(filepath.Join(dir.CDI(), "gpu.yaml"), []byte(`{cdiVersion: 0.5.0, kind: example.com/gpu,
  devices: [{name: first, containerEdits: {env: [GPU=0], deviceNodes: [{path: /dev/gpu, hostPath: /dev/zero}]}}]}`), 0o600))
	driver, server := new(foreignDriver), grpc.NewServer()
	draapi.RegisterDRAPluginServer(server, driver)
	registration.RegisterRegistrationServer(server, driver)
	listener, err := socket.Listen(filepath.Join(dir.PluginRegistry(), "gpu.sock"))
	check(t, err)
	go func() { _ = server.Serve(listener) }() // Stop ends it.
	defer server.Stop()
	for _, name := range []string{"one", "two"} {
		b.AwaitPod(name, running)
		if got := b.Shell(name, "test -c /dev/gpu; echo $GPU"); got != "0" {
			t.Errorf("pod %s has the GPU %q", name, got)
		}
	}
	contains(t, b.Must("who"), "gpu.example.com/gpus/gpu-0")

	b.Kill()
	b.Start()
	for i, name := range []string{"one", "two"} {
		if b.Must("delete", "pod", name); int(driver.unprepared.Load()) != i {
			t.Errorf("after pod %s, the claim was unprepared %d times", name, driver.unprepared.Load())
		}
	}
}

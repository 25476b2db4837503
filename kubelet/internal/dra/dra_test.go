package dra_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	healthapi "k8s.io/kubelet/pkg/apis/dra-health/v1"
	draapi "k8s.io/kubelet/pkg/apis/dra/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/dra"
	"berth.io/berth/kubelet/internal/registry"
)

// node is a Manager, the one claim that it can read, and that claim's driver.
type node struct {
	draapi.UnimplementedDRAPluginServer
	healthapi.UnimplementedDRAResourceHealthServer
	*dra.Manager
	t      *testing.T
	dir    string
	claim  *resourceapi.ResourceClaim
	health chan *healthapi.DeviceHealth

	mu      sync.Mutex
	calls   []string
	failure string
}

func newNode(t *testing.T) *node {
	n := &node{t: t, dir: t.TempDir(), health: make(chan *healthapi.DeviceHealth, 1), claim: new(resourceapi.ResourceClaim)}
	n.claim.Name, n.claim.UID = "disks", "claim"
	n.claim.Status.ReservedFor = []resourceapi.ResourceClaimConsumerReference{{Resource: "pods", UID: "a"}, {Resource: "pods", UID: "b"}}
	n.claim.Status.Allocation = &resourceapi.AllocationResult{Devices: resourceapi.DeviceAllocationResult{
		Results: []resourceapi.DeviceRequestAllocationResult{{Driver: "driver"}, {Driver: "driver"}},
	}}
	server := grpc.NewServer()
	draapi.RegisterDRAPluginServer(server, n)
	healthapi.RegisterDRAResourceHealthServer(server, n)
	testbed.ServeGRPC(t, server, filepath.Join(n.dir, "driver.sock"))
	n.restart()
	return n
}

func (n *node) restart() {
	m, err := dra.New(dra.Config{Dir: n.dir, Claims: n, OnChange: func() {}})
	testbed.Check(n.t, err)
	plugin := registry.Plugin{Name: "driver", Endpoint: filepath.Join(n.dir, "driver.sock"), Versions: []string{draapi.DRAPluginService, healthapi.DRAResourceHealthService}}
	testbed.Check(n.t, m.Register(n.t.Context(), plugin))
	n.t.Cleanup(func() { m.Deregister(plugin) })
	n.Manager = m
}

func (n *node) ResourceClaim(context.Context, string, string) (*resourceapi.ResourceClaim, error) {
	if n.claim == nil {
		return nil, errors.New("the claim is gone")
	}
	return n.claim, nil
}

func (n *node) called(verb string) (failure string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.calls = append(n.calls, verb)
	return n.failure
}

func (n *node) failWith(failure string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.failure = failure
}

func (n *node) wantCalls(want ...string) {
	n.t.Helper()
	n.mu.Lock()
	defer n.mu.Unlock()
	testbed.WantEqual(n.t, "the driver's calls", n.calls, want)
}

func (n *node) NodePrepareResources(context.Context, *draapi.NodePrepareResourcesRequest) (*draapi.NodePrepareResourcesResponse, error) {
	return &draapi.NodePrepareResourcesResponse{Claims: map[string]*draapi.NodePrepareResourceResponse{"claim": {Error: n.called("prepare"), Devices: []*draapi.Device{
		{RequestNames: []string{"data/ssd"}, PoolName: "node", DeviceName: "one", CdiDeviceIds: []string{"x/y=one"}},
		{RequestNames: []string{"log"}, PoolName: "node", DeviceName: "two", CdiDeviceIds: []string{"x/y=two"}},
	}}}}, nil
}

func (n *node) NodeUnprepareResources(context.Context, *draapi.NodeUnprepareResourcesRequest) (*draapi.NodeUnprepareResourcesResponse, error) {
	return &draapi.NodeUnprepareResourcesResponse{Claims: map[string]*draapi.NodeUnprepareResourceResponse{"claim": {Error: n.called("unprepare")}}}, nil
}

func (n *node) NodeWatchResources(_ *healthapi.NodeWatchResourcesRequest, stream grpc.ServerStreamingServer[healthapi.NodeWatchResourcesResponse]) (err error) {
	for err == nil {
		select {
		case health := <-n.health:
			err = stream.Send(&healthapi.NodeWatchResourcesResponse{Devices: []*healthapi.DeviceHealth{health}})
		case <-stream.Context().Done():
			return nil
		}
	}
	return err
}

func pod(uid types.UID) *corev1.Pod {
	p := &corev1.Pod{Spec: corev1.PodSpec{ResourceClaims: []corev1.PodResourceClaim{{Name: "alias", ResourceClaimName: new("disks")}}}}
	p.UID = uid
	return p
}

func container(claims ...corev1.ResourceClaim) corev1.Container {
	return corev1.Container{Name: "c", Resources: corev1.ResourceRequirements{Claims: claims}}
}

func TestASharedClaimIsUnpreparedAfterItsLastPodEvenAcrossARestart(t *testing.T) {
	n := newNode(t)
	testbed.Check(t, n.Prepare(t.Context(), pod("a")), n.Prepare(t.Context(), pod("b")))
	n.claim = nil
	n.restart()
	testbed.WantEqual(t, "the pods", n.Pods(), []types.UID{"a", "b"})
	testbed.Check(t, n.Release(t.Context(), "a"))
	n.wantCalls("prepare", "prepare")
	testbed.Check(t, n.Release(t.Context(), "b"), n.Release(t.Context(), "b"))
	n.wantCalls("prepare", "prepare", "unprepare")
	n.restart()
	testbed.WantEqual(t, "the pods afterwards", n.Pods(), nil)
}

func TestAPrepareThatFailedIsUndoneUntilThatSucceeds(t *testing.T) {
	n := newNode(t)
	n.failWith("the disk is busy")
	testbed.WantError(t, n.Prepare(t.Context(), pod("a")), `resource claim "alias": driver driver: the disk is busy`)
	n.restart()
	testbed.WantError(t, n.Release(t.Context(), "a"), "the disk is busy")
	n.failWith("")
	testbed.Check(t, n.Release(t.Context(), "a"))
	n.wantCalls("prepare", "unprepare", "unprepare")
}

func TestNoDriverIsAskedForAClaimThatIsNotThePods(t *testing.T) {
	for want, edit := range map[string]func(*resourceapi.ResourceClaim, *corev1.Pod){
		"not allocated": func(c *resourceapi.ResourceClaim, _ *corev1.Pod) { c.Status.Allocation = nil },
		"not reserved":  func(_ *resourceapi.ResourceClaim, p *corev1.Pod) { p.UID = "stranger" },
		"no DRA driver has registered as late": func(c *resourceapi.ResourceClaim, _ *corev1.Pod) {
			c.Status.Allocation.Devices.Results[1].Driver = "late"
		},
		"was not created for": func(_ *resourceapi.ResourceClaim, p *corev1.Pod) {
			p.Spec.ResourceClaims[0] = corev1.PodResourceClaim{Name: "alias", ResourceClaimTemplateName: new("template")}
			p.Status.ResourceClaimStatuses = []corev1.PodResourceClaimStatus{{Name: "alias", ResourceClaimName: new("disks")}}
		},
		"no scheduler has allocated": func(_ *resourceapi.ResourceClaim, p *corev1.Pod) {
			p.Spec = corev1.PodSpec{Containers: []corev1.Container{container()}}
			p.Spec.Containers[0].Resources.Limits = corev1.ResourceList{"deviceclass.resource.kubernetes.io/disk": resource.MustParse("1")}
		},
	} {
		n, p := newNode(t), pod("a")
		edit(n.claim, p)
		testbed.WantError(t, n.Prepare(t.Context(), p), want)
		testbed.Check(t, n.Release(t.Context(), p.UID))
		n.wantCalls()
	}
}

func TestAContainerGetsOnlyTheRequestsThatItNames(t *testing.T) {
	n := newNode(t)
	testbed.Check(t, n.Prepare(t.Context(), pod("a")))
	for claim, want := range map[corev1.ResourceClaim][]string{
		{Name: "alias"}: {"x/y=one", "x/y=two"}, {Name: "alias", Request: "data"}: {"x/y=one"}, {Name: "alias", Request: "log"}: {"x/y=two"}, {Name: "other"}: nil,
	} {
		var got []string
		for _, device := range n.CDIDevices("a", new(container(claim))) {
			got = append(got, device.Name)
		}
		testbed.WantEqual(t, fmt.Sprint(claim), got, want)
	}
}

func TestADevicesHealthShowsInItsContainersStatus(t *testing.T) {
	n, p := newNode(t), pod("a")
	p.Spec.Containers, p.Status.ContainerStatuses = []corev1.Container{container(corev1.ResourceClaim{Name: "alias"})}, []corev1.ContainerStatus{{Name: "c"}}
	testbed.Check(t, n.Prepare(t.Context(), p))
	n.health <- &healthapi.DeviceHealth{Device: &healthapi.DeviceIdentifier{PoolName: "node", DeviceName: "two"}, Health: healthapi.HealthStatus_UNHEALTHY, Message: "unplugged"}
	testbed.Eventually(t, func() error {
		n.AddHealth(p)
		s := p.Status.ContainerStatuses[0].AllocatedResourcesStatus[0]
		if s.Name != "claim:alias" || s.Resources[0].Health != corev1.ResourceHealthStatusUnknown || s.Resources[1].Health != corev1.ResourceHealthStatusUnhealthy || *s.Resources[1].Message != "unplugged" {
			return fmt.Errorf("the status is %v", &s)
		}
		return nil
	})
}

func TestADamagedRecordIsNeverTakenForNoClaims(t *testing.T) {
	dir := t.TempDir()
	testbed.Check(t, os.WriteFile(filepath.Join(dir, "a.json"), []byte("[{"), 0o600))
	_, err := dra.New(dra.Config{Dir: dir})
	testbed.WantError(t, err, "a.json")
}

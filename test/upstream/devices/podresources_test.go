package devices_test

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/klog/v2"
	podresourcesapi "k8s.io/kubelet/pkg/apis/podresources/v1"
	upstreamgrpc "k8s.io/kubernetes/pkg/kubelet/apis/grpc"
	upstream "k8s.io/kubernetes/pkg/kubelet/apis/podresources"
	"k8s.io/kubernetes/pkg/kubelet/cm/devicemanager"

	"berth.io/berth/deviceplugin"
	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/podresources"
)

// stockSocket is where upstream kubelet serves the API.
const stockSocket = "/var/lib/kubelet/pod-resources/kubelet.sock"

// providers shows upstream's PodResources server a kubelet's pods and devices, and nothing else.
type providers struct{ *kubelet }

func (p providers) GetPods() []*corev1.Pod { return p.GetActivePods() }

func (p providers) GetPodByName(namespace, name string) (*corev1.Pod, bool) {
	for _, pod := range p.GetActivePods() {
		if pod.Namespace == namespace && pod.Name == name {
			return pod, true
		}
	}
	return nil, false
}

func (p providers) GetDevices(pod, container string) []*podresourcesapi.ContainerDevices {
	return listed(p.kubelet.GetDevices(pod, container))
}

func (p providers) GetAllocatableDevices(log klog.Logger) []*podresourcesapi.ContainerDevices {
	return listed(p.kubelet.GetAllocatableDevices(log))
}

func listed(resources devicemanager.ResourceDeviceInstances) (all []*podresourcesapi.ContainerDevices) {
	for name, devices := range resources {
		for id := range devices {
			all = append(all, &podresourcesapi.ContainerDevices{ResourceName: name, DeviceIds: []string{id}})
		}
	}
	return all
}

type memory = []*podresourcesapi.ContainerMemory

func (providers) GetCPUs(*corev1.Pod, *corev1.Container) []int64               { return nil }
func (providers) GetPodCPUs(string) []int64                                    { return nil }
func (providers) GetAllocatableCPUs() []int64                                  { return nil }
func (providers) GetMemory(klog.Logger, *corev1.Pod, *corev1.Container) memory { return nil }
func (providers) GetPodMemory(klog.Logger, string) memory                      { return nil }
func (providers) GetAllocatableMemory(klog.Logger) memory                      { return nil }
func (providers) GetDynamicResources(klog.Logger, *corev1.Pod, *corev1.Container) []*podresourcesapi.DynamicResource {
	return nil
}

// servePodResources serves as a stock kubelet does, rate limit included.
func (k *kubelet) servePodResources() *podresources.Client {
	ctx, p := klog.NewContext(k.t.Context(), quiet), providers{k}
	rpc := grpc.NewServer(upstreamgrpc.WithRateLimiter(ctx, "podresources", upstream.DefaultQPS, upstream.DefaultBurstTokens))
	podresourcesapi.RegisterPodResourcesListerServer(rpc,
		upstream.NewV1PodResourcesServer(ctx, upstream.PodResourcesProviders{Pods: p, Devices: p, Cpus: p, Memory: p, DynamicResources: p}))
	listener, err := socket.Listen(stockSocket)
	check(k.t, err)
	served := make(chan error)
	go func() { served <- rpc.Serve(listener) }()
	k.t.Cleanup(func() { rpc.Stop(); <-served })
	return podresources.NewClient(stockSocket)
}

func idsIn(devices []*podresourcesapi.ContainerDevices) (ids []string) {
	for _, d := range devices {
		ids = append(ids, d.DeviceIds...)
	}
	slices.Sort(ids)
	return ids
}

func TestBerthsClientReadsUpstreamsServer(t *testing.T) {
	stockPaths(t)
	k := startKubelet(t)
	serve(t, deviceplugin.NewFuseDevicePlugin(5000))
	k.await(fuse, 5000)
	pod := newPod("p", fuse, 2)
	check(t, k.admit(pod))
	client := k.servePodResources()
	for range 5 * upstream.DefaultBurstTokens {
		pods, err := client.List(t.Context())
		check(t, err)
		if len(pods) != 1 || !slices.Equal(idsIn(pods[0].Containers[0].Devices), k.ids(pod, fuse)) {
			t.Fatalf("listed %v", pods)
		}
	}
	if got, err := client.Get(t.Context(), "default", "p"); err != nil || len(idsIn(got.Containers[0].Devices)) != 2 {
		t.Errorf("got %v, %v", got, err)
	}
	if _, err := client.Get(t.Context(), "other", "p"); !errors.Is(err, podresources.ErrNotFound) {
		t.Errorf("a missing pod gave %v", err)
	}
	if got, err := client.GetAllocatableResources(t.Context()); err != nil || len(idsIn(got.Devices)) != 5000 {
		t.Errorf("%d devices are allocatable: %v", len(got.GetDevices()), err)
	}
}

// onePod is a provider whose pod holds all there is.
type onePod struct{ pod *podresourcesapi.PodResources }

func (o onePod) PodResources() []*podresourcesapi.PodResources {
	return []*podresourcesapi.PodResources{o.pod}
}

func (o onePod) AllocatableResources() *podresourcesapi.AllocatableResourcesResponse {
	return &podresourcesapi.AllocatableResourcesResponse{Devices: o.pod.Containers[0].Devices}
}

func TestUpstreamsClientReadsBerthsServer(t *testing.T) {
	stockPaths(t)
	provider := onePod{&podresourcesapi.PodResources{Namespace: "default", Name: "p", Containers: []*podresourcesapi.ContainerResources{{
		Name: "app",
		Devices: []*podresourcesapi.ContainerDevices{{
			ResourceName: "disk.berth.io/raw", DeviceIds: []string{"a", "b"},
			Topology: &podresourcesapi.TopologyInfo{Nodes: []*podresourcesapi.NUMANode{{ID: 1}}},
		}},
	}}}}
	ctx, cancel := context.WithCancel(t.Context())
	served := make(chan error)
	go func() { served <- podresources.NewServer(provider).Serve(ctx, stockSocket) }()
	defer func() { cancel(); check(t, <-served) }()

	client, conn, err := upstream.GetV1Client(ctx, "unix://"+stockSocket, time.Minute, 4<<20)
	check(t, err)
	defer conn.Close()
	var list *podresourcesapi.ListPodResourcesResponse
	testbed.Eventually(t, func() (err error) {
		list, err = client.List(ctx, new(podresourcesapi.ListPodResourcesRequest))
		return err
	})
	if len(list.PodResources) != 1 || !proto.Equal(list.PodResources[0], provider.pod) {
		t.Errorf("listed %v", list)
	}
	got, err := client.Get(ctx, &podresourcesapi.GetPodResourcesRequest{PodNamespace: "default", PodName: "p"})
	if err != nil || !proto.Equal(got.PodResources, provider.pod) {
		t.Errorf("got %v, %v", got, err)
	}
	allocatable, err := client.GetAllocatableResources(ctx, new(podresourcesapi.AllocatableResourcesRequest))
	if err != nil || !proto.Equal(allocatable, provider.AllocatableResources()) {
		t.Errorf("got %v, %v", allocatable, err)
	}
}

package devices_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	"k8s.io/apimachinery/pkg/types"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/driver/device/server"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/devices"
)

const (
	disk = "example.com/disk"
	gpu  = "example.com/gpu"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// node is a running Manager.
type node struct {
	*devices.Manager
	t       *testing.T
	dir     string
	changed chan struct{}
	stop    func()
}

func newNode(t *testing.T) *node {
	return startNode(t, filepath.Join(t.TempDir(), strings.Repeat("a long name ", 10)))
}

func startNode(t *testing.T, dir string) *node {
	n := &node{t: t, dir: dir, changed: make(chan struct{}, 1)}
	var err error
	n.Manager, err = devices.New(devices.Config{Dir: dir, Log: slog.New(slog.DiscardHandler), OnChange: func() {
		select {
		case n.changed <- struct{}{}:
		default:
		}
	}})
	check(t, err)
	ctx, cancel := context.WithCancel(context.Background())
	ran := make(chan error)
	go func() { ran <- n.Run(ctx) }()
	n.stop = sync.OnceFunc(func() { cancel(); check(t, <-ran) })
	t.Cleanup(n.stop)
	// Until then it would remove a new plugin's socket.
	testbed.Eventually(t, func() error {
		if !socket.Live(ctx, filepath.Join(dir, "kubelet.sock")) {
			return errors.New("the manager does not serve")
		}
		return nil
	})
	return n
}

// plug serves a plugin. A device is written "id", or "id@0" with its NUMA nodes.
func (n *node) plug(config server.Config, specs ...string) *server.Server {
	config.Dir, config.Log = n.dir, slog.New(slog.DiscardHandler)
	if config.Socket == "" {
		config.Socket = server.SocketName(config.Resource)
	}
	if config.Allocate == nil {
		config.Allocate = func(_ context.Context, ids []string) (*pluginapi.ContainerAllocateResponse, error) {
			return &pluginapi.ContainerAllocateResponse{Envs: map[string]string{"IDS": strings.Join(ids, ",")}}, nil
		}
	}
	var list []*pluginapi.Device
	for _, spec := range specs {
		id, nodes, _ := strings.Cut(spec, "@")
		d := &pluginapi.Device{ID: id, Health: pluginapi.Healthy, Topology: new(pluginapi.TopologyInfo)}
		for _, digit := range nodes {
			d.Topology.Nodes = append(d.Topology.Nodes, &pluginapi.NUMANode{ID: int64(digit - '0')})
		}
		list = append(list, d)
	}
	plugin := server.New(config)
	check(n.t, plugin.SetDevices(list))
	check(n.t, plugin.Serve())
	n.t.Cleanup(func() { check(n.t, plugin.Stop()) })
	n.await(config.Resource, len(specs))
	return plugin
}

func (n *node) await(name string, healthy int) {
	n.t.Helper()
	testbed.Eventually(n.t, func() error {
		_, allocatable := n.Capacity()
		if got := allocatable[corev1.ResourceName(name)]; got.Value() != int64(healthy) {
			return fmt.Errorf("%s has %d healthy devices, want %d", name, got.Value(), healthy)
		}
		return nil
	})
}

func (n *node) ids(pod types.UID, container string) []string {
	var ids []string
	for _, d := range n.ContainerDevices(pod, container) {
		ids = append(ids, d.DeviceIds...)
	}
	slices.Sort(ids)
	return ids
}

func (n *node) assertHolds(pod types.UID, container string, want ...string) {
	n.t.Helper()
	if got := n.ids(pod, container); !slices.Equal(got, want) {
		n.t.Errorf("%s/%s holds %v, want %v", pod, container, got, want)
	}
}

func wants(name, resourceName string, count int) corev1.Container {
	return corev1.Container{Name: name, Resources: corev1.ResourceRequirements{Limits: corev1.ResourceList{
		corev1.ResourceName(resourceName): *resource.NewQuantity(int64(count), resource.DecimalSI),
		corev1.ResourceCPU:                resource.MustParse("1"),
	}}}
}

// newPod takes containers named "init…" and "side…" as init containers and sidecars.
func newPod(uid types.UID, containers ...corev1.Container) *corev1.Pod {
	pod := new(corev1.Pod)
	pod.UID = uid
	for _, c := range containers {
		switch {
		case strings.HasPrefix(c.Name, "side"):
			c.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
			fallthrough
		case strings.HasPrefix(c.Name, "init"):
			pod.Spec.InitContainers = append(pod.Spec.InitContainers, c)
		default:
			pod.Spec.Containers = append(pod.Spec.Containers, c)
		}
	}
	return pod
}

// allocate is for a pod that is not pinned.
func (n *node) allocate(pod *corev1.Pod) error { return n.Allocate(n.t.Context(), pod, devices.Near{}) }

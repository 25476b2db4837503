// Package stubnode runs real pod workers for tests, on a runtime and a cluster that
// are in memory. It needs no root, and starts no process.
package stubnode

import (
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"google.golang.org/grpc"
	corev1 "k8s.io/api/core/v1"
	nodev1 "k8s.io/api/node/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"
	"sigs.k8s.io/yaml"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/kubelet/internal/confine"
	"berth.io/berth/kubelet/internal/cri"
	"berth.io/berth/kubelet/internal/devices"
	"berth.io/berth/kubelet/internal/dra"
	"berth.io/berth/kubelet/internal/images"
	"berth.io/berth/kubelet/internal/volume"
	"berth.io/berth/kubelet/internal/worker"
)

// Node admits every pod, and has no cgroups.
type Node struct {
	*worker.Node
	Stub *Runtime
	// Socket is the Stub's.
	Socket string
	// Secrets are by name. Set them before a pod starts.
	Secrets map[string]*corev1.Secret
	// Handlers are those of the RuntimeClasses, by their names.
	Handlers map[string]string

	t       testing.TB
	mu      sync.Mutex
	workers []*worker.Worker
	events  []string
}

// New returns a node with no pods, which lasts until the test ends.
func New(t testing.TB) *Node {
	dir, log := t.TempDir(), slog.New(slog.DiscardHandler)
	n := &Node{t: t, Socket: filepath.Join(dir, "cri.sock"), Stub: &Runtime{
		sandboxes: map[string]*runtimeapi.PodSandbox{}, containers: map[string]*container{}, images: map[string]*runtimeapi.Image{Image: {Id: Image}},
	}}
	server := grpc.NewServer(grpc.UnaryInterceptor(n.Stub.serve))
	runtimeapi.RegisterRuntimeServiceServer(server, n.Stub)
	runtimeapi.RegisterImageServiceServer(server, n.Stub)
	testbed.ServeGRPC(t, server, n.Socket)
	runtime, err := cri.Dial(n.Socket, dir)
	testbed.Check(t, err)
	t.Cleanup(func() { testbed.Check(t, runtime.Close()) })
	objects := cluster{node: n}
	n.Node = &worker.Node{
		Dir: dir, Runtime: runtime, RuntimeName: "stub", Cluster: objects, Cgroups: new(confine.Manager), Log: log,
		Images:  images.Pulled{Dir: filepath.Join(dir, "pulled-images"), Runtime: runtime},
		Volumes: volume.New(volume.Config{KubeletDir: dir, Objects: objects, Log: log}),
		Admit:   func(*worker.Worker) error { return nil }, OnRelease: func() {},
	}
	n.ImageAccess, err = images.OpenAccess(t.Context(), filepath.Join(dir, "image-access"), n.Images, nil)
	testbed.Check(t, err)
	n.Devices, err = devices.New(devices.Config{Dir: filepath.Join(dir, "device-plugins"), OnChange: func() {}, Log: log})
	testbed.Check(t, err)
	n.Claims, err = dra.New(dra.Config{Dir: filepath.Join(dir, "resource-claims")})
	testbed.Check(t, err)
	return n
}

// Pod returns a pod in the namespace default, whose UID is its name. The spec is the
// fields of a YAML mapping, in flow style. Containers with no image get Image.
func Pod(t testing.TB, name, spec string) *corev1.Pod {
	t.Helper()
	pod := new(corev1.Pod)
	pod.Namespace, pod.Name, pod.UID = "default", name, types.UID(name)
	testbed.Check(t, yaml.UnmarshalStrict([]byte("{"+spec+"}"), &pod.Spec))
	for c := range podspec.Containers(&pod.Spec, nil) {
		if c.Image == "" {
			c.Image, c.ImagePullPolicy = Image, corev1.PullIfNotPresent
		}
	}
	podspec.Default(pod)
	return pod
}

// Worker is one that runs.
type Worker struct {
	*worker.Worker
	// Abandon ends it as the kubelet's death would, and leaves the pod as it is.
	Abandon func()
	t       testing.TB
	removed chan bool
}

// Start runs the pod's worker.
func (n *Node) Start(pod *corev1.Pod) *Worker {
	w := &Worker{Worker: worker.New(n.Node, pod), t: n.t, removed: make(chan bool, 1)}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.workers = append(n.workers, w.Worker)
	w.Abandon = testbed.Background(n.t, func(ctx context.Context) { w.removed <- w.Run(ctx) })
	return w
}

// Workers returns all that were started, the oldest first.
func (n *Node) Workers() []*worker.Worker {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.workers)
}

// Wait returns what Run does.
func (w *Worker) Wait() (removed bool) { return <-w.removed }

// Await returns the pod's status once it satisfies the condition.
func (w *Worker) Await(condition func(corev1.PodStatus) bool) (status corev1.PodStatus) {
	w.t.Helper()
	testbed.Eventually(w.t, func() error {
		if status = w.Status(); !condition(status) {
			return fmt.Errorf("the status is %v", &status)
		}
		return nil
	})
	return status
}

// Ready is a condition for Await.
func Ready(status corev1.PodStatus) bool {
	return slices.ContainsFunc(status.Conditions, func(c corev1.PodCondition) bool { return c.Type == corev1.PodReady && c.Status == corev1.ConditionTrue })
}

// Events returns the reasons of the events so far.
func (n *Node) Events() []string {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.Clone(n.events)
}

// cluster has Secrets, RuntimeClasses and no ConfigMap. Asking it for any other kind panics.
type cluster struct {
	volume.Objects
	node *Node
}

func (cluster) ConfigMap(_ context.Context, _, name string) (*corev1.ConfigMap, error) {
	return nil, apierrors.NewNotFound(corev1.Resource("configmaps"), name)
}

func (c cluster) Secret(_ context.Context, _, name string) (*corev1.Secret, error) {
	if secret := c.node.Secrets[name]; secret != nil {
		return secret, nil
	}
	return nil, apierrors.NewNotFound(corev1.Resource("secrets"), name)
}

func (c cluster) RuntimeClass(_ context.Context, name string) (*nodev1.RuntimeClass, error) {
	if handler := c.node.Handlers[name]; handler != "" {
		return &nodev1.RuntimeClass{Handler: handler}, nil
	}
	return nil, apierrors.NewNotFound(nodev1.Resource("runtimeclasses"), name)
}

func (cluster) Services(context.Context, *corev1.Pod) ([]*corev1.Service, error) { return nil, nil }

func (cluster) UpdatePodStatus(context.Context, *corev1.Pod) error { return nil }

func (c cluster) RecordEvent(_ *corev1.Pod, _, reason, _ string) {
	c.node.mu.Lock()
	defer c.node.mu.Unlock()
	c.node.events = append(c.node.events, reason)
}

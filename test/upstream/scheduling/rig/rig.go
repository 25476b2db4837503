// Package rig is a cluster for scheduling tests and benchmarks. Its nodes are
// objects that are always Ready, with no kubelet, so a pod's life ends at its
// binding. A program that uses it runs in the test bed.
package rig

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/kubernetes"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/controlplane"
)

const (
	// Namespace holds everything.
	Namespace = "default"
	// Pool names the one pool, and its StorageClass.
	Pool = "fast"
)

// Rig is an API server with berth's kinds, driver and one class.
type Rig struct {
	Client kubernetes.Interface
	Berth  *kube.Client

	t     testing.TB
	plane *controlplane.ControlPlane
	// kubeconfig is an administrator's, and schedulerKubeconfig has the chart's rights.
	kubeconfig, schedulerKubeconfig string
	capacity                        bool
}

// Start starts the API server. With capacity, schedulers heed CSIStorageCapacity.
func Start(t testing.TB, capacity bool) *Rig {
	t.Helper()
	r := &Rig{t: t, capacity: capacity}
	r.plane = controlplane.Start(t, "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition")
	config := r.plane.Admin(t)
	r.kubeconfig = controlplane.Kubeconfig(t, config)
	r.schedulerKubeconfig = controlplane.Kubeconfig(t, r.plane.User(t, "system:serviceaccount:"+Namespace+":berth-scheduler"))
	var err error
	r.Berth, err = kube.New(config)
	r.Must(err)
	config.ContentType = runtime.ContentTypeProtobuf
	r.Client = kubernetes.NewForConfigOrDie(config)

	r.install("crds/*")
	r.install("scheduler-rbac.yaml")
	ctx, storage := t.Context(), r.Client.StorageV1()
	testbed.Eventually(t, func() error {
		return errors.Join(Err(r.Berth.Pools.List(ctx)), Err(r.Berth.NodeStorages.List(ctx)), Err(r.Berth.Volumes.List(ctx)))
	})
	r.Must(Err(storage.CSIDrivers().Create(ctx, &storagev1.CSIDriver{
		ObjectMeta: metav1.ObjectMeta{Name: v1alpha1.CSIDriverName},
		Spec:       storagev1.CSIDriverSpec{AttachRequired: new(false), StorageCapacity: &capacity},
	}, metav1.CreateOptions{})))
	r.Must(Err(storage.StorageClasses().Create(ctx, &storagev1.StorageClass{
		ObjectMeta: metav1.ObjectMeta{Name: Pool}, Provisioner: v1alpha1.CSIDriverName,
		Parameters: map[string]string{v1alpha1.PoolParameter: Pool}, VolumeBindingMode: new(storagev1.VolumeBindingWaitForFirstConsumer),
	}, metav1.CreateOptions{})))
	return r
}

// Must fails the test on an error.
func (r *Rig) Must(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

// Err drops a call's result.
func Err[T any](_ T, err error) error { return err }

// Each calls do for every number below n, several at a time.
func (r *Rig) Each(n int, do func(ctx context.Context, i int) error) {
	r.t.Helper()
	group, ctx := errgroup.WithContext(r.t.Context())
	group.SetLimit(16)
	for i := range n {
		group.Go(func() error { return do(ctx, i) })
	}
	r.Must(group.Wait())
}

// NodeName returns the name of the i-th node.
func NodeName(i int) string { return fmt.Sprint("node-", i) }

// AddNode registers a node as its kubelet would, with more CPU and memory than any test needs.
func (r *Rig) AddNode(ctx context.Context, name string) error {
	capacity := corev1.ResourceList{
		corev1.ResourceCPU: resource.MustParse("64"), corev1.ResourceMemory: resource.MustParse("256Gi"), corev1.ResourcePods: resource.MustParse("1000"),
	}
	node := &corev1.Node{
		ObjectMeta: metav1.ObjectMeta{Name: name, Labels: map[string]string{corev1.LabelHostname: name, v1alpha1.TopologyKey: name}},
		Status: corev1.NodeStatus{
			Capacity: capacity, Allocatable: capacity, Conditions: []corev1.NodeCondition{{Type: corev1.NodeReady, Status: corev1.ConditionTrue}},
		},
	}
	drivers := &storagev1.CSINode{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: storagev1.CSINodeSpec{
		Drivers: []storagev1.CSINodeDriver{{Name: v1alpha1.CSIDriverName, NodeID: name, TopologyKeys: []string{v1alpha1.TopologyKey}}},
	}}
	return errors.Join(Err(r.Client.StorageV1().CSINodes().Create(ctx, drivers, metav1.CreateOptions{})), Err(r.Berth.Nodes.Create(ctx, node)))
}

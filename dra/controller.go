// Package dra allocates berth's disks and devices to the ResourceClaims that a
// scheduler never will: those of pods that name their node, and those annotated
// dra.berth.io/allocate: immediate. It also finds a new disk for a claim that has
// lost its own to another.
//
// It never touches a disk. An allocation is only a promise, and the ledger on the
// node decides who gets the disk.
package dra

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/record"
	"k8s.io/dynamic-resource-allocation/resourceclaim"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
)

// Controller allocates in one cluster. Its methods may be called concurrently,
// and with or without Run.
type Controller struct {
	client *kube.Client
	log    *slog.Logger

	// caches is set while Run runs and they are full.
	caches              atomic.Pointer[caches]
	claimWork, nodeWork kube.Queue
	events              record.EventRecorder
	// allocating makes allocations take turns, so that each sees the last.
	allocating sync.Mutex
	// troubles maps a claim's UID to its last trouble.
	troubles sync.Map
}

// Option changes how New makes a Controller.
type Option func(*options)

type options struct {
	context string
	log     *slog.Logger
}

// WithContext uses the kubeconfig's context of that name.
func WithContext(name string) Option { return func(o *options) { o.context = name } }

// WithLogger replaces slog's default.
func WithLogger(log *slog.Logger) Option { return func(o *options) { o.log = log } }

// New returns a controller for the cluster of a kubeconfig file. With no path it
// looks where kubectl does, and then at the pod's service account. It makes no call.
func New(kubeconfigPath string, opts ...Option) (*Controller, error) {
	var o options
	for _, opt := range opts {
		opt(&o)
	}
	config, _, err := kube.Load(kubeconfigPath, o.context)
	if err != nil {
		return nil, err
	}
	client, err := kube.New(config)
	if err != nil {
		return nil, err
	}
	return &Controller{client: client, log: cmp.Or(o.log, slog.Default())}, nil
}

// Run allocates and deallocates claims, that many at a time, until ctx ends. It
// then returns nil. It elects no leader: a cluster should run one at a time.
func (c *Controller) Run(ctx context.Context, workers int) error {
	if workers < 1 {
		return errors.New("a DRA controller needs at least one worker")
	}
	c.claimWork, c.nodeWork = kube.NewQueue("claim"), kube.NewQueue("node")
	c.events = c.client.Recorder(ctx, corev1.EventSource{Component: v1alpha1.DRADriverName})
	var tasks sync.WaitGroup
	k := c.makeCaches()
	if kube.Follow(ctx, &tasks, k.claims, k.classes, k.slices, k.nodes, k.pods, k.storages) == nil {
		c.caches.Store(k)
		defer c.caches.Store(nil)
	}
	tasks.Go(func() { c.nodeWork.Work(ctx, c.log, workers, c.announceAllocations) })
	c.claimWork.Work(ctx, c.log, workers, c.reconcile)
	tasks.Wait()
	return nil
}

type caches struct {
	// claims is indexed by the nodes of their devices, and storages by their node's name.
	claims   *kube.Cache[*resourceapi.ResourceClaim]
	storages *kube.Cache[*v1alpha1.NodeStorage]
	// pods is indexed by the keys of their claims.
	pods    *kube.Cache[*corev1.Pod]
	classes *kube.Cache[*resourceapi.DeviceClass]
	slices  *kube.Cache[*resourceapi.ResourceSlice]
	nodes   *kube.Cache[*corev1.Node]
}

func (c *Controller) makeCaches() *caches {
	k := new(caches)
	wakeNode := func(node string) {
		c.nodeWork.Add(node)
		for _, claim := range k.claims.Indexed(node) {
			c.claimWork.Add(kube.Key(claim))
		}
	}
	k.claims = c.client.ResourceClaims.Cache(kube.CacheOptions[*resourceapi.ResourceClaim]{
		Index: nodesOf,
		OnChange: func(old, current *resourceapi.ResourceClaim) {
			if old != nil && (current == nil || current.UID != old.UID) {
				c.troubles.Delete(old.UID)
			}
			c.claimWork.Add(kube.Key(kube.Either(old, current)))
			for _, node := range append(nodesOf(old), nodesOf(current)...) {
				wakeNode(node)
			}
		},
	})
	k.storages = c.client.NodeStorages.Cache(kube.CacheOptions[*v1alpha1.NodeStorage]{
		Trim:     func(s *v1alpha1.NodeStorage) { s.Status.Owners, s.Status.Counted = "", nil },
		Index:    func(s *v1alpha1.NodeStorage) []string { return []string{s.Status.NodeName} },
		OnChange: func(old, current *v1alpha1.NodeStorage) { wakeNode(kube.Either(old, current).Status.NodeName) },
	})
	k.pods = c.client.Pods.Cache(kube.CacheOptions[*corev1.Pod]{Trim: trimPod, Index: claimKeys, OnChange: func(old, current *corev1.Pod) {
		for _, key := range append(claimKeys(old), claimKeys(current)...) {
			c.claimWork.Add(key)
		}
	}})
	k.classes = c.client.DeviceClasses.Cache(kube.CacheOptions[*resourceapi.DeviceClass]{OnChange: func(_, _ *resourceapi.DeviceClass) {
		for _, claim := range k.claims.List() {
			c.claimWork.Add(kube.Key(claim))
		}
	}})
	k.slices = c.client.ResourceSlices.Cache(kube.CacheOptions[*resourceapi.ResourceSlice]{})
	k.nodes = c.client.Nodes.Cache(kube.CacheOptions[*corev1.Node]{Trim: func(n *corev1.Node) {
		n.Annotations, n.Spec, n.Status = nil, corev1.NodeSpec{}, corev1.NodeStatus{}
	}})
	return k
}

// trimPod keeps what ties a pod to its claims, since every pod of the cluster is cached.
func trimPod(pod *corev1.Pod) {
	*pod = corev1.Pod{
		ObjectMeta: metav1.ObjectMeta{
			Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID, ResourceVersion: pod.ResourceVersion,
			DeletionTimestamp: pod.DeletionTimestamp, OwnerReferences: pod.OwnerReferences,
		},
		Spec: corev1.PodSpec{NodeName: pod.Spec.NodeName, ResourceClaims: pod.Spec.ResourceClaims},
		Status: corev1.PodStatus{
			Phase: pod.Status.Phase, ResourceClaimStatuses: pod.Status.ResourceClaimStatuses, ExtendedResourceClaimStatus: pod.Status.ExtendedResourceClaimStatus,
		},
	}
}

func claimKeys(pod *corev1.Pod) (keys []string) {
	if pod != nil {
		for name := range resourceclaim.PodClaims(pod) {
			keys = append(keys, pod.Namespace+"/"+name)
		}
	}
	return keys
}

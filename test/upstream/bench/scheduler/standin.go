package main

import (
	"context"
	"sync"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/informers"
	"k8s.io/client-go/tools/cache"
	"k8s.io/component-helpers/storage/volume"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/test/upstream/scheduling/rig"
)

const (
	poolBytes = units.Ti
	workers   = 16
)

// node is one node's storage, as the stand-in has last written it.
type node struct {
	sync.Mutex
	free    int64
	volumes []string
	storage *v1alpha1.NodeStorage
	// capacity is nil unless capacity is tracked.
	capacity *storagev1.CSIStorageCapacity
}

type standIn struct {
	*rig.Rig
	nodes map[string]*node
}

// startStandIn adds the nodes, and from then on provisions each claim that is given one.
func startStandIn(r *rig.Rig, count int, capacity bool) {
	s := standIn{r, map[string]*node{}}
	for i := range count {
		meta := metav1.ObjectMeta{Name: rig.NodeName(i)}
		n := &node{free: poolBytes, storage: &v1alpha1.NodeStorage{ObjectMeta: meta}}
		if s.nodes[meta.Name] = n; capacity {
			n.capacity = &storagev1.CSIStorageCapacity{
				ObjectMeta: meta, StorageClassName: rig.Pool, NodeTopology: &metav1.LabelSelector{MatchLabels: map[string]string{v1alpha1.TopologyKey: meta.Name}},
			}
		}
	}
	r.Each(count, func(ctx context.Context, i int) error {
		if err := r.AddNode(ctx, rig.NodeName(i)); err != nil {
			return err
		}
		return s.publish(ctx, s.nodes[rig.NodeName(i)])
	})
	r.Background(s.run)
}

func (s standIn) publish(ctx context.Context, n *node) (err error) {
	if n.storage, err = s.Report(ctx, n.storage, rig.Capacity(poolBytes, n.free), n.volumes); err != nil || n.capacity == nil {
		return err
	}
	capacities := s.Client.StorageV1().CSIStorageCapacities(rig.Namespace)
	n.capacity.Capacity = resource.NewQuantity(n.free, resource.BinarySI)
	if n.capacity.MaximumVolumeSize = n.capacity.Capacity; n.capacity.UID == "" {
		n.capacity, err = capacities.Create(ctx, n.capacity, metav1.CreateOptions{})
	} else {
		n.capacity, err = capacities.Update(ctx, n.capacity, metav1.UpdateOptions{})
	}
	return err
}

func (s standIn) run(ctx context.Context) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(workers)
	informer := informers.NewSharedInformerFactory(s.Client, 0).Core().V1().PersistentVolumeClaims().Informer()
	_, err := informer.AddEventHandler(cache.ResourceEventHandlerFuncs{UpdateFunc: func(_, changed any) {
		if claim := changed.(*corev1.PersistentVolumeClaim); claim.Spec.VolumeName == "" && claim.Annotations[volume.AnnSelectedNode] != "" {
			group.Go(func() error { return s.provision(ctx, claim.DeepCopy()) })
		}
	}})
	if err != nil {
		return err
	}
	informer.RunWithContext(ctx)
	return group.Wait()
}

func (s standIn) provision(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	name, home := "pvc-"+string(claim.UID), claim.Annotations[volume.AnnSelectedNode]
	_, err := s.Client.CoreV1().PersistentVolumes().Create(ctx, &corev1.PersistentVolume{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: corev1.PersistentVolumeSpec{
		Capacity: claim.Spec.Resources.Requests, AccessModes: claim.Spec.AccessModes, VolumeMode: claim.Spec.VolumeMode, StorageClassName: rig.Pool,
		ClaimRef:               &corev1.ObjectReference{Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID},
		PersistentVolumeSource: corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: v1alpha1.CSIDriverName, VolumeHandle: name}},
		NodeAffinity: &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: []corev1.NodeSelectorTerm{{
			MatchExpressions: []corev1.NodeSelectorRequirement{{Key: v1alpha1.TopologyKey, Operator: corev1.NodeSelectorOpIn, Values: []string{home}}},
		}}}},
	}}, metav1.CreateOptions{})
	if err != nil {
		return err
	}
	claim.Spec.VolumeName, claim.Annotations[volume.AnnBindCompleted] = name, "yes"
	if _, err := s.Client.CoreV1().PersistentVolumeClaims(claim.Namespace).Update(ctx, claim, metav1.UpdateOptions{}); err != nil {
		return err
	}
	n := s.nodes[home]
	n.Lock()
	defer n.Unlock()
	n.free, n.volumes = n.free-claim.Spec.Resources.Requests.Storage().Value(), append(n.volumes, name)
	return s.publish(ctx, n)
}

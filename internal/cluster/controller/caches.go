package controller

import (
	"slices"
	"sync/atomic"

	coordinationv1 "k8s.io/api/coordination/v1"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/cluster/mover"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/model/snapshot"
)

// caches is the controller's view of the cluster.
type caches struct {
	// storages is indexed by the disks that Pools select.
	storages *kube.Cache[*v1alpha1.NodeStorage]
	// volumes, nodes and capacities are indexed by node ID, and volumes also by ownerKey, groupKey and the mover's keys.
	volumes    *kube.Cache[*v1alpha1.Volume]
	nodes      *kube.Cache[*corev1.Node]
	capacities *kube.Cache[*storagev1.CSIStorageCapacity]
	// persistent and contents are indexed by the names of their Volumes. contents is set once it is full.
	persistent *kube.Cache[*corev1.PersistentVolume]
	contents   atomic.Pointer[kube.Cache[*snapshot.VolumeSnapshotContent]]
	// pods holds those that have no node, indexed by the keys of their claims.
	pods    *kube.Cache[*corev1.Pod]
	claims  *kube.Cache[*corev1.PersistentVolumeClaim]
	classes *kube.Cache[*storagev1.StorageClass]
	leases  *kube.Cache[*coordinationv1.Lease]

	outstanding outstanding
}

func (c *controller) makeCaches() []kube.Follower {
	c.outstanding.reports = map[string]uncounted{}
	c.storages = c.Client.NodeStorages.Cache(kube.CacheOptions[*v1alpha1.NodeStorage]{
		Trim:     func(s *v1alpha1.NodeStorage) { s.Status.Owners = "" },
		Index:    selectedDisks,
		OnChange: c.storageChanged,
	})
	c.volumes = c.Client.Volumes.Cache(kube.CacheOptions[*v1alpha1.Volume]{
		Index:    volumeKeys,
		OnChange: c.volumeChanged,
	})
	c.nodes = c.Client.Nodes.Cache(kube.CacheOptions[*corev1.Node]{
		Trim:     func(n *corev1.Node) { n.Annotations, n.Status = nil, corev1.NodeStatus{} },
		Index:    func(n *corev1.Node) []string { return []string{nodecapacity.NodeID(n)} },
		OnChange: c.nodeChanged,
	})
	c.capacities = c.Client.Capacities.In(c.Namespace).Labelled(driverLabel + "=" + v1alpha1.CSIDriverName).Cache(kube.CacheOptions[*storagev1.CSIStorageCapacity]{
		Index: func(capacity *storagev1.CSIStorageCapacity) []string { return []string{nodeOf(capacity)} },
		OnChange: func(old, current *storagev1.CSIStorageCapacity) {
			c.capacityWork.AddAfter(nodeOf(kube.Either(old, current)), capacityDelay)
		},
	})
	c.pods = c.Client.Pods.Where("spec.nodeName", "").Cache(kube.CacheOptions[*corev1.Pod]{Trim: trimPod, Index: claimKeys, OnChange: c.podChanged})
	c.claims = c.Client.Claims.Cache(kube.CacheOptions[*corev1.PersistentVolumeClaim]{Index: backupOf, OnChange: c.claimChanged})
	c.persistent = c.Client.PersistentVolumes.Cache(kube.CacheOptions[*corev1.PersistentVolume]{
		Trim:     func(pv *corev1.PersistentVolume) { pv.Annotations, pv.Spec.NodeAffinity = nil, nil },
		Index:    func(pv *corev1.PersistentVolume) []string { return []string{inspect.Handle(pv)} },
		OnChange: c.persistentChanged,
	})
	c.classes = c.Client.Classes.Cache(kube.CacheOptions[*storagev1.StorageClass]{OnChange: c.classChanged})
	c.leases = c.Client.Leases.In(c.Namespace).Cache(kube.CacheOptions[*coordinationv1.Lease]{OnChange: c.leaseChanged})
	return []kube.Follower{c.storages, c.volumes, c.nodes, c.capacities, c.pods, c.claims, c.persistent, c.classes, c.leases}
}

// ownerKey finds the Volumes of the claims and VolumeSnapshots that have a name. No node's ID has a slash.
func ownerKey(namespace, name string) string { return "owner/" + namespace + "/" + name }

func groupKey(group *v1alpha1.VolumeGroup) string { return "group/" + group.ID }

func volumeKeys(v *v1alpha1.Volume) []string {
	d := model.DemandOf(v)
	keys := []string{v.Spec.Node, ownerKey(d.ClaimNamespace, d.ClaimName)}
	if v.Spec.Group != nil {
		keys = append(keys, groupKey(v.Spec.Group))
	}
	if restoring(v) {
		keys = append(keys, restoreKey)
	}
	if mover.Remote(v) {
		keys = append(keys, mover.RemoteKey)
	}
	return append(keys, mover.StandbyKeys(v)...)
}

func (c *caches) nodeIDs() (ids []string) {
	for _, storage := range c.storages.List() {
		ids = append(ids, storage.Name)
	}
	slices.Sort(ids)
	return ids
}

func (c *controller) storageChanged(old, current *v1alpha1.NodeStorage) {
	id := kube.Either(old, current).Name
	c.capacityWork.AddAfter(id, capacityDelay)
	c.disksChanged(old, current)
	c.mover.StorageChanged(old, current)
	c.backupsChanged(old, current)
	if nodecapacity.Silence(old) != "" && nodecapacity.Silence(current) == "" {
		c.hear(current.Status.NodeName)
		c.livenessWork.Add(id)
	}
	if nodecapacity.Silence(old) == "" && nodecapacity.Silence(current) != "" {
		for _, v := range c.volumes.Indexed(id) {
			c.leftovers.Add(v.Name)
		}
	}
	if old == nil || current == nil {
		c.heirWork.Add(id)
	}
}

func (c *controller) volumeChanged(old, current *v1alpha1.Volume) {
	v := kube.Either(old, current)
	c.outstanding.note(v.Spec.Node, v.Name)
	c.capacityWork.AddAfter(v.Spec.Node, capacityDelay)
	c.mover.VolumeChanged(old, current)
	if placement.Outside(v.Spec.Source) {
		c.director.Wake()
		c.restoreWork.Add(v.Spec.ClaimNamespace + "/" + v.Spec.ClaimName)
	}
	c.leftovers.Add(v.Name)
	c.bindingWork.Add(v.Name)
	if storage := c.storages.Get(v.Spec.Node); storage != nil && storage.Annotations[v1alpha1.HeirAnnotation] != v.Annotations[v1alpha1.HeirAnnotation] {
		c.heirWork.Add(v.Spec.Node)
	}
}

func (c *controller) nodeChanged(old, current *corev1.Node) {
	if old != nil && current != nil && nodecapacity.NodeID(old) == nodecapacity.NodeID(current) {
		return
	}
	for _, node := range []*corev1.Node{old, current} {
		if node != nil {
			c.heirWork.Add(nodecapacity.NodeID(node))
			c.heirWork.Add(node.Name)
		}
	}
}

func (c *controller) claimChanged(old, current *corev1.PersistentVolumeClaim) {
	if c.director.Wake(); current != nil && backupOf(current) != nil {
		c.restoreWork.Add(kube.Key(current))
	}
	if old != nil {
		c.leftovers.Add(nodecapacity.VolumeName(old))
	}
	if v := c.volumeOf(current); v != nil {
		c.mover.ClaimChanged(v.Name)
	}
	if current != nil && inspect.AwaitsNode(current) {
		if pv := c.persistent.Get(current.Spec.VolumeName); pv != nil {
			c.bindingWork.Add(inspect.Handle(pv))
		}
	}
	for _, pod := range c.pods.Indexed(kube.Key(kube.Either(old, current))) {
		c.podChanged(pod, pod)
	}
}

// volumeOf returns nil unless there is a claim, and it names a PersistentVolume that has a Volume.
func (c *caches) volumeOf(claim *corev1.PersistentVolumeClaim) *v1alpha1.Volume {
	if claim != nil {
		if pv := c.persistent.Get(claim.Spec.VolumeName); pv != nil {
			return c.volumes.Get(inspect.Handle(pv))
		}
	}
	return nil
}

func (c *controller) classChanged(old, current *storagev1.StorageClass) {
	if kube.Either(old, current).Provisioner == v1alpha1.CSIDriverName {
		for _, id := range c.nodeIDs() {
			c.capacityWork.Add(id)
		}
		for _, v := range c.volumes.List() {
			c.mover.ClaimChanged(v.Name)
		}
	}
}

func claimKeys(pod *corev1.Pod) []string {
	keys := podspec.ClaimNames(pod)
	for i, name := range keys {
		keys[i] = pod.Namespace + "/" + name
	}
	return keys
}

// trimPod keeps what says where a pod can go, and which storage it needs.
func trimPod(pod *corev1.Pod) {
	pod.Annotations = nil
	for _, containers := range [][]corev1.Container{pod.Spec.InitContainers, pod.Spec.Containers} {
		for i, container := range containers {
			containers[i] = corev1.Container{Resources: container.Resources, RestartPolicy: container.RestartPolicy}
		}
	}
	pod.Spec.Volumes = slices.DeleteFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.PersistentVolumeClaim == nil && v.Ephemeral == nil })
}

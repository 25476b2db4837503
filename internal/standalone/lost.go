package standalone

import (
	"context"
	"errors"
	"path/filepath"
	"slices"
	"syscall"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/driver/dra"
	"berth.io/berth/internal/host/containerd"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/node/supervisor"
	"berth.io/berth/internal/standalone/store"
)

// orphanFinalizer keeps a pod whose workload was lost, until that is applied again.
const orphanFinalizer = "berth.io/orphan"

// completeStore makes up for what a store that was lost or damaged lacks. The kubelet
// would remove each pod that the store does not have, and wipe its disks.
func (n *Node) completeStore(ctx context.Context) error {
	objects, more := n.store.Snapshot(), store.NewObjects()
	switch n.store.State() {
	case store.Complete:
		return nil
	case store.Unverified:
		// Release 0.1.0 kept no note of the volumes that it retained.
		for _, volumes := range findUnclaimed(n.agent.View().Records(), objects) {
			for _, v := range volumes {
				if boundClaim(v.Name, objects) == nil {
					release(more, v.Name)
				}
			}
		}
		if err := n.store.Complete(more.All()...); !errors.Is(err, syscall.ENOSPC) {
			return err
		}
		return nil // It works as it is, and the next start tries again.
	case store.Partial:
	}
	if err := n.disownLostClaims(ctx, objects); err != nil {
		return err
	}
	pods, err := savedPods(n.KubeletDir())
	if err != nil {
		return err
	}
	more.Put(n.lostJobs(objects).All()...)
	objects = objects.With(more.All()...)
	for _, pod := range slices.Concat(pods, store.List[*corev1.Pod](objects)) {
		if owner := metav1.GetControllerOfNoCopy(pod); owner != nil && !hasOwner(pod, objects) {
			pod = pod.DeepCopy()
			pod.Finalizers = []string{orphanFinalizer}
		}
		more.Put(pod)
	}
	if len(pods) > 0 {
		n.log.Warn("the object store was lost or damaged, so the pods are kept as the kubelet has them; apply the manifests again", "pods", len(pods))
	}
	return n.store.Complete(more.All()...)
}

// disownLostClaims sets aside the disks that ResourceClaims which are not among objects kept between pods.
func (n *Node) disownLostClaims(ctx context.Context, objects store.Objects) error {
	var known []types.UID
	for _, claim := range store.List[*resourceapi.ResourceClaim](objects) {
		known = append(known, claim.UID)
	}
	disowned, err := n.agent.Claims.Disown(ctx, known...)
	if err != nil || n.mayRunContainers(ctx) {
		return err
	}
	for _, uid := range disowned {
		err = errors.Join(err, n.agent.Claims.Vacate(ctx, uid))
	}
	return err
}

// mayRunContainers says whether an earlier node may have left any running.
func (n *Node) mayRunContainers(ctx context.Context) bool {
	return n.config.Runtime.Socket != "" || containerd.InUse(ctx, supervisor.RuntimeDir(n.Root))
}

// savedPods returns the pods as the kubelet saved them, the oldest first.
func savedPods(kubeletDir string) (pods []*corev1.Pod, _ error) {
	uids, err := files.Names(filepath.Join(kubeletDir, "pods"))
	if files.IgnoreMissing(err) != nil {
		return nil, err
	}
	for _, uid := range uids {
		pod, err := files.ReadJSON[corev1.Pod](filepath.Join(kubeletDir, "pods", uid, "pod.json"))
		if err != nil || string(pod.UID) != uid {
			continue // It has never run.
		}
		pod.TypeMeta = metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"}
		pod.DeletionTimestamp, pod.DeletionGracePeriodSeconds = nil, nil
		pod.Status = corev1.PodStatus{Phase: corev1.PodPending}
		pods = append(pods, &pod)
	}
	slices.SortFunc(pods, func(a, b *corev1.Pod) int { return a.CreationTimestamp.Compare(b.CreationTimestamp.Time) })
	return pods, nil
}

func controllerKey(pod *corev1.Pod) manifest.Key {
	owner := metav1.GetControllerOfNoCopy(pod)
	return manifest.Key{Kind: owner.Kind, Namespace: pod.Namespace, Name: owner.Name}
}

// hasOwner takes a workload's pod.
func hasOwner(pod *corev1.Pod, objects store.Objects) bool {
	owner := objects.At(controllerKey(pod))
	return owner != nil && metav1.IsControlledBy(pod, owner)
}

func isOrphan(pod *corev1.Pod) bool { return slices.Contains(pod.Finalizers, orphanFinalizer) }

// adoptOrphans gives a new workload the UID of the lost one of its name, and with that its pods.
func adoptOrphans(object manifest.Object, stored store.Objects) {
	for _, pod := range store.List[*corev1.Pod](stored) {
		if isOrphan(pod) && controllerKey(pod) == manifest.KeyOf(object) {
			object.SetUID(metav1.GetControllerOfNoCopy(pod).UID)
		}
	}
}

// regain gives those of the claims that have no allocation the UIDs under which the ledger
// has their disks, if it does, and returns the devices that they may then be allocated.
func (n *Node) regain(claims []*resourceapi.ResourceClaim) []dra.Device {
	own := map[string]bool{}
	for _, disk := range n.agent.View().Claimables() {
		for _, claim := range claims {
			if claim.Status.Allocation == nil && disk.Tenancy.Namespace == claim.Namespace && disk.Tenancy.Name == claim.Name {
				claim.UID, own[disk.ID.Short()] = disk.Owner.UID, true
			}
		}
	}
	devices := slices.Clone(n.agent.DRA.Devices())
	for i, d := range devices {
		if len(own) > 0 && d.IsDisk() {
			devices[i].Held, devices[i].Returning = !own[d.Name], false
		}
	}
	return devices
}

// dropHalves removes from salvaged objects what is of no use without a part that was lost.
// A claim that loses its binding gets its volume back by name, and nothing is left to be erased.
func dropHalves(objects store.Objects) {
	for _, object := range objects.OfKinds("PersistentVolumeClaim", "VolumeSnapshot") {
		if object.GetDeletionTimestamp() != nil {
			objects.Delete(manifest.KeyOf(object))
		}
	}
	for _, claim := range store.List[*corev1.PersistentVolumeClaim](objects) {
		if claim.Spec.VolumeName != "" && boundClaim(claim.Spec.VolumeName, objects) == nil {
			objects.Put(unbound(claim))
		}
	}
	for _, persistent := range store.List[*corev1.PersistentVolume](objects) {
		if holder := persistent.Spec.ClaimRef; holder != nil && objects.At(store.KeyFor[*corev1.PersistentVolumeClaim](holder.Namespace, holder.Name)) == nil {
			objects.Delete(manifest.KeyOf(persistent))
		}
	}
}

func unbound(claim *corev1.PersistentVolumeClaim) *corev1.PersistentVolumeClaim {
	claim = claim.DeepCopy()
	claim.Spec.VolumeName, claim.Status = "", corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimPending}
	return claim
}

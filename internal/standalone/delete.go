package standalone

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/allocator"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/internal/node/supervisor"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/kubelet"
)

// Delete removes objects, all or none, and returns once their pods have left the
// node. It keeps claims and snapshots, unless the request says to erase them.
func (n *Node) Delete(ctx context.Context, request routes.Deletion) ([]routes.Outcome, error) {
	outcomes, going, err := n.unstore(ctx, request)
	if err == nil {
		err = n.awaitDeparture(ctx, going)
	}
	if err != nil {
		return nil, err
	}
	n.changing.Lock()
	defer n.changing.Unlock()
	return outcomes, errors.Join(n.eraseClaims(ctx), n.eraseSnapshots(ctx))
}

// unstore returns the pods that must leave because of the request.
func (n *Node) unstore(ctx context.Context, request routes.Deletion) (outcomes []routes.Outcome, going []*corev1.Pod, err error) {
	n.changing.Lock()
	defer n.changing.Unlock()
	supervisor.FreeSpace(n.Root, supervisor.ChangePieces)
	before, _ := n.cluster.departures()
	stored := n.store.Snapshot()
	n.forgetUnclaimed()
	err = n.store.Update(func(objects store.Objects) error {
		for _, key := range request.Keys {
			if err := checkOwner(objects.At(key), request.Source); err != nil {
				return err
			}
			done, err := n.drop(objects, key, request.Erase, before)
			if err != nil {
				return err
			}
			outcomes = append(outcomes, routes.Outcome{Key: key, Done: done})
		}
		return checkDeletion(request, n.store.Snapshot(), objects)
	})
	if err != nil {
		return nil, nil, err
	}
	n.reconcile(ctx)
	if n.stalled != nil {
		return outcomes, nil, n.clearStalled(ctx, stored)
	}
	after, _ := n.cluster.departures()
	going = slices.DeleteFunc(after, func(pod *corev1.Pod) bool {
		return slices.Contains(before, pod) && !slices.Contains(request.Keys, manifest.KeyOf(pod))
	})
	if request.GraceSeconds != nil {
		n.hurry(going, *request.GraceSeconds)
	}
	return outcomes, going, nil
}

// checkDeletion refuses to delete what the objects that stay still need.
func checkDeletion(request routes.Deletion, before, after store.Objects) error {
	needed := sync.OnceValue(func() map[manifest.Key]manifest.Object { return neededSources(after) })
	for _, key := range request.Keys {
		if object := after.At(key); object != nil && object.GetDeletionTimestamp() != nil && !unmade(before.At(key)) && needed()[key] != nil {
			return fmt.Errorf("%s has yet to make a volume from %s; wait until it has, or delete %[1]s first", manifest.KeyOf(needed()[key]), key)
		}
	}
	return checkUnreserved(before, after)
}

// hurry replaces the grace period of pods that were deleted, and are stopping.
func (n *Node) hurry(leaving []*corev1.Pod, graceSeconds int64) {
	for _, pod := range leaving {
		pod = pod.DeepCopy()
		pod.DeletionGracePeriodSeconds = &graceSeconds
		n.tell(kubelet.DELETE, []*corev1.Pod{pod})
	}
}

func (n *Node) drop(objects store.Objects, key manifest.Key, erase bool, leaving []*corev1.Pod) (string, error) {
	object := objects.At(key)
	if group, ok := object.(*snapshot.VolumeGroupSnapshot); ok {
		return n.dropGroup(objects, group, erase)
	}
	if s, ok := object.(*snapshot.VolumeSnapshot); ok {
		if group := s.Status.VolumeGroupSnapshotName; group != "" && s.DeletionTimestamp == nil {
			return "", fmt.Errorf("%s is one of a group; to erase them all, run: berth delete volumegroupsnapshot %s -n %s --yes", key, group, s.Namespace)
		}
		if err := n.checkStill(snapshotName(s)); err != nil && erase {
			return "", err
		}
		return n.dropSnapshot(objects, s, erase), nil
	}
	if c, ok := object.(*resourceapi.ResourceClaim); ok && !erase && allocator.Immediate(c) && c.Status.Allocation != nil {
		return fmt.Sprintf("kept; to give up its disks and their data, run: berth delete resourceclaim %s -n %s --yes", key.Name, key.Namespace), nil
	}
	claim, isClaim := object.(*corev1.PersistentVolumeClaim)
	switch {
	case object == nil && slices.ContainsFunc(leaving, func(pod *corev1.Pod) bool { return manifest.KeyOf(pod) == key }):
		return "deleted", nil
	case object == nil:
		return routes.NotFound, nil
	case !isClaim:
		objects.Delete(key)
		return "deleted", nil
	case !erase:
		return fmt.Sprintf("kept; to erase it, run: berth delete pvc %s -n %s --yes", key.Name, key.Namespace), nil
	}
	if user := usersAmong(store.List[*corev1.Pod](objects), leaving, n.dormant)[key]; user != nil && !unmade(claim) {
		return "", fmt.Errorf("pod %s uses claim %s; delete the pod, or its workload, first", user.Name, claim.Name)
	}
	if err := n.checkStill(volumeNameOf(claim)); err != nil {
		return "", err
	}
	markForErasure(objects, claim)
	const stays = "deleted, and its volume retained; to erase that, run: berth delete volume %s --yes"
	if n.retained(objects, claim) {
		return fmt.Sprintf(stays, volumeNameOf(claim)), nil
	}
	// It would have got this one back, and so will the next claim of its name.
	if kept := n.unclaimed()[key]; claim.Spec.VolumeName == "" && len(kept) > 0 && kept[0].Name != newVolumeName(claim) {
		return fmt.Sprintf(stays, kept[0].Name), nil
	}
	if _, none := n.agent.Volumes.Get(volumeNameOf(claim)); unmade(claim) && none != nil {
		return "deleted", nil
	}
	return n.erasure(volumeNameOf(claim)), nil
}

// erasure is the outcome of deleting a volume.
func (n *Node) erasure(volume string) string {
	if fate := n.agent.View().Unerasable(volume); fate != "" {
		return "deleted, but not erased: " + fate
	}
	return "erased"
}

// markForErasure records the intent to erase a claim or VolumeSnapshot, which outlasts a crash.
func markForErasure(objects store.Objects, object manifest.Object) {
	marked := object.DeepCopyObject().(manifest.Object)
	marked.SetDeletionTimestamp(new(metav1.Now()))
	objects.Put(marked)
}

// retained says whether deleting a claim leaves its volume, as it does one that may be another's.
func (n *Node) retained(objects store.Objects, claim *corev1.PersistentVolumeClaim) bool {
	if volumeFinder(n.agent.Volumes.Get).checkRecord(claim) != nil {
		return true
	}
	if volume, bound := store.Get[*corev1.PersistentVolume](objects, "", claim.Spec.VolumeName); bound {
		return volume.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain
	}
	volume, _ := n.agent.Volumes.Get(volumeNameOf(claim))
	class, _ := n.classOf(claim, objects)
	return volume.State == model.VolumeReady && (class == nil || ptr.Deref(class.ReclaimPolicy, "") == corev1.PersistentVolumeReclaimRetain)
}

// eraseClaims erases the claims that are marked for it, and the ephemeral ones whose pod has gone and that no copy or move still needs.
func (n *Node) eraseClaims(ctx context.Context) (err error) {
	objects := n.store.Snapshot()
	leaving, _ := n.cluster.departures()
	present := map[types.UID]bool{}
	for _, pod := range slices.Concat(store.List[*corev1.Pod](objects), leaving, n.dormant) {
		present[pod.UID] = true
	}
	for _, claim := range store.List[*corev1.PersistentVolumeClaim](objects) {
		key, owner := manifest.KeyOf(claim), metav1.GetControllerOfNoCopy(claim)
		if claim.DeletionTimestamp != nil || owner != nil && !present[owner.UID] && !n.isBeingCopied(key) && n.checkStill(volumeNameOf(claim)) == nil {
			err = errors.Join(err, n.stopCopy(ctx, claim), n.erase(ctx, claim, n.retained(objects, claim)))
		}
	}
	return err
}

func (n *Node) erase(ctx context.Context, claim *corev1.PersistentVolumeClaim, retain bool) error {
	name := volumeNameOf(claim)
	if !retain {
		if err := n.agent.Volumes.Delete(ctx, name); err != nil {
			return fmt.Errorf("erase claim %s: %w", claim.Name, err)
		}
	}
	return n.store.Edit(func(objects store.Objects) {
		objects.Delete(manifest.KeyOf(claim))
		if holder := boundClaim(name, objects); !retain {
			objects.Delete(store.KeyFor[*corev1.PersistentVolume]("", name))
		} else if holder == nil || holder.UID == claim.UID {
			release(objects, name)
		}
	})
}

// EraseVolume erases a volume that no claim is bound to, and says what was done.
func (n *Node) EraseVolume(ctx context.Context, name string) (string, error) {
	n.changing.Lock()
	defer n.changing.Unlock()
	if claim := boundClaim(name, n.store.Snapshot()); claim != nil {
		return "", fmt.Errorf("volume %s belongs to a claim; run: berth delete pvc %s -n %s --yes", name, claim.Name, claim.Namespace)
	}
	if s := holderOf(name, n.store.Snapshot()); s != nil {
		return "", fmt.Errorf("volume %s is a VolumeSnapshot's; run: berth delete volumesnapshot %s -n %s --yes", name, s.Name, s.Namespace)
	}
	volume, err := n.agent.Volumes.Get(name)
	if err = cmp.Or(err, n.checkStill(name)); err != nil {
		return "", err
	}
	if volume.Role != "" {
		return "", fmt.Errorf("%s is a copy that a move has left; see berth volume discard %[1]s", name)
	}
	supervisor.FreeSpace(n.Root, supervisor.ChangePieces)
	done := n.erasure(name)
	if err := n.agent.Volumes.Delete(ctx, name); err != nil {
		return "", err
	}
	return done, n.store.Edit(func(objects store.Objects) {
		if volume.IsSnapshot() && !released(name, objects) {
			n.releaseSnapshots(objects, ownerKey(volume))
		}
		objects.Delete(store.KeyFor[*corev1.PersistentVolume]("", name))
	})
}

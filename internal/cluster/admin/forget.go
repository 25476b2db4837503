// Package admin carries out an operator's decisions about a cluster's
// hardware, through the API alone. It never sets a Volume's erase field.
package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/moveplan"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/podspec"
)

// ErrUnknownNode means that no NodeStorage or Volume has that node ID.
var ErrUnknownNode = errors.New("berth knows no such node")

// Loss is a volume that forgetting gives up, with all that refers to it.
type Loss struct {
	Volume *v1alpha1.Volume
	// Persistent and Claim are nil if there is none.
	Persistent *corev1.PersistentVolume
	Claim      *corev1.PersistentVolumeClaim
	Pods       []*corev1.Pod
	// Standby has a Moment if the volume can be promoted instead.
	Standby model.StandbyState
}

// Plan is what forgetting a node or a disk would do.
type Plan struct {
	Losses []Loss
	// retired is the NodeStorage of a node that is forgotten.
	retired *v1alpha1.NodeStorage
	// force says that no kubelet is left to confirm that pods have stopped.
	force bool
}

// ForgetNode plans to give up the node with that ID. It refuses one whose agent is at work.
func ForgetNode(ctx context.Context, client *kube.Client, id string) (Plan, error) {
	storage, err := client.NodeStorages.Find(ctx, id)
	if err != nil {
		return Plan{}, err
	}
	if nodecapacity.Silence(storage) == "" {
		return Plan{}, fmt.Errorf("node %q is not dead: its berth agent is at work", id)
	}
	losses, err := lossesOn(ctx, client, id, func(*v1alpha1.Volume) bool { return true })
	if err == nil && storage == nil && len(losses) == 0 {
		err = fmt.Errorf("%q: %w", id, ErrUnknownNode)
	}
	return Plan{Losses: losses, retired: storage, force: true}, err
}

// ForgetDisk plans to give up the volumes that have any part on a disk.
func ForgetDisk(ctx context.Context, client *kube.Client, disk inspect.Disk) (Plan, error) {
	losses, err := lossesOn(ctx, client, disk.Node, func(v *v1alpha1.Volume) bool {
		return v.Status.Disk == disk.ID || slices.Contains(v.Status.Disks, disk.ID)
	})
	return Plan{Losses: losses, force: disk.Silence != ""}, err
}

func lossesOn(ctx context.Context, client *kube.Client, id string, lost func(*v1alpha1.Volume) bool) (losses []Loss, _ error) {
	volumes, err := client.Volumes.Where(v1alpha1.VolumeNodeField, id).List(ctx)
	if err != nil {
		return nil, err
	}
	persistent, err := client.PersistentVolumes.List(ctx)
	if err != nil {
		return nil, err
	}
	storages, err := client.NodeStorages.Map(ctx)
	if err != nil {
		return nil, err
	}
	for _, v := range volumes {
		if !lost(v) {
			continue
		}
		if err := checkUnmoved(ctx, client, v); err != nil {
			return nil, err
		}
		loss := Loss{Volume: v}
		if !v.Spec.Forgotten && !v.Spec.Erase {
			loss.Standby = moveplan.StandbyOf(v, storages)
		}
		for _, pv := range persistent {
			// One that was rebound under another name may have left a released one behind.
			if inspect.Handle(pv) == v.Name && (loss.Persistent == nil || inspect.Bound(pv)) {
				loss.Persistent = pv
			}
		}
		if err := loss.findUsers(ctx, client); err != nil {
			return nil, err
		}
		// What an earlier, interrupted run has left is still to do.
		if !v.Spec.Forgotten || loss.Persistent != nil || loss.Claim != nil {
			losses = append(losses, loss)
		}
	}
	return losses, nil
}

// checkUnmoved refuses to give up a volume that is safe on another node, though its Volume does not say so yet.
func checkUnmoved(ctx context.Context, client *kube.Client, v *v1alpha1.Volume) error {
	if v.Spec.Move == "" {
		return nil
	}
	move, err := FindMove(ctx, client, v1alpha1.VolumeMoveSpec{Volume: v.Name})
	if move != nil && move.Status.Outcome == v1alpha1.MoveCommitted && move.Status.Node != v.Spec.Node {
		return fmt.Errorf("volume %s has just moved to node %q: try again once berth's controller has recorded that", v.Name, move.Status.Node)
	}
	return err
}

// findUsers finds the volume's own claim, never a successor of the same name, and its pods.
func (l *Loss) findUsers(ctx context.Context, client *kube.Client) error {
	namespace, name := l.Volume.Spec.ClaimNamespace, l.Volume.Spec.ClaimName
	if l.Persistent != nil && l.Persistent.Spec.ClaimRef != nil {
		namespace, name = l.Persistent.Spec.ClaimRef.Namespace, l.Persistent.Spec.ClaimRef.Name
	}
	if name == "" {
		return nil
	}
	claim, err := client.Claims.In(namespace).Find(ctx, name)
	if err != nil || claim == nil {
		return err
	}
	bound := l.Persistent != nil && claim.Spec.VolumeName == l.Persistent.Name
	waiting := claim.Spec.VolumeName == "" && nodecapacity.VolumeName(claim) == l.Volume.Name
	if !bound && !waiting && claim.Spec.VolumeName != l.Volume.Name {
		return nil
	}
	pods, err := client.Pods.In(namespace).List(ctx)
	l.Claim, l.Pods = claim, slices.DeleteFunc(pods, func(pod *corev1.Pod) bool { return !slices.Contains(podspec.ClaimNames(pod), name) })
	return err
}

// Forget carries the plan out. It can be run again if it is interrupted.
func (p Plan) Forget(ctx context.Context, client *kube.Client) error {
	for _, loss := range p.Losses {
		if err := p.giveUp(ctx, client, loss); err != nil {
			return fmt.Errorf("volume %s: %w", loss.Volume.Name, err)
		}
	}
	if p.retired == nil {
		return nil
	}
	return client.NodeStorages.Delete(ctx, p.retired)
}

func (p Plan) giveUp(ctx context.Context, client *kube.Client, loss Loss) error {
	// This comes first, so that deleting the claim erases nothing if the hardware returns.
	var moved error
	err := kube.IgnoreNotFound(client.Volumes.Edit(ctx, loss.Volume.Name, func(v *v1alpha1.Volume) {
		if v.Spec.Epoch == loss.Volume.Spec.Epoch {
			v.Spec.Forgotten = true
		} else {
			moved = fmt.Errorf("it has just been promoted or moved, and is on node %q: run this again", v.Spec.Node)
		}
	}))
	err = errors.Join(err, moved)
	// The claim goes before its pods, so that their successors cannot take it.
	if err == nil && loss.Claim != nil {
		err = client.Claims.Delete(ctx, loss.Claim)
	}
	deletePod := client.Pods.Delete
	if p.force {
		deletePod = client.Pods.ForceDelete
	}
	for _, pod := range loss.Pods {
		if err == nil {
			err = deletePod(ctx, pod)
		}
	}
	if err == nil && loss.Persistent != nil {
		err = client.PersistentVolumes.Delete(ctx, loss.Persistent)
	}
	return err
}

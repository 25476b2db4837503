package mover

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
)

const (
	// replacedAnnotation marks a PersistentVolume that has been saved in its move, and made Retain.
	replacedAnnotation = "berth.io/replaced"
	// reboundAnnotation changes to make Kubernetes look at a claim whose PersistentVolume is back.
	reboundAnnotation = "berth.io/rebound-at"
	selectedNode      = "volume.kubernetes.io/selected-node"
	// bindingPeriod is how often a move looks whether Kubernetes has bound a claim again.
	bindingPeriod = 50 * time.Millisecond
)

// repointAll makes every PersistentVolume of the move name a node. It says what it is still waiting for.
func (r *run) repointAll(ctx context.Context, node string, poolOf func(v1alpha1.MovingVolume) string) (waiting string, _ error) {
	for i := range r.status.Volumes {
		moving := &r.status.Volumes[i]
		// One that is half replaced comes first, since only one is saved at a time.
		if err := r.replace(ctx, moving, node, poolOf(*moving)); err != nil {
			return "", err
		}
		for _, name := range moving.PersistentVolumes {
			pv, err := r.repoint(ctx, moving, name, node, poolOf(*moving))
			if err != nil {
				return "", err
			}
			if bound, err := r.rebind(ctx, pv, node); err != nil {
				return "", err
			} else if !bound {
				waiting = "waiting for Kubernetes to bind PersistentVolume " + name + " again"
			}
		}
	}
	if waiting != "" {
		since := cmp.Or(r.status.OutcomeTime, r.status.CutoverTime)
		r.again(min(max(bindingPeriod, time.Since(since.Time)/10), cutoverPeriod))
	}
	return waiting, nil
}

// repoint returns the PersistentVolume as it then is, or nil if someone has deleted it.
func (r *run) repoint(ctx context.Context, moving *v1alpha1.MovingVolume, name, node, pool string) (*corev1.PersistentVolume, error) {
	pv, err := r.client.PersistentVolumes.Find(ctx, name)
	if err != nil || pv == nil || inspect.Handle(pv) != moving.Name || pv.DeletionTimestamp != nil {
		return nil, err
	}
	if model.NodeOf(pv) == node {
		return pv, nil
	}
	edited := pv.DeepCopy()
	edited.Spec.NodeAffinity = model.Volume{Node: node}.NodeAffinity()
	// Only a server with the feature MutablePVNodeAffinity allows that.
	if edited, err = r.client.PersistentVolumes.Update(ctx, edited); !apierrors.IsInvalid(err) {
		return edited, err
	}
	// An admission policy may forbid making it again.
	if err := r.client.PersistentVolumes.CheckCreate(ctx, successor(pv, node, pool)); err != nil && !apierrors.IsAlreadyExists(err) {
		return nil, err
	}
	if err := r.remember(ctx, moving, pv); err != nil {
		return nil, err
	}
	if err := r.replace(ctx, moving, node, pool); err != nil {
		return nil, err
	}
	return r.client.PersistentVolumes.Find(ctx, name)
}

func (r *run) remember(ctx context.Context, moving *v1alpha1.MovingVolume, pv *corev1.PersistentVolume) error {
	pv = pv.DeepCopy()
	pv.ManagedFields, pv.Status = nil, corev1.PersistentVolumeStatus{}
	text, err := json.Marshal(pv)
	if err != nil {
		return err
	}
	moving.Replacing = string(text)
	defer failpoint.MoveRemembered.Reach()
	return r.save(ctx)
}

// replace deletes the PersistentVolume that a move has saved, if it has saved one, and makes it again on a node.
func (r *run) replace(ctx context.Context, moving *v1alpha1.MovingVolume, node, pool string) error {
	if moving.Replacing == "" {
		return nil
	}
	saved := new(corev1.PersistentVolume)
	if err := json.Unmarshal([]byte(moving.Replacing), saved); err != nil || saved.Spec.CSI == nil {
		return fmt.Errorf("the saved PersistentVolume of %s is unreadable: %w", moving.Name, cmp.Or(err, model.ErrInvalid))
	}
	live, err := r.client.PersistentVolumes.Find(ctx, saved.Name)
	switch {
	case err != nil:
		return err
	case live == nil:
	case live.UID != saved.UID, live.Annotations[replacedAnnotation] == "" && model.NodeOf(live) == node:
		moving.Replacing = ""
		return r.save(ctx)
	case live.Annotations[replacedAnnotation] == "" && live.ResourceVersion != saved.ResourceVersion:
		// Someone has edited it since it was saved.
		if err := r.remember(ctx, moving, live); err != nil {
			return err
		}
		return r.replace(ctx, moving, node, pool)
	}
	if err := Remake(ctx, r.client, saved, live, node, pool); err != nil {
		return err
	}
	failpoint.MoveRepointed.Reach()
	moving.Replacing = ""
	return r.save(ctx)
}

// Remake deletes a PersistentVolume unless live is nil, which erases nothing, and makes it as it was saved, but on a node and in a pool.
func Remake(ctx context.Context, client *kube.Client, saved, live *corev1.PersistentVolume, node, pool string) error {
	fresh := successor(saved, node, pool)
	if live != nil {
		if err := remove(ctx, client, live.DeepCopy()); err != nil {
			return err
		}
	}
	_, err := client.PersistentVolumes.Create(ctx, fresh)
	return err
}

func successor(saved *corev1.PersistentVolume, node, pool string) *corev1.PersistentVolume {
	saved = saved.DeepCopy()
	fresh := &corev1.PersistentVolume{Spec: saved.Spec, ObjectMeta: metav1.ObjectMeta{
		Name: saved.Name, Labels: saved.Labels, Annotations: saved.Annotations, Finalizers: saved.Finalizers, OwnerReferences: saved.OwnerReferences,
	}}
	if fresh.Spec.NodeAffinity = (model.Volume{Node: node}).NodeAffinity(); pool != "" && fresh.Spec.CSI.VolumeAttributes != nil {
		fresh.Spec.CSI.VolumeAttributes[v1alpha1.PoolParameter] = pool
	}
	return fresh
}

func remove(ctx context.Context, client *kube.Client, pv *corev1.PersistentVolume) (err error) {
	if pv.Annotations[replacedAnnotation] == "" || pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain {
		metav1.SetMetaDataAnnotation(&pv.ObjectMeta, replacedAnnotation, "true")
		pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
		if pv, err = client.PersistentVolumes.Update(ctx, pv); err != nil {
			return err
		}
	}
	if err := client.PersistentVolumes.Delete(ctx, pv); err != nil {
		return err
	}
	defer failpoint.MoveUnbound.Reach()
	return kube.IgnoreNotFound(client.PersistentVolumes.Patch(ctx, pv, map[string]any{"metadata": map[string]any{"uid": pv.UID, "finalizers": nil}}))
}

// rebind says whether a PersistentVolume's claim, if it has one, is bound to it. Kubernetes
// takes the claim for Lost while that is away, and looks again only when the claim changes.
func (r *run) rebind(ctx context.Context, pv *corev1.PersistentVolume, node string) (bound bool, _ error) {
	if pv == nil || pv.Spec.ClaimRef == nil {
		return true, nil
	}
	claim, err := r.client.Claims.In(pv.Spec.ClaimRef.Namespace).Find(ctx, pv.Spec.ClaimRef.Name)
	if err != nil || claim == nil || claim.UID != pv.Spec.ClaimRef.UID || claim.Spec.VolumeName != pv.Name {
		return true, err
	}
	if !inspect.Bound(pv) {
		return false, nil
	}
	annotations := map[string]string{}
	if nodes := r.Nodes.Indexed(node); len(nodes) == 1 && claim.Annotations[selectedNode] != "" && claim.Annotations[selectedNode] != nodes[0].Name {
		annotations[selectedNode] = nodes[0].Name
	}
	if bound = claim.Status.Phase == corev1.ClaimBound; !bound {
		annotations[reboundAnnotation] = time.Now().UTC().Format(time.RFC3339Nano)
	}
	if len(annotations) == 0 {
		return bound, nil
	}
	return bound, r.client.Claims.Patch(ctx, claim, map[string]any{"metadata": map[string]any{"annotations": annotations}})
}

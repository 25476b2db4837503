package mover

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/moveplan"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/snapshot"
)

// RollbackPeriod is how often a rollback looks at what no cache tells it of: its pods, its claim and its VolumeSnapshot.
const RollbackPeriod = 250 * time.Millisecond

// Rollbacks does the controller's part in rollbacks, which the agents lead: it
// evicts the pods, and gives the snapshot of the present state its objects.
type Rollbacks struct {
	Client   *kube.Client
	Storages *kube.Cache[*v1alpha1.NodeStorage]
}

func needsController(v *v1alpha1.Volume) bool {
	if v == nil {
		return false
	}
	reason := model.RollbackCondition(v).Reason
	return v.Annotations[v1alpha1.ParkedAnnotation] != "" || reason == v1alpha1.RollbackStoppingPods || reason == v1alpha1.RollbackKeeping && !v.Spec.Rollback.Kept
}

// Tend takes a Volume's rollback, if it has one, a step on. It says whether to look again after RollbackPeriod.
func (r Rollbacks) Tend(ctx context.Context, seen *v1alpha1.Volume) (again bool, _ error) {
	if !needsController(seen) {
		return false, nil
	}
	v, err := r.Client.Volumes.Find(ctx, seen.Name) // A cache may show one that has failed as still under way.
	if err != nil || !needsController(v) {
		return false, err
	}
	condition := model.RollbackCondition(v)
	if condition.Reason == v1alpha1.RollbackStoppingPods {
		// An agent that has stopped says nothing more, and no longer keeps pods from the volume.
		patience := model.RollbackPatience + time.Duration(v.Spec.Rollback.GraceSeconds)*time.Second
		if nodecapacity.Silence(r.Storages.Get(v.Spec.Node)) == "" && time.Since(condition.LastTransitionTime.Time) < patience {
			return true, r.stopPods(ctx, v)
		}
	}
	if v, err = r.unpark(ctx, v); err == nil && condition.Reason == v1alpha1.RollbackKeeping && !v.Spec.Rollback.Kept {
		err = r.keep(ctx, v)
	}
	return true, err
}

// stopPods evicts the pods that have the volume. A kubelet unstages it only while none of its pods
// wants it, so if a successor has been bound too soon, the next must wait unscheduled.
func (r Rollbacks) stopPods(ctx context.Context, v *v1alpha1.Volume) error {
	claim, err := r.Client.Claims.In(v.Spec.ClaimNamespace).Find(ctx, cmp.Or(v.Spec.ClaimName, "-"))
	if err != nil || claim == nil || claim.Spec.VolumeName == "" || moveplan.Ephemeral(claim) {
		return err
	}
	pv, err := r.Client.PersistentVolumes.Find(ctx, claim.Spec.VolumeName)
	isParked := v.Annotations[v1alpha1.ParkedAnnotation] != ""
	if err != nil || !isParked && (pv == nil || inspect.Handle(pv) != v.Name) {
		return err
	}
	pods, err := inspect.PodsOf(ctx, r.Client, claim)
	if err != nil {
		return err
	}
	pods = slices.DeleteFunc(pods, func(pod *corev1.Pod) bool { return metav1.GetControllerOf(pod) == nil && !v.Spec.Rollback.Force })
	if isParked || slices.ContainsFunc(pods, func(pod *corev1.Pod) bool {
		return pod.Status.Phase == corev1.PodPending && pod.DeletionTimestamp == nil
	}) {
		if _, _, err := r.point(ctx, v, claim.Spec.VolumeName, parked); err != nil {
			return err
		}
	}
	_, err = evict(ctx, pods, r.Client.Evict) // If a budget never allows it, the agent gives up.
	return err
}

// unpark returns the Volume as it then is.
func (r Rollbacks) unpark(ctx context.Context, v *v1alpha1.Volume) (*v1alpha1.Volume, error) {
	if v.Annotations[v1alpha1.ParkedAnnotation] == "" {
		return v, nil
	}
	v, pv, err := r.point(ctx, v, "", v.Spec.Node)
	if err != nil {
		return v, err
	}
	if pv != nil && pv.Spec.ClaimRef != nil {
		// Kubernetes takes the claim for Lost while its PersistentVolume is away, and looks again only when the claim changes.
		claim, err := r.Client.Claims.In(pv.Spec.ClaimRef.Namespace).Find(ctx, pv.Spec.ClaimRef.Name)
		if err != nil {
			return v, err
		}
		if claim != nil && claim.UID == pv.Spec.ClaimRef.UID && (claim.Status.Phase != corev1.ClaimBound || !inspect.Bound(pv)) {
			return v, r.Client.Claims.Annotate(ctx, claim, reboundAnnotation, time.Now().UTC().Format(time.RFC3339Nano))
		}
	}
	delete(v.Annotations, v1alpha1.ParkedAnnotation)
	return r.Client.Volumes.Update(ctx, v)
}

// point makes a PersistentVolume, by default the one that the Volume has saved, name a node. It
// returns both as they then are. The PersistentVolume is nil if someone else is deleting it.
func (r Rollbacks) point(ctx context.Context, v *v1alpha1.Volume, name, node string) (*v1alpha1.Volume, *corev1.PersistentVolume, error) {
	saved := new(corev1.PersistentVolume)
	if text := v.Annotations[v1alpha1.ParkedAnnotation]; text != "" {
		if err := json.Unmarshal([]byte(text), saved); err != nil || inspect.Handle(saved) != v.Name {
			return v, nil, fmt.Errorf("the saved PersistentVolume of %s is unreadable: %w", v.Name, cmp.Or(err, model.ErrInvalid))
		}
		name = saved.Name
	}
	live, err := r.Client.PersistentVolumes.Find(ctx, name)
	switch {
	case err != nil, live == nil && saved.Name == "":
		return v, nil, err
	case live == nil, live.Annotations[replacedAnnotation] != "" && saved.Name != "": // It is half replaced.
	case model.NodeOf(live) == node:
		return v, live, nil
	case live.DeletionTimestamp != nil:
		return v, nil, nil
	default:
		saved = live.DeepCopy()
		saved.ManagedFields, saved.Status = nil, corev1.PersistentVolumeStatus{}
		text, err := json.Marshal(saved)
		if err != nil {
			return v, nil, err
		}
		metav1.SetMetaDataAnnotation(&v.ObjectMeta, v1alpha1.ParkedAnnotation, string(text))
		if v, err = r.Client.Volumes.Update(ctx, v); err != nil {
			return v, nil, err
		}
		edited := live.DeepCopy()
		edited.Spec.NodeAffinity = model.Volume{Node: node}.NodeAffinity()
		if edited, err = r.Client.PersistentVolumes.Update(ctx, edited); !apierrors.IsInvalid(err) {
			return v, edited, err
		}
		if err := r.Client.PersistentVolumes.CheckCreate(ctx, successor(live, node, "")); err != nil && !apierrors.IsAlreadyExists(err) {
			return v, nil, err
		}
	}
	if err := Remake(ctx, r.Client, saved, live, node, ""); err != nil {
		return v, nil, err
	}
	live, err = r.Client.PersistentVolumes.Find(ctx, name)
	return v, live, err
}

// keep gives the snapshot that the agent has taken a Volume, a content and a VolumeSnapshot, and tells the agent once that is ready.
func (r Rollbacks) keep(ctx context.Context, v *v1alpha1.Volume) error {
	request := model.RollbackOf(v)
	name, node := request.KeptName(), r.Storages.Get(v.Spec.Node)
	kept, err := r.Client.Volumes.Find(ctx, name)
	if err != nil || node == nil {
		return err
	}
	if i := slices.IndexFunc(node.Status.Orphans, func(o v1alpha1.Orphan) bool { return o.Name == name }); kept == nil && i >= 0 {
		kept, err = r.Client.Volumes.Create(ctx, model.Adopted(node, node.Status.Orphans[i]))
	}
	if err != nil || kept == nil || kept.Status.Phase != v1alpha1.VolumeReady {
		return err
	}
	content := &snapshot.VolumeSnapshotContent{ObjectMeta: metav1.ObjectMeta{Name: name}, Spec: snapshot.ContentSpec{
		Driver: v1alpha1.CSIDriverName, DeletionPolicy: snapshot.Delete, Source: snapshot.ContentSource{SnapshotHandle: name}, SourceVolumeMode: corev1.PersistentVolumeFilesystem,
		VolumeSnapshotRef: corev1.ObjectReference{APIVersion: snapshot.APIVersion, Kind: "VolumeSnapshot", Namespace: v.Spec.ClaimNamespace, Name: request.KeepAs},
	}}
	if v.Spec.FSType == "" {
		content.Spec.SourceVolumeMode = corev1.PersistentVolumeBlock
	}
	if _, err := r.Client.SnapshotContents.Create(ctx, content); err != nil && !apierrors.IsAlreadyExists(err) {
		return err
	}
	object, err := r.Client.Snapshots.In(v.Spec.ClaimNamespace).Find(ctx, request.KeepAs)
	switch {
	case err != nil:
	case object == nil:
		_, err = r.Client.Snapshots.Create(ctx, &snapshot.VolumeSnapshot{
			ObjectMeta: metav1.ObjectMeta{Namespace: v.Spec.ClaimNamespace, Name: request.KeepAs},
			Spec:       snapshot.Spec{Source: snapshot.Source{VolumeSnapshotContentName: name}},
		})
	case object.Spec.Source.VolumeSnapshotContentName != name:
		err = fmt.Errorf("VolumeSnapshot %s %w", kube.Key(object), model.ErrConflict)
	case object.Status.ReadyToUse && object.DeletionTimestamp == nil:
		v.Spec.Rollback.Kept = true
		_, err = r.Client.Volumes.Update(ctx, v)
	}
	return err
}

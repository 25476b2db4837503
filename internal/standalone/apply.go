package standalone

import (
	"context"
	"errors"
	"fmt"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"berth.io/berth/internal/control"
	"berth.io/berth/internal/manifest"
	"berth.io/berth/internal/podspec"
	"berth.io/berth/internal/snapshot"
	"berth.io/berth/internal/standalone/store"
)

// Apply stores objects that Admit has passed, all or none, and returns once that
// is durable and their claims are bound, or cannot be yet.
func (n *Node) Apply(ctx context.Context, items store.Items) ([]control.Outcome, error) {
	n.changing.Lock()
	defer n.changing.Unlock()
	stored := n.store.Snapshot()
	all := stored.Clone()
	var outcomes []control.Outcome
	var changed []manifest.Object
	for _, object := range items {
		key := manifest.KeyOf(object)
		if err := checkOwner(stored[key], sourceOf(object)); err != nil {
			return nil, err
		}
		next, verb := merge(stored[key], object)
		outcomes = append(outcomes, control.Outcome{Key: key, Done: verb})
		if verb != unchanged {
			all.Put(next)
			changed = append(changed, next)
		}
	}
	for _, object := range changed {
		// Admit saw the store as it was a moment ago.
		if errs := conflicts(object, stored, all); len(errs) > 0 {
			return nil, control.BadInput(fmt.Errorf("%s: %w", manifest.KeyOf(object), errs.ToAggregate()))
		}
	}
	if err := n.setPools(ctx, all); err != nil {
		return nil, control.BadInput(err)
	}
	if err := n.checkStorage(changed, all); err != nil {
		return nil, errors.Join(control.BadInput(err), n.setPools(ctx, stored))
	}
	if err := n.growBeforeStoring(ctx, changed); err != nil {
		return nil, errors.Join(err, n.setPools(ctx, stored))
	}
	err := n.store.Update(func(objects store.Objects) error {
		for _, object := range changed {
			if old, ok := objects[manifest.KeyOf(object)].(*corev1.Pod); ok && old.UID == object.GetUID() {
				object.(*corev1.Pod).Status = old.Status // The kubelet may have reported meanwhile.
			}
			objects.Put(object)
		}
		return nil
	})
	n.reconcile(ctx)
	return outcomes, err
}

// checkStorage refuses a growth, a snapshot or a copy that cannot be carried out.
// A new claim may wait for room.
func (n *Node) checkStorage(changed []manifest.Object, all store.Objects) error {
	view := n.agent.View()
	p := placer{machine: n.Machine, objects: all, view: view, room: view.Room(), find: n.agent.Volume}
	for _, object := range changed {
		if errs := p.placeChange(object); len(errs) > 0 {
			return fmt.Errorf("%s: %w", manifest.KeyOf(object), errs.ToAggregate())
		}
	}
	return nil
}

const (
	created    = "created"
	configured = "configured"
	replaced   = "replaced"
	unchanged  = "unchanged"
)

// merge returns what to store when next is applied over old, which may be nil.
func merge(old, next manifest.Object) (manifest.Object, string) {
	next = next.DeepCopyObject().(manifest.Object)
	next.SetOwnerReferences(nil)
	next.SetDeletionTimestamp(nil)
	if old == nil {
		return stamp(next), created
	}
	switch next := next.(type) {
	case *corev1.Pod:
		if was := old.(*corev1.Pod); !equality.Semantic.DeepEqual(was.Spec, next.Spec) || podspec.Evicted(was) {
			return stamp(next), replaced
		}
		next.Status = old.(*corev1.Pod).Status
	case *resourceapi.ResourceClaim:
		next.Status = old.(*resourceapi.ResourceClaim).Status
	case *batchv1.Job:
		was := old.(*batchv1.Job)
		if !equality.Semantic.DeepEqual(was.Spec.Template, next.Spec.Template) {
			return stamp(next), replaced
		}
		next.Status = was.Status
	case *corev1.PersistentVolumeClaim:
		was := old.(*corev1.PersistentVolumeClaim)
		next.Status = was.Status
		if was.Spec.VolumeName != "" && (next.Spec.StorageClassName == nil || *next.Spec.StorageClassName == "") {
			next.Spec.StorageClassName = was.Spec.StorageClassName
		}
		next.Spec.VolumeName = was.Spec.VolumeName
	case *snapshot.VolumeSnapshot:
		next.Status = old.(*snapshot.VolumeSnapshot).Status
	}
	next.SetUID(old.GetUID())
	next.SetCreationTimestamp(old.GetCreationTimestamp())
	next.SetGeneration(old.GetGeneration())
	if equality.Semantic.DeepEqual(old, next) {
		return old, unchanged
	}
	next.SetGeneration(old.GetGeneration() + 1)
	return next, configured
}

// stamp makes an object a new one.
func stamp[T manifest.Object](object T) T {
	object.SetUID(uuid.NewUUID())
	object.SetCreationTimestamp(metav1.NewTime(time.Now().Truncate(time.Second)))
	object.SetGeneration(1)
	switch object := manifest.Object(object).(type) {
	case *corev1.Pod:
		object.Status = corev1.PodStatus{Phase: corev1.PodPending}
	case *corev1.PersistentVolumeClaim:
		object.Status = corev1.PersistentVolumeClaimStatus{Phase: corev1.ClaimPending}
	case *snapshot.VolumeSnapshot:
		object.Status = snapshot.Status{}
	case *resourceapi.ResourceClaim:
		object.Status = resourceapi.ResourceClaimStatus{}
	case *batchv1.Job:
		object.Status = batchv1.JobStatus{}
	}
	return object
}

package standalone

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/uuid"

	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/standalone/workload"
)

// Apply stores objects that Admit has passed, all or none. It returns once that is
// durable, their snapshots and clones are made, and their other claims are bound or
// cannot be yet. Copies come before pods and what those read: if one cannot be made,
// it is stored as failed, with only the objects that hold data.
func (n *Node) Apply(ctx context.Context, items store.Items) ([]routes.Outcome, error) {
	return n.apply(ctx, items, false)
}

// apply takes repeated from a caller that will give the items again by itself. Any copy
// that it refuses is then stored as failed, or that caller would have it made later.
func (n *Node) apply(ctx context.Context, items store.Items, repeated bool) ([]routes.Outcome, error) {
	n.changing.Lock()
	defer n.changing.Unlock()
	if err := cmp.Or(ctx.Err(), n.stalled); err != nil {
		return nil, err
	}
	stored := n.store.Snapshot()
	outcomes, changed, err := mergeAll(withTemplateCopies(items, stored), stored)
	if err != nil {
		return nil, err
	}
	all := stored.With(changed...)
	for _, object := range changed {
		// Admit saw the store as it was a moment ago.
		if errs := conflicts(object, stored, all); len(errs) > 0 {
			return nil, control.BadInput(fmt.Errorf("%s: %w", manifest.KeyOf(object), errs.ToAggregate()))
		}
	}
	if err := n.setPools(ctx, all); err != nil {
		return nil, control.BadInput(err)
	}
	n.unclaimed = findUnclaimed(n.agent.View().Records(), stored)
	checked := slices.DeleteFunc(slices.Clone(changed), func(object manifest.Object) bool { return repeated && unmade(object) })
	if err := n.checkStorage(checked, all); err != nil {
		return nil, errors.Join(control.BadInput(err), n.setPools(ctx, stored))
	}
	if err := n.growBeforeStoring(ctx, changed); err != nil {
		return nil, errors.Join(err, n.setPools(ctx, stored))
	}
	defer n.reconcile(ctx)
	if !slices.ContainsFunc(changed, unmade) {
		return outcomes, n.storeBound(ctx, changed, all)
	}
	return outcomes, n.storeWithCopies(ctx, changed, all, outcomes)
}

// mergeAll returns what becomes of each item, and the objects that are to be stored.
func mergeAll(items store.Items, stored store.Objects) (outcomes []routes.Outcome, changed []manifest.Object, _ error) {
	for _, object := range items {
		key := manifest.KeyOf(object)
		if err := checkOwner(stored.At(key), sourceOf(object)); err != nil {
			return nil, nil, err
		}
		next, verb := merge(stored.At(key), object)
		switch {
		case copyFailure(next) != "":
			next, verb = withFailure(next, ""), created
		case verb == created && workload.Is(key.Kind):
			adoptOrphans(next, stored)
		}
		if outcomes = append(outcomes, routes.Outcome{Key: key, Done: verb}); verb != unchanged {
			changed = append(changed, next)
		}
	}
	return outcomes, changed, nil
}

// storeWithCopies also notes in outcomes which copies got their data back.
func (n *Node) storeWithCopies(ctx context.Context, changed []manifest.Object, all store.Objects, outcomes []routes.Outcome) error {
	var data, rest []manifest.Object
	for _, object := range changed {
		if holdsData(manifest.KeyOf(object).Kind) {
			data = append(data, object)
		} else {
			rest = append(rest, object)
		}
	}
	err := n.storeBound(ctx, data, all)
	if err != nil {
		return err
	}
	n.unclaimed = findUnclaimed(n.agent.View().Records(), n.store.Snapshot())
	copier := n.newCopier(all)
	for _, object := range data {
		if unmade(object) {
			err = errors.Join(err, copier.make(ctx, manifest.KeyOf(object)))
		}
	}
	for i, outcome := range outcomes {
		outcomes[i].Done = cmp.Or(copier.found[outcome.Key], outcome.Done)
	}
	switch {
	case err == nil:
		return n.put(rest)
	case len(rest) > 0:
		return fmt.Errorf("%w\nno pod, workload, Service, ConfigMap or Secret was changed", err)
	}
	return err
}

// put stores objects, all or none.
func (n *Node) put(changed []manifest.Object) error {
	return n.store.Update(func(objects store.Objects) error {
		for _, object := range changed {
			if old, ok := objects.At(manifest.KeyOf(object)).(*corev1.Pod); ok && old.UID == object.GetUID() {
				object.(*corev1.Pod).Status = old.Status // The kubelet may have reported meanwhile.
			}
			objects.Put(object)
		}
		return nil
	})
}

// checkStorage refuses a growth, a copy or a named volume that cannot be had.
// Any other new claim may wait for space.
func (n *Node) checkStorage(changed []manifest.Object, all store.Objects) error {
	view := n.agent.View()
	p := placer{machine: n.Machine, objects: all, view: view, capacity: view.Capacity(), find: n.agent.Volume, unclaimed: n.unclaimed, placed: map[manifest.Key]string{}}
	for _, object := range changed {
		errs := p.placeChange(object)
		if len(errs) == 0 && unmade(object) {
			errs = p.placeClaims(object)
		}
		if len(errs) > 0 {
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
		if was := old.(*corev1.Pod); !sameSpec(was, next) || podspec.Evicted(was) {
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
		next.Spec.VolumeName = cmp.Or(next.Spec.VolumeName, was.Spec.VolumeName)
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

// sameSpec overlooks what a pod gains on its way to the kubelet, from which a lost store takes it back.
func sameSpec(old, next *corev1.Pod) bool {
	spec := offBridge(next).Spec
	spec.NodeName = cmp.Or(spec.NodeName, old.Spec.NodeName)
	return equality.Semantic.DeepEqual(offBridge(old).Spec, spec)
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

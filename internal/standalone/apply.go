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

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/standalone/workload"
)

// Apply stores objects that Validate has passed, all or none. It returns once that is
// durable, their snapshots and clones are made, and their other claims are bound or
// cannot be yet. Copies come before pods and what those read: if one cannot be made,
// it is stored as failed, with only the objects that hold data. Other changes go on while it waits for them.
func (n *Node) Apply(ctx context.Context, items store.Items) ([]routes.Outcome, error) {
	n.changing.Lock()
	defer n.changing.Unlock()
	return n.apply(ctx, items, false)
}

// apply takes repeated from a caller that will give the items again by itself. Any copy
// that it refuses is then stored as failed, or that caller would have it made later. It needs n.changing.
func (n *Node) apply(ctx context.Context, items store.Items, repeated bool) ([]routes.Outcome, error) {
	if err := cmp.Or(ctx.Err(), n.stalled); err != nil {
		return nil, err
	}
	stored := n.store.Snapshot()
	items = withTemplateCopies(items, stored)
	outcomes, changed, err := mergeAll(items, stored)
	if err != nil {
		return nil, err
	}
	members, err := newMembers(items, stored, stored.With(changed...))
	if err != nil {
		return nil, control.BadInput(err)
	}
	for _, key := range members.Keys() {
		outcomes = append(outcomes, routes.Outcome{Key: key, Done: created})
	}
	items, changed = append(items, members...), append(changed, members...)
	all := stored.With(changed...)
	for _, object := range changed {
		// Validate saw the store as it was a moment ago.
		if errs := conflicts(object, stored, all); len(errs) > 0 {
			return nil, control.BadInput(fmt.Errorf("%s: %w", manifest.KeyOf(object), errs.ToAggregate()))
		}
		if key := manifest.KeyOf(object); n.copies[key] != nil || n.applying[key] > 0 && pending(stored.At(key)) {
			return nil, control.BadInput(fmt.Errorf("%w; change it afterwards, or delete it", stillCopying(key)))
		}
	}
	if err := n.setPools(ctx, all); err != nil {
		return nil, control.BadInput(err)
	}
	n.forgetUnclaimed()
	checked := slices.DeleteFunc(slices.Clone(changed), func(object manifest.Object) bool {
		return repeated && unmade(object) || !holdsData(manifest.KeyOf(object).Kind)
	})
	if err := n.checkStorage(checked, all); err != nil {
		return nil, errors.Join(control.BadInput(err), n.setPools(ctx, stored))
	}
	if err := n.growBeforeStoring(ctx, changed); err != nil {
		return nil, errors.Join(err, n.setPools(ctx, stored))
	}
	if slices.ContainsFunc(items.Keys(), func(key manifest.Key) bool { return unmade(all.At(key)) }) {
		return outcomes, n.storeWithCopies(ctx, items, changed, outcomes)
	}
	defer n.reconcile(ctx)
	return outcomes, n.storeBound(ctx, changed, all)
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

// storeWithCopies stores what holds data, waits for the items' copies, whoever has begun
// them, and then applies the rest to the store as it is by then. It corrects outcomes to match.
func (n *Node) storeWithCopies(ctx context.Context, items, changed store.Items, outcomes []routes.Outcome) error {
	all := n.store.Snapshot().With(changed...)
	first := func(key manifest.Key) bool { return holdsData(key.Kind) || opensBackups(key, all) }
	var data, rest store.Items
	for _, object := range items {
		if key := manifest.KeyOf(object); first(key) {
			data = append(data, all.At(key))
		} else {
			rest = append(rest, object)
		}
	}
	changedData := slices.DeleteFunc(slices.Clone(changed), func(object manifest.Object) bool { return !first(manifest.KeyOf(object)) })
	if err := n.storeBound(ctx, changedData, all); err != nil {
		return err
	}
	done, err := n.makeCopies(ctx, data, all)
	if err == nil {
		var later []routes.Outcome
		later, err = n.apply(ctx, rest, false)
		for _, outcome := range later {
			done[outcome.Key] = outcome.Done
		}
	} else if len(changedData) < len(changed) {
		err = fmt.Errorf("%w\nno pod, workload, Service, ConfigMap or Secret was changed", err)
	}
	for i, outcome := range outcomes {
		outcomes[i].Done = cmp.Or(done[outcome.Key], outcome.Done)
	}
	return err
}

// put stores objects, all or none.
func (n *Node) put(changed ...manifest.Object) error {
	return n.store.Edit(func(objects store.Objects) {
		for _, object := range changed {
			if old, ok := objects.At(manifest.KeyOf(object)).(*corev1.Pod); ok && old.UID == object.GetUID() {
				object.(*corev1.Pod).Status = old.Status // The kubelet may have reported meanwhile.
			}
			objects.Put(object)
		}
	})
}

// checkStorage refuses a growth, a copy or a named volume that cannot be had.
// Any other new claim may wait for space.
func (n *Node) checkStorage(changed []manifest.Object, all store.Objects) error {
	if len(changed) == 0 {
		return nil
	}
	view := n.agent.View()
	p := placer{machine: n.Machine, objects: all, view: view, capacity: view.Capacity(), find: n.agent.Volumes.Get, unclaimed: n.unclaimed(), placed: map[manifest.Key]string{}}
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
	case *snapshot.VolumeGroupSnapshot:
		next.Status = old.(*snapshot.VolumeGroupSnapshot).Status
	case *v1alpha1.SnapshotPolicy:
		next.Status = old.(*v1alpha1.SnapshotPolicy).Status
	case *v1alpha1.BackupPolicy:
		next.Status = old.(*v1alpha1.BackupPolicy).Status
	case *v1alpha1.Backup:
		was := old.(*v1alpha1.Backup)
		if was.Spec.ID != "" && was.Status.Phase == v1alpha1.BackupFailed { // It is looked for again.
			return stamp(next), replaced
		}
		next.Status = was.Status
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
	case *snapshot.VolumeGroupSnapshot:
		object.Status = snapshot.GroupStatus{}
	case *v1alpha1.SnapshotPolicy:
		object.Status = v1alpha1.SnapshotPolicyStatus{}
	case *v1alpha1.BackupPolicy:
		object.Status = v1alpha1.BackupPolicyStatus{}
	case *v1alpha1.Backup:
		object.Status = v1alpha1.BackupStatus{}
	case *resourceapi.ResourceClaim:
		object.Status = resourceapi.ResourceClaimStatus{}
	case *batchv1.Job:
		object.Status = batchv1.JobStatus{}
	}
	return object
}

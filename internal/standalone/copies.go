package standalone

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/standalone/workload"
)

// A copy is a VolumeSnapshot, or a claim with a data source. It stands for its source
// at the moment that it was applied, so only Apply makes one. One that Apply could not
// make is stored as failed, and stays so until it is applied again or deleted. A pod's
// ephemeral volume is no such copy: it is made with its pod.

// copyFailed is the condition of a claim that could not be made from its data source.
const copyFailed corev1.PersistentVolumeClaimConditionType = "CopyFailed"

// unmade says whether an object is a copy that has no data, failed or not.
func unmade(object manifest.Object) bool {
	switch object := object.(type) {
	case *snapshot.VolumeSnapshot:
		return !object.Status.ReadyToUse && object.DeletionTimestamp == nil
	case *corev1.PersistentVolumeClaim:
		source, _ := placement.DataSourceOf(object)
		return source != nil && object.Spec.VolumeName == "" && object.OwnerReferences == nil && object.DeletionTimestamp == nil
	}
	return false
}

// copyFailure returns why a copy failed, or "".
func copyFailure(object manifest.Object) string {
	switch object := object.(type) {
	case *snapshot.VolumeSnapshot:
		return object.Status.Error.Message
	case *corev1.PersistentVolumeClaim:
		for _, condition := range object.Status.Conditions {
			if condition.Type == copyFailed {
				return condition.Message
			}
		}
	}
	return ""
}

// withFailure returns an unmade copy that has failed for that cause, or with "" that has not.
func withFailure(object manifest.Object, cause string) manifest.Object {
	object = object.DeepCopyObject().(manifest.Object)
	switch object := object.(type) {
	case *snapshot.VolumeSnapshot:
		object.Status.Error.Message = cause
	case *corev1.PersistentVolumeClaim:
		if object.Status.Conditions = nil; cause != "" {
			object.Status.Conditions = []corev1.PersistentVolumeClaimCondition{{
				Type: copyFailed, Status: corev1.ConditionTrue, LastTransitionTime: metav1.Now(), Message: cause,
			}}
		}
	}
	return object
}

func notMade(key manifest.Key, cause string) error {
	return fmt.Errorf("%s was not made, and will not be unless it is applied again: %s", key, cause)
}

func sourceKey(source placement.DataSource) manifest.Key {
	if source.Snapshot {
		return store.KeyFor[*snapshot.VolumeSnapshot](source.Namespace, source.Name)
	}
	return store.KeyFor[*corev1.PersistentVolumeClaim](source.Namespace, source.Name)
}

// copySource returns the object that another is to be a copy of, or the zero Key.
func copySource(object manifest.Object) manifest.Key {
	switch object := object.(type) {
	case *snapshot.VolumeSnapshot:
		if name := object.Spec.Source.PersistentVolumeClaimName; name != "" {
			return sourceKey(placement.DataSource{Namespace: object.Namespace, Name: name})
		}
	case *corev1.PersistentVolumeClaim:
		if source, _ := placement.DataSourceOf(object); source != nil {
			return sourceKey(*source)
		}
	}
	return manifest.Key{}
}

// withTemplateCopies adds to items the copies that their StatefulSets have yet to get,
// which would otherwise be made as each pod's turn comes.
func withTemplateCopies(items store.Items, stored store.Objects) store.Items {
	given, all := items.Objects(), slices.Clone(items)
	for _, object := range items {
		for _, claim := range workload.Full(object).Claims {
			key := manifest.KeyOf(claim)
			if given.At(key) == nil && (stored.At(key) == nil && unmade(claim) || copyFailure(stored.At(key)) != "") {
				all = append(all, claim)
			}
		}
	}
	return all
}

// copier makes the copies of one Apply, each after its source.
type copier struct {
	*Node
	// all is the store as it will be after the Apply.
	all store.Objects
	// begun finds a copy that is its own source.
	begun map[manifest.Key]bool
	// found describes the copies that got their data back, and were not made afresh.
	found map[manifest.Key]string
}

// make gives a stored claim or VolumeSnapshot its data, unless it has that. If it is a copy,
// a failure is stored.
func (c copier) make(ctx context.Context, key manifest.Key) error {
	object := c.store.Snapshot().At(key)
	claim, isClaim := object.(*corev1.PersistentVolumeClaim)
	switch {
	case isClaim && !unmade(claim) && claim.Spec.VolumeName == "" && claim.DeletionTimestamp == nil:
		return c.bindNow(ctx, claim)
	case !unmade(object):
		return nil
	case copyFailure(object) != "":
		return notMade(key, copyFailure(object))
	case c.begun[key]:
		return fmt.Errorf("%s is a copy of itself", key)
	}
	c.begun[key] = true
	err := c.copy(ctx, object)
	if err == nil {
		return nil
	}
	return errors.Join(notMade(key, err.Error()), c.fail(ctx, object, err.Error()))
}

func (c copier) copy(ctx context.Context, object manifest.Object) error {
	if err := cmp.Or(ctx.Err(), c.dropReservation(ctx, object)); err != nil {
		return err
	}
	kept, err := c.keptFor(object)
	switch {
	case err != nil:
		return err
	case kept == nil:
		if err := c.make(ctx, copySource(object)); err != nil {
			return err
		}
	case kept.IsSnapshot():
		c.found[manifest.KeyOf(object)] = fmt.Sprintf("found again as %s, taken at %s", kept.Name, kept.SnapshotTime.Format(time.RFC3339))
	default:
		c.found[manifest.KeyOf(object)] = "found again as " + kept.Name
	}
	if claim, ok := object.(*corev1.PersistentVolumeClaim); ok {
		return c.bindNow(ctx, claim)
	}
	return c.takeSnapshot(ctx, object.(*snapshot.VolumeSnapshot))
}

// bindNow binds a claim ahead of its pods, apart from the volumes that they will ask for.
func (c copier) bindNow(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	var user *corev1.Pod
	for _, object := range Running(c.all) {
		for _, pod := range usersOf(claim, PodsOf(object)) {
			user = pod
		}
	}
	delete(c.failures, newVolumeName(claim))
	return c.bind(ctx, []*corev1.PersistentVolumeClaim{claim}, user, false)
}

// keptFor returns the data that an unmade copy has already, or nil.
func (n *Node) keptFor(object manifest.Object) (*model.Volume, error) {
	if claim, ok := object.(*corev1.PersistentVolumeClaim); ok {
		return n.unclaimed.forClaim(claim, n.store.Snapshot(), n.agent.Volume)
	}
	if v, ok := n.unclaimed.forSnapshot(object.(*snapshot.VolumeSnapshot)); ok {
		return &v, nil
	}
	return nil, nil
}

// dropReservation gives back the space of a copy that was never finished.
func (n *Node) dropReservation(ctx context.Context, object manifest.Object) error {
	name := "snapshot-" + string(object.GetUID())
	if claim, ok := object.(*corev1.PersistentVolumeClaim); ok {
		name = newVolumeName(claim)
	}
	if v, err := n.agent.Volume(name); err != nil || v.State != model.VolumeReserved {
		return nil
	}
	return n.agent.Delete(context.WithoutCancel(ctx), name)
}

func (n *Node) fail(ctx context.Context, object manifest.Object, cause string) error {
	return errors.Join(n.dropReservation(ctx, object), n.put([]manifest.Object{withFailure(object, cause)}))
}

// settleCopies ends the copies whose Apply was interrupted. One whose data is all there
// gets it, and any other fails.
func (n *Node) settleCopies(ctx context.Context) (err error) {
	objects := n.store.Snapshot()
	for _, object := range objects.OfKinds("PersistentVolumeClaim", "VolumeSnapshot") {
		key := manifest.KeyOf(object)
		if !unmade(object) || copyFailure(object) != "" {
			continue
		}
		if kept, _ := n.keptFor(object); kept != nil {
			err = errors.Join(err, n.newCopier(objects).make(context.WithoutCancel(ctx), key))
			continue
		}
		const cause = "its moment has passed, as when berth stops before a copy is finished"
		err = errors.Join(err, notMade(key, cause), n.fail(ctx, object, cause))
	}
	return err
}

func (n *Node) newCopier(all store.Objects) copier {
	return copier{Node: n, all: all, begun: map[manifest.Key]bool{}, found: map[manifest.Key]string{}}
}

// checkUnneeded refuses to erase a claim or snapshot that a volume has yet to be made from.
func checkUnneeded(source manifest.Key, objects store.Objects) error {
	for _, object := range Running(objects) {
		if slices.ContainsFunc(futureClaims(object, objects), func(claim *corev1.PersistentVolumeClaim) bool { return copySource(claim) == source }) {
			return fmt.Errorf("%s has yet to make a volume from %s; delete it first", manifest.KeyOf(object), source)
		}
	}
	return nil
}

// futureClaims returns the claims for which an object will have volumes made.
func futureClaims(object manifest.Object, objects store.Objects) []*corev1.PersistentVolumeClaim {
	hasVolume := func(claim *corev1.PersistentVolumeClaim) bool {
		stored, ok := store.Get[*corev1.PersistentVolumeClaim](objects, claim.Namespace, claim.Name)
		return ok && stored.Spec.VolumeName != ""
	}
	if pod, ok := object.(*corev1.Pod); ok && !podspec.Ended(pod) {
		return slices.DeleteFunc(workload.EphemeralClaims(pod), hasVolume)
	}
	plan := workload.Full(object)
	claims := slices.DeleteFunc(plan.Claims, hasVolume)
	for _, pod := range plan.Pods { // Each successor gets new ones.
		claims = append(claims, workload.EphemeralClaims(pod)...)
	}
	return claims
}

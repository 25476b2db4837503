package standalone

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/model/snapshot"
	"berth.io/berth/internal/standalone/store"
	"berth.io/berth/internal/standalone/workload"
)

// A copy is a VolumeSnapshot, or a claim with a data source. It stands for its source
// at a moment while it was being applied, so only Apply begins one. One that failed or was
// cancelled is stored as failed, and stays so until it is applied again or deleted. A pod's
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

// pending says whether an object is a copy that has no data, and has not failed.
func pending(object manifest.Object) bool { return unmade(object) && copyFailure(object) == "" }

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

func notMade(object manifest.Object, cause string) error {
	again := "it is applied again"
	if object.GetOwnerReferences() != nil {
		again = "its pod is deleted and made again"
	} else if s, ok := object.(*snapshot.VolumeSnapshot); ok && s.Status.VolumeGroupSnapshotName != "" {
		again = "its group is applied again"
	}
	return fmt.Errorf("%s was not made, and will not be unless %s: %s", manifest.KeyOf(object), again, cause)
}

// FailedCopies says of each copy among objects that failed or was cancelled why, and how to try again.
func FailedCopies(objects store.Items) (failures []error) {
	for _, object := range objects {
		if cause := copyFailure(object); cause != "" {
			failures = append(failures, notMade(object, cause))
		}
	}
	return failures
}

func sourceKey(source placement.DataSource) manifest.Key {
	if source.Backup {
		return store.KeyFor[*v1alpha1.Backup](source.Namespace, source.Name)
	}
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
// which would otherwise be made as each pod's turn comes, and their groups' snapshots that are not taken.
func withTemplateCopies(items store.Items, stored store.Objects) store.Items {
	given, all := items.Objects(), slices.Clone(items)
	for _, object := range items {
		all = append(all, unmadeMembers(object, stored)...)
		for _, claim := range workload.Full(object).Claims {
			key := manifest.KeyOf(claim)
			if given.At(key) == nil && (stored.At(key) == nil && unmade(claim) || unmade(stored.At(key))) {
				all = append(all, claim)
			}
		}
	}
	return all
}

// makeCopies returns once the copies among stored objects are made or have failed, each after its source. It needs
// n.changing, and lets go of it while it waits. If ctx ends, the copies that have begun go on, and the others fail.
// It says of each copy that got its data back, and was not made afresh, which that is.
func (n *Node) makeCopies(ctx context.Context, objects store.Items, all store.Objects) (found map[manifest.Key]string, err error) {
	for _, key := range objects.Keys() {
		n.applying[key]++
		defer func() {
			if n.applying[key]--; n.applying[key] == 0 {
				delete(n.applying, key)
			}
		}()
	}
	for {
		if err = n.endCopies(ctx); err != nil {
			return found, err
		}
		c, abandoned := n.newCopier(all), ctx.Err() != nil // If ctx ends later, only another round fails the copies that wait.
		for _, object := range objects {
			switch now := n.store.Snapshot().At(manifest.KeyOf(object)); {
			case !unmade(object):
			case now == nil || now.GetUID() != object.GetUID() || now.GetDeletionTimestamp() != nil:
				err = errors.Join(err, fmt.Errorf("%s was deleted before it was made", manifest.KeyOf(object)))
			default:
				err = errors.Join(err, c.make(ctx, manifest.KeyOf(object)))
			}
		}
		if found == nil {
			found = c.found // What later rounds find is what this one has begun.
		}
		if len(c.awaited) == 0 || abandoned {
			return found, err
		}
		n.changing.Unlock()
		for _, call := range c.awaited {
			select {
			case <-call.done:
			case <-ctx.Done():
			}
		}
		n.changing.Lock()
	}
}

// copier takes copies as far as they can go without waiting.
type copier struct {
	*Node
	// users are those that the claims will have after the Apply.
	users func() claimUsers
	// begun finds a copy that is its own source.
	begun   map[manifest.Key]bool
	found   map[manifest.Key]string
	awaited []*copyCall
}

func (n *Node) newCopier(all store.Objects) *copier {
	return &copier{Node: n, begun: map[manifest.Key]bool{}, found: map[manifest.Key]string{}, users: sync.OnceValue(func() claimUsers {
		var pods []*corev1.Pod
		for _, object := range Running(all) {
			pods = append(pods, PodsOf(object)...)
		}
		return usersAmong(pods)
	})}
}

// make gives a stored claim or VolumeSnapshot its data, unless it has that, or else returns
// errCopying. If it is a copy, a failure is stored.
func (c *copier) make(ctx context.Context, key manifest.Key) error {
	defer func() {
		if call := c.copies[key]; call != nil {
			c.awaited = append(c.awaited, call)
		}
	}()
	object := c.store.Snapshot().At(key)
	claim, isClaim := object.(*corev1.PersistentVolumeClaim)
	switch {
	case c.copies[key] != nil:
		return stillCopying(key)
	case copyFailure(object) != "":
		return notMade(object, copyFailure(object))
	case isClaim && !unmade(claim) && claim.Spec.VolumeName == "" && claim.DeletionTimestamp == nil:
		return c.bindNow(ctx, claim)
	case !unmade(object):
		return nil
	case c.begun[key]:
		return fmt.Errorf("%s is a copy of itself", key)
	}
	c.begun[key] = true
	defer delete(c.begun, key)
	err := c.copy(ctx, object)
	if err == nil || errors.Is(err, errCopying) {
		return err
	}
	return c.fail(ctx, object, err.Error())
}

func (c *copier) copy(ctx context.Context, object manifest.Object) error {
	kept, err := c.keptFor(object)
	switch {
	case err != nil:
		return err
	case kept == nil:
		if err := cmp.Or(ctx.Err(), c.life.Err(), c.dropReservation(ctx, object)); err != nil {
			return err
		}
		if err := cmp.Or(c.make(ctx, copySource(object)), c.awaitSource(object)); err != nil {
			return err
		}
		for _, fellow := range fellows(object, c.store.Snapshot()) {
			if err := c.make(ctx, copySource(fellow)); err != nil {
				return err
			}
		}
	case kept.IsSnapshot():
		c.found[manifest.KeyOf(object)] = fmt.Sprintf("found again as %s, taken at %s", kept.Name, kept.SnapshotTime.Format(time.RFC3339))
	default:
		c.found[manifest.KeyOf(object)] = "found again as " + kept.Name
	}
	ctx = context.WithoutCancel(ctx) // A copy that is all there never fails.
	if claim, ok := object.(*corev1.PersistentVolumeClaim); ok {
		return c.bindNow(ctx, claim)
	}
	return c.takeSnapshot(ctx, object.(*snapshot.VolumeSnapshot))
}

// bindNow binds a claim ahead of its pods, apart from the volumes that they will ask for.
func (c *copier) bindNow(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	delete(c.failures, newVolumeName(claim))
	return c.bind(ctx, []*corev1.PersistentVolumeClaim{claim}, c.users()[manifest.KeyOf(claim)], false)
}

// keptFor returns the data that an unmade copy has already, or nil.
func (n *Node) keptFor(object manifest.Object) (*model.Volume, error) {
	if claim, ok := object.(*corev1.PersistentVolumeClaim); ok {
		return n.unclaimed().forClaim(claim, n.store.Snapshot(), n.agent.Volumes.Get)
	}
	if v, ok := n.unclaimed().forSnapshot(object.(*snapshot.VolumeSnapshot)); ok {
		return &v, nil
	}
	return nil, nil
}

// fail stores that a copy was not made, and says so.
func (n *Node) fail(ctx context.Context, object manifest.Object, cause string) error {
	return errors.Join(notMade(object, cause), n.dropReservation(ctx, object), n.put(withFailure(object, cause)))
}

// settleCopies gives each copy whose data is all there that data. Any other fails if it has neither a job nor an Apply.
func (n *Node) settleCopies(ctx context.Context) (err error) {
	objects := n.store.Snapshot()
	c := n.newCopier(objects)
	for _, object := range objects.OfKinds("PersistentVolumeClaim", "VolumeSnapshot") {
		key := manifest.KeyOf(object)
		if !pending(object) || n.copies[key] != nil {
			continue
		}
		if kept, _ := n.keptFor(object); kept != nil {
			err = errors.Join(err, c.make(ctx, key))
		} else if n.applying[key] == 0 {
			err = errors.Join(err, n.fail(ctx, object, errInterrupted.Error()))
		}
	}
	return err
}

// neededSources returns, for each claim or snapshot that a volume has yet to be made from, an object that needs it.
func neededSources(objects store.Objects) map[manifest.Key]manifest.Object {
	needed := map[manifest.Key]manifest.Object{}
	for _, object := range objects.All() {
		if pending(object) {
			needed[copySource(object)] = object
		}
		for _, claim := range futureClaims(object, objects) {
			needed[copySource(claim)] = object
		}
	}
	return needed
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

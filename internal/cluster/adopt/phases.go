package adopt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/nodecapacity"
)

func (a *Adoption) claims() kube.Resource[*corev1.PersistentVolumeClaim] {
	return a.client.Claims.In(a.Claim.Namespace)
}

// copy runs the pod behind the fence, and commits once it has verified the copy.
func (a *Adoption) copy(ctx context.Context) error {
	claim, err := a.claims().Find(ctx, a.Claim.Name)
	switch {
	case err != nil:
		return err
	case !a.original(claim):
		return abandon("claim %s was deleted", a.Claim.Name)
	case !a.holds(a.old, a.sourceName()):
		return abandon("something took PersistentVolume %s back, so it may have been written", a.OldVolume)
	case a.old.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimRetain:
		return abandon("PersistentVolume %s did not keep the reclaim policy Retain", a.OldVolume)
	}
	source, err := ensure(ctx, a.client.Claims, a.sourceClaim(a.old))
	if err != nil {
		return err
	}
	if !bound(source, a.old) || claim.Status.Phase != corev1.ClaimLost {
		return cmp.Or(a.nudge(ctx, source, corev1.ClaimBound), a.nudge(ctx, claim, corev1.ClaimLost), waitFor("Kubernetes to take the old volume from claim %s", claim.Name))
	}
	if err := a.checkUnused(ctx); err != nil {
		return err
	}
	target, err := a.provision(ctx)
	if err != nil {
		return err
	}
	pod, err := ensure(ctx, a.client.Pods, a.pod(target.Name))
	if err != nil {
		return err
	}
	failpoint.AdoptStarted.Reach()
	if a.Copied, err = a.outcome(pod, target.Name); err != nil {
		if _, waits := errors.AsType[waiting](err); waits && pod.Status.Phase == corev1.PodRunning {
			if text, ok := a.progress(ctx, pod); ok {
				return waiting(text)
			}
		}
		return err
	}
	a.NewVolume, a.Claim = target.Name, successor(claim, a.Class(), *a.Size())
	if err := a.save(ctx, switching); err != nil {
		return err
	}
	failpoint.AdoptVerified.Reach()
	return nil
}

// provision returns the new volume, once berth has made it for the temporary claim.
func (a *Adoption) provision(ctx context.Context) (*corev1.PersistentVolume, error) {
	claim, err := ensure(ctx, a.client.Claims, a.targetClaim())
	switch {
	case err != nil:
		return nil, err
	case claim.Spec.VolumeName == "" && claim.Annotations[selectedNode] == "":
		return nil, abandon("node %s no longer has room for the new volume", a.Node)
	case claim.Status.Phase != corev1.ClaimBound:
		return nil, waitFor("node %s to make the volume of claim %s", a.Node, claim.Name)
	}
	pv, err := a.client.PersistentVolumes.Get(ctx, claim.Spec.VolumeName)
	if err == nil && (!a.madeForCopy(pv) || !bound(claim, pv)) {
		return nil, abandon("claim %s was given PersistentVolume %s, which was not made for it", claim.Name, pv.Name)
	}
	return pv, err
}

// madeForCopy says whether berth made a volume for the temporary claim, and it has been given to no other.
func (r Record) madeForCopy(pv *corev1.PersistentVolume) bool {
	return r.holds(pv, r.targetName()) &&
		inspect.Handle(pv) == nodecapacity.VolumeName(&corev1.PersistentVolumeClaim{ObjectMeta: metav1.ObjectMeta{UID: pv.Spec.ClaimRef.UID}})
}

// checkUnused looks for a pod that may have mounted the old volume just before the fence. One with no node has not, and now cannot.
func (a *Adoption) checkUnused(ctx context.Context) error {
	pods, err := a.client.Pods.In(a.Claim.Namespace).List(ctx)
	if err != nil {
		return err
	}
	pods = slices.DeleteFunc(pods, func(pod *corev1.Pod) bool { return pod.Spec.NodeName == "" || pod.Name == a.podName() })
	for _, claim := range []string{a.Claim.Name, a.sourceName(), a.targetName()} {
		if names := users(pods, claim); len(names) > 0 {
			return abandon("pod %s began to use claim %s", units.List(names, 3), claim)
		}
	}
	return nil
}

// switchOver gives the claim's name to the verified copy.
func (a *Adoption) switchOver(ctx context.Context) error {
	claim, err1 := a.claims().Find(ctx, a.Claim.Name)
	pv, err2 := a.client.PersistentVolumes.Find(ctx, a.NewVolume)
	if err := cmp.Or(err1, err2); err != nil {
		return err
	}
	if pv == nil || pv.DeletionTimestamp != nil {
		return abandon("the new PersistentVolume %s was deleted", a.NewVolume)
	}
	if a.original(claim) && !a.holds(a.old, a.sourceName()) {
		return abandon("something took PersistentVolume %s back, so the copy may be stale", a.OldVolume)
	}
	if err := a.retain(ctx, a.old); err != nil {
		return err
	}
	switch {
	case a.holds(pv, a.targetName()):
		return a.reserveCopy(ctx, pv)
	case !a.holds(pv, a.Claim.Name):
		return abandon("something took the new PersistentVolume %s", pv.Name)
	case a.original(claim):
		if err := a.client.Claims.Delete(ctx, claim); err != nil {
			return err
		}
		failpoint.AdoptDeleted.Reach()
		return nil
	case claim != nil && claim.UID == a.OldClaim:
		return waitFor("the old claim %s to go, which a pod that has a node would prevent", claim.Name)
	case pv.Spec.ClaimRef.UID != "" && (claim == nil || claim.UID != pv.Spec.ClaimRef.UID):
		return abandon("the new claim %s was deleted", a.Claim.Name)
	case claim == nil:
		claim = a.Claim.DeepCopy()
		claim.Spec.VolumeName = pv.Name
		if _, err := a.client.Claims.Create(ctx, claim); err != nil {
			return fmt.Errorf("make claim %s again: %w", claim.Name, err)
		}
		failpoint.AdoptReplaced.Reach()
		return nil
	}
	return a.finish(ctx, claim, pv)
}

// reserveCopy frees the new volume from its temporary claim, and keeps it for the real name. That comes
// before the old claim goes, so that a claim which a StatefulSet makes in the gap gets the copy too.
func (a *Adoption) reserveCopy(ctx context.Context, pv *corev1.PersistentVolume) error {
	if pv.Status.Phase != corev1.VolumeBound && pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete {
		return abandon("claim %s was deleted, and the copy with it", a.targetName())
	}
	if err := a.retain(ctx, pv); err != nil {
		return err
	}
	if err := a.removeTemporaries(ctx); err != nil {
		return err
	}
	reserve(pv, a.Claim.Namespace, a.Claim.Name)
	if _, err := a.client.PersistentVolumes.Update(ctx, pv); err != nil {
		return err
	}
	failpoint.AdoptReserved.Reach()
	return nil
}

// retain returns nil only for a volume that was read with the reclaim policy Retain.
func (a *Adoption) retain(ctx context.Context, pv *corev1.PersistentVolume) error {
	if pv.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimRetain {
		return nil
	}
	pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	_, err := a.client.PersistentVolumes.Update(ctx, pv)
	return cmp.Or(err, waitFor("PersistentVolume %s to keep the reclaim policy Retain", pv.Name))
}

// finish ends the adoption once the claim of that name, whoever made it, has the copy.
func (a *Adoption) finish(ctx context.Context, claim *corev1.PersistentVolumeClaim, pv *corev1.PersistentVolume) error {
	unfit := claim.Spec.VolumeName == "" && claim.Spec.Resources.Requests.Storage().Cmp(*pv.Spec.Capacity.Storage()) > 0
	if unfit || cmp.Or(claim.Spec.VolumeName, pv.Name) != pv.Name {
		return fmt.Errorf("something else made a claim %s that does not have the data, which is safe in PersistentVolumes %s and %s: "+
			"stop its pods, and delete that claim", claim.Name, a.OldVolume, pv.Name)
	}
	if !bound(claim, pv) {
		return cmp.Or(a.nudge(ctx, claim, corev1.ClaimBound), waitFor("claim %s to be bound to PersistentVolume %s", claim.Name, pv.Name))
	}
	if claim.DeletionTimestamp != nil {
		return abandon("the new claim %s was deleted", claim.Name)
	}
	if err := a.removeTemporaries(ctx); err != nil { // A second run, a step behind, may have made them again.
		return err
	}
	metadata := map[string]any{"resourceVersion": claim.ResourceVersion}
	annotations := map[string]any{nudgeAnnotation: nil}
	for key, value := range a.Claim.Annotations {
		annotations[key] = value
	}
	if metadata["annotations"] = annotations; len(a.Claim.Labels) > 0 {
		metadata["labels"] = a.Claim.Labels
	}
	if err := a.client.Claims.Patch(ctx, claim, map[string]any{"metadata": metadata}); err != nil {
		return err
	}
	pv.Spec.PersistentVolumeReclaimPolicy = a.NewPolicy
	if _, err := a.client.PersistentVolumes.Update(ctx, pv); err != nil {
		return err
	}
	// With the UID of a claim that is gone, it stays Released, and nothing can bind it.
	a.pointAtOldClaim()
	a.old.Annotations[adoptedAnnotation] = pv.Name
	if err := a.end(ctx); err != nil {
		return err
	}
	a.result = &Result{Record: a.Record}
	if class := ptr.Deref(claim.Spec.StorageClassName, ""); class != a.Class() {
		a.result.Warning = fmt.Sprintf("something else, such as a StatefulSet, made claim %s again first. It has the copied data, but names the class %q, which decides whether it can grow", claim.Name, class)
	}
	return nil
}

func (a *Adoption) pointAtOldClaim() {
	reserve(a.old, a.Claim.Namespace, a.Claim.Name)
	a.old.Spec.ClaimRef.UID = a.OldClaim
}

// undo gives the old volume back to its claim, and erases a copy that was never verified.
func (a *Adoption) undo(ctx context.Context) error {
	if err := a.retain(ctx, a.old); err != nil {
		return err
	}
	if err := a.removeTemporaries(ctx); err != nil {
		return err
	}
	if err := a.discardCopy(ctx); err != nil {
		return err
	}
	if a.holds(a.old, a.sourceName()) {
		a.pointAtOldClaim()
		return a.save(ctx, undoing)
	}
	claim, err := a.claims().Find(ctx, a.Claim.Name)
	if err != nil {
		return err
	}
	state := fmt.Sprintf("the data is in PersistentVolume %s, which is retained, and claim %s does not have it", a.OldVolume, a.Claim.Name)
	if a.original(claim) && (a.old.Spec.ClaimRef == nil || a.holds(a.old, claim.Name) && cmp.Or(a.old.Spec.ClaimRef.UID, claim.UID) == claim.UID) {
		// Delete would erase a volume that still says Released.
		if !bound(claim, a.old) {
			return cmp.Or(a.nudge(ctx, claim, corev1.ClaimBound), waitFor("claim %s to have its old volume again", claim.Name))
		}
		if err := a.client.Claims.Annotate(ctx, claim, nudgeAnnotation, ""); err != nil {
			return err
		}
		a.old.Spec.PersistentVolumeReclaimPolicy, state = a.OldPolicy, fmt.Sprintf("claim %s has its old volume, as before", claim.Name)
	}
	if a.NewVolume != "" {
		state += fmt.Sprintf(". PersistentVolume %s, if it is left, has the copy and whatever has been written to it", a.NewVolume)
	}
	return cmp.Or(a.end(ctx), error(Undone{a.Reason, state}))
}

// discardCopy has the new volume erased, whatever its class's reclaim policy, unless it has ever been given out.
func (a *Adoption) discardCopy(ctx context.Context) error {
	volumes, err := a.client.PersistentVolumes.List(ctx)
	for _, pv := range volumes {
		if a.madeForCopy(pv) && pv.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete {
			pv.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimDelete
			_, failure := a.client.PersistentVolumes.Update(ctx, pv)
			err = cmp.Or(err, failure)
		}
	}
	return err
}

// removeTemporaries returns nil once the pod and its two claims are gone, and so neither volume is mounted.
func (a *Adoption) removeTemporaries(ctx context.Context) error {
	return cmp.Or(
		remove(ctx, a.client.Pods.In(a.Claim.Namespace), "pod", a.podName()),
		remove(ctx, a.claims(), "claim", a.sourceName()),
		remove(ctx, a.claims(), "claim", a.targetName()),
	)
}

func remove[T kube.Object](ctx context.Context, objects kube.Resource[T], kind, name string) error {
	object, err := objects.Get(ctx, name)
	if err != nil {
		return kube.IgnoreNotFound(err)
	}
	if object.GetDeletionTimestamp() == nil {
		err = objects.Delete(ctx, object)
	}
	return cmp.Or(err, waitFor("%s %s to go", kind, name))
}

// ensure returns a temporary object, which it makes if there is none.
func ensure[T kube.Object](ctx context.Context, objects kube.Resource[T], want T) (T, error) {
	object, err := objects.In(want.GetNamespace()).Get(ctx, want.GetName())
	if apierrors.IsNotFound(err) {
		if object, err = objects.Create(ctx, want); apierrors.IsForbidden(err) || apierrors.IsInvalid(err) {
			err = hopeless{err}
		}
	}
	return object, err
}

func (a *Adoption) nudge(ctx context.Context, claim *corev1.PersistentVolumeClaim, want corev1.PersistentVolumeClaimPhase) error {
	if claim.Status.Phase == want {
		return nil
	}
	return a.client.Claims.Annotate(ctx, claim, nudgeAnnotation, time.Now().UTC().Format(time.RFC3339))
}

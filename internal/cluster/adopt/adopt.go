// Package adopt moves a claim from another driver into berth, under the same name.
// It never writes to the old volume or lets it be erased, and keeps nothing outside the API.
//
// One update of the old PersistentVolume begins an adoption. It stores the record, sets
// Retain, and gives the volume to a temporary claim. The original claim is then Lost,
// which fences it: it still holds its name, but no scheduler or kubelet lets a pod use
// it, whether or not the command is running. So the copy cannot go stale, and giving
// the volume back undoes everything.
package adopt

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/kube"
)

// Refusal is an error that was found before anything was changed.
type Refusal struct{ error }

func refuse(format string, args ...any) error { return Refusal{fmt.Errorf(format, args...)} }

// Undone is the error of an adoption that was given up, and of which nothing is left.
type Undone struct{ Reason, State string }

func (u Undone) Error() string { return u.Reason + "; " + u.State }

// Result is a finished adoption.
type Result struct {
	Record
	// Warning, if set, says how the new claim is not what was planned.
	Warning string
}

// Adoption is one claim's move, planned or begun.
type Adoption struct {
	Record
	client *kube.Client
	// old is the old PersistentVolume as last read. Every change of phase is a compare-and-swap on it.
	old    *corev1.PersistentVolume
	result *Result
}

// Find returns the claim's unfinished adoption, or nil.
func Find(ctx context.Context, client *kube.Client, namespace, claim string) (*Adoption, error) {
	volumes, err := client.PersistentVolumes.Labelled(claimLabel + "=" + claimDigest(namespace, claim)).List(ctx)
	if err != nil || len(volumes) == 0 {
		return nil, err
	}
	if len(volumes) > 1 {
		return nil, fmt.Errorf("PersistentVolumes %s and %s both record an adoption of claim %s", volumes[0].Name, volumes[1].Name, claim)
	}
	a := &Adoption{client: client, old: volumes[0]}
	a.Record, err = recordOf(a.old)
	return a, err
}

// Begun says whether anything has been changed.
func (a *Adoption) Begun() bool { return a.Phase != "" }

// Committed says whether the copy has been verified, after which the adoption can only be finished.
func (a *Adoption) Committed() bool { return a.Phase == switching }

// Cancel makes Run undo an adoption that is not committed.
func (a *Adoption) Cancel(ctx context.Context) error {
	if a.Committed() {
		return refuse("the copy of claim %s is verified and may be in use: finish the adoption, which keeps the old volume", a.Claim.Name)
	}
	return a.giveUp(ctx, cmp.Or(a.Reason, "the adoption was cancelled"))
}

// waiting is how a step says that it has to be tried again.
type waiting string

func (w waiting) Error() string { return string(w) }

func waitFor(format string, args ...any) error {
	return waiting("waiting for " + fmt.Sprintf(format, args...))
}

// hopeless is how a step says that the adoption has to be undone.
type hopeless struct{ error }

func abandon(format string, args ...any) error { return hopeless{fmt.Errorf(format, args...)} }

// Run carries the adoption to its end, and reports each thing that it waits for. After
// any error but an Undone, the adoption may be unfinished, and Find will return it.
func (a *Adoption) Run(ctx context.Context, report func(string)) (Result, error) {
	if !a.Begun() {
		if err := a.begin(ctx); err != nil {
			return Result{}, err
		}
	}
	var last waiting
	for since := time.Now(); ; {
		err := a.step(ctx)
		if reason, ok := errors.AsType[hopeless](err); ok {
			report("undoing the adoption, because " + reason.Error())
			err = a.giveUp(ctx, reason.Error())
		}
		wait, waits := errors.AsType[waiting](err)
		switch {
		case a.result != nil:
			return *a.result, nil
		case err == nil:
			since = time.Now()
		case waits && wait != last:
			last = wait
			report(string(wait))
		case !waits && !apierrors.IsConflict(err) && !apierrors.IsAlreadyExists(err):
			return Result{}, err
		}
		if err := async.Sleep(ctx, min(100*time.Millisecond+time.Since(since)/20, 5*time.Second)); err != nil {
			return Result{}, err
		}
	}
}

func (a *Adoption) begin(ctx context.Context) error {
	reserve(a.old, a.Claim.Namespace, a.sourceName())
	a.old.Spec.PersistentVolumeReclaimPolicy = corev1.PersistentVolumeReclaimRetain
	if err := a.save(ctx, copying); err != nil {
		return fmt.Errorf("take PersistentVolume %s from its claim: %w", a.OldVolume, err)
	}
	failpoint.AdoptFenced.Reach()
	return nil
}

// step does what it can of the recorded phase. It starts from what the server has, so any number of runs may take turns.
func (a *Adoption) step(ctx context.Context) (err error) {
	if a.old, err = a.client.PersistentVolumes.Get(ctx, a.OldVolume); err != nil {
		return err
	}
	current, err := recordOf(a.old)
	if a.old.Annotations[recordAnnotation] == "" || err == nil && current.ID != a.ID {
		return errors.Join(errors.New("another run has ended this adoption"), a.abandonTemporaries(ctx))
	}
	if err != nil {
		return err
	}
	switch a.Record = current; a.Phase {
	case copying:
		return a.copy(ctx)
	case switching:
		return a.switchOver(ctx)
	case undoing:
		return a.undo(ctx)
	}
	return fmt.Errorf("the adoption is in the unknown phase %q: finish it with the berth that began it", a.Phase)
}

// abandonTemporaries deletes what this run may have made again after another run had removed it.
func (a *Adoption) abandonTemporaries(ctx context.Context) error {
	err := a.removeTemporaries(ctx)
	if _, waits := errors.AsType[waiting](err); waits {
		return nil
	}
	return err
}

func (a *Adoption) giveUp(ctx context.Context, reason string) error {
	a.Reason = reason
	return a.save(ctx, undoing)
}

// save stores the record, with whatever else has been changed in a.old.
func (a *Adoption) save(ctx context.Context, next phase) error {
	a.Phase = next
	if err := a.storeIn(a.old); err != nil {
		return err
	}
	_, err := a.client.PersistentVolumes.Update(ctx, a.old)
	return err
}

// end removes the record, and stores whatever else has been changed in a.old.
func (a *Adoption) end(ctx context.Context) error {
	delete(a.old.Labels, claimLabel)
	delete(a.old.Annotations, recordAnnotation)
	_, err := a.client.PersistentVolumes.Update(ctx, a.old)
	return err
}

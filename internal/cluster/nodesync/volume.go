package nodesync

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
)

func (a *adapter) volumeChanged(old, v *v1alpha1.Volume) {
	if old != nil && (v == nil || v.UID != old.UID) {
		a.admission.waiting.Delete(old.UID)
		a.erased.Delete(old.UID)
	}
	if old == nil || v == nil {
		a.statusWork.AddAfter(a.Agent.NodeID, statusDelay) // It may be an orphan now, or no longer.
	}
	a.volumeWork.Add(kube.Either(old, v).Name)
	if v != nil && v.Spec.Group != nil {
		for _, member := range a.volumes.Indexed(v.Spec.Group.ID) {
			a.volumeWork.Add(member.Name)
		}
	}
}

// wasReady says whether a Volume may ever have held data.
func wasReady(v *v1alpha1.Volume) bool {
	return v.Spec.Published || v.Status.Phase == v1alpha1.VolumeReady || v.Status.Phase == v1alpha1.VolumeLost
}

// reconcile takes a Volume one step on, and records the outcome in its status.
func (a *adapter) reconcile(ctx context.Context, name string) error {
	seen := a.volumes.Get(name)
	if busy, err := a.copying(ctx, name, seen); busy || err != nil || seen == nil {
		return err
	}
	v := seen.DeepCopy()
	var err error
	switch {
	case v.Status.Phase == v1alpha1.VolumeErased, v.Status.Phase == v1alpha1.VolumeRefused && !v.Spec.Erase:
	case v.Spec.Erase:
		err = a.erase(ctx, v)
	case v.Spec.Forgotten:
		if err = a.core.Volumes.Disown(ctx, name); err == nil {
			setPhase(v, v1alpha1.VolumeSetAside, "Forgotten", "an operator forgot it, and its data is kept")
		}
	case wasReady(v):
		err = a.rebind(ctx, v)
		a.confirm(v)
		a.grow(ctx, v)
		a.rollBack(ctx, v)
	case v.Spec.SourceNode != "" && (v.Status.Phase != "" || v.Spec.Cancelled):
		err = a.followRemote(ctx, v)
	case isCopy(v) && (v.Status.Phase != "" || v.Spec.Cancelled):
		err = a.followCopy(ctx, v)
	case v.Spec.Snapshot != nil:
		a.announceCopy(v) // Nothing is reserved beforehand, since the record's time is the snapshot's.
	default:
		err = a.create(ctx, v)
	}
	locate(&v.Status, a.core.View().DisksOf(name))
	return errors.Join(err, a.record(ctx, seen, v))
}

func (a *adapter) record(ctx context.Context, seen, v *v1alpha1.Volume) error {
	if equality.Semantic.DeepEqual(seen.Status, v.Status) {
		return nil
	}
	stored, err := a.Client.Volumes.UpdateStatus(ctx, v)
	// The server may see no change, as when it drops a field that its CRD lacks. No event follows then.
	if err == nil && stored.ResourceVersion != seen.ResourceVersion {
		// The next step must not start from the status that this one replaced.
		_, err = a.volumes.Await(ctx, v.Name, func(now *v1alpha1.Volume) bool { return now == nil || now.ResourceVersion != seen.ResourceVersion })
	}
	return kube.IgnoreNotFound(err)
}

func (a *adapter) create(ctx context.Context, v *v1alpha1.Volume) error {
	var made model.Volume
	err := a.admit(ctx, v)
	switch {
	case err != nil:
	case v.Spec.SourceNode != "":
		setPhase(v, v1alpha1.VolumePending, "Copying", "")
		return nil
	case isCopy(v):
		a.announceCopy(v)
		return nil
	default:
		if made, err = a.core.Volumes.Create(ctx, model.DemandOf(v)); errors.Is(err, syscall.ENOSPC) && !a.recorded(v) {
			a.admission.refused.Store(v.UID, err)
		}
	}
	switch {
	case err == nil:
		setReady(v, made)
	case errors.Is(err, errIncomplete):
		a.volumeWork.AddAfter(v.Name, time.Second)
	case a.admission.refusal(v.UID) == nil:
		if isCopy(v) {
			err = a.admission.refuse(v.UID, err) // followCopy passes it on.
		}
		setPhase(v, v1alpha1.VolumePending, "Failed", err.Error())
		return err
	default:
		setRefused(v, err)
	}
	return nil
}

func setRefused(v *v1alpha1.Volume, err error) {
	switch {
	case errors.Is(err, model.ErrCancelled):
		setPhase(v, v1alpha1.VolumeRefused, v1alpha1.ReasonCancelled, "an operator has cancelled the copy")
	case errors.Is(err, errInterrupted), errors.Is(err, errUnsent):
		setPhase(v, v1alpha1.VolumeRefused, v1alpha1.ReasonInterrupted, err.Error())
	case lacksCapacity(err) || errors.Is(err, syscall.ENOSPC):
		setPhase(v, v1alpha1.VolumeRefused, v1alpha1.ReasonNoRoom, err.Error())
	case errors.Is(err, model.ErrInUse):
		setPhase(v, v1alpha1.VolumeRefused, v1alpha1.ReasonInUse, err.Error())
	default:
		setPhase(v, v1alpha1.VolumeRefused, "Invalid", err.Error())
	}
}

// confirm looks for a volume that was once ready, and never makes it.
func (a *adapter) confirm(v *v1alpha1.Volume) {
	// In this order, a copy that becomes the volume meanwhile is seen as one or the other.
	arriving := v.Status.Epoch < v.Spec.Epoch && (a.standbys.promoting(v) || a.arriving(v.Name))
	switch found, err := a.core.Volumes.Get(v.Name); {
	case arriving:
	case err != nil || found.State != model.VolumeReady:
		setPhase(v, v1alpha1.VolumeLost, "NotInLedger", "the node has no record of it, and it is never made again empty")
	case v.Status.Phase != v1alpha1.VolumeReady || v.Status.Epoch != found.Epoch:
		setReady(v, found)
	default:
		describe(&v.Status, found)
	}
}

// grow answers a request to grow, once.
func (a *adapter) grow(ctx context.Context, v *v1alpha1.Volume) {
	if v.Spec.GrowBytes == 0 {
		v.Status.Growth = nil
		return
	}
	if v.Status.Growth != nil && v.Status.Growth.Generation == v.Generation {
		return
	}
	grown, err := a.core.Volumes.Expand(ctx, v.Name, v.Spec.GrowBytes, 0)
	v.Status.Growth = &v1alpha1.Growth{Generation: v.Generation, Refused: errors.Is(err, model.ErrOutOfRange), Deferred: grown.Reason}
	if err != nil {
		v.Status.Growth.Failure = err.Error()
		return
	}
	setReady(v, grown)
}

func setReady(v *v1alpha1.Volume, made model.Volume) {
	if v.Status.Phase = v1alpha1.VolumeReady; v.Status.Epoch != made.Epoch {
		v.Status.Disk, v.Status.Disks = "", nil
	}
	made.SetStatus(&v.Status)
	describe(&v.Status, made)
	meta.SetStatusCondition(&v.Status.Conditions, metav1.Condition{Type: v1alpha1.ConditionReady, Status: metav1.ConditionTrue, Reason: "Present"})
}

// setPhase records that a Volume is not ready for use, and why.
func setPhase(v *v1alpha1.Volume, phase v1alpha1.VolumePhase, reason, message string) {
	v.Status.Phase = phase
	meta.SetStatusCondition(&v.Status.Conditions, metav1.Condition{Type: v1alpha1.ConditionReady, Status: metav1.ConditionFalse, Reason: reason, Message: message})
}

func (a *adapter) erase(ctx context.Context, v *v1alpha1.Volume) error {
	_ = a.admission.refuse(v.UID, errAbandoned) // The reason is never shown.
	err := a.undoRemote(ctx, v)
	found, absent := a.core.Volumes.Get(v.Name)
	_, erased := a.erased.Load(v.UID)
	switch {
	case err != nil:
	case absent == nil && found.IsSnapshot() == (v.Spec.Snapshot != nil):
		a.erased.Store(v.UID, true)
		err = a.core.Volumes.Delete(ctx, v.Name)
	case absent != nil && wasReady(v) && !erased:
		err = a.checkGone(v)
	}
	switch {
	case err == nil:
		setPhase(v, v1alpha1.VolumeErased, "Erased", "")
	case errors.Is(err, model.ErrInUse):
		setPhase(v, v.Status.Phase, v1alpha1.ReasonInUse, err.Error())
	default:
		setPhase(v, v.Status.Phase, v1alpha1.ReasonEraseFailed, err.Error())
	}
	return err
}

// checkGone fails if a volume that the ledger lacks may be where the node cannot see it.
func (a *adapter) checkGone(v *v1alpha1.Volume) error {
	view, doubt := a.core.View(), ""
	for _, d := range view.Known() {
		if d.State == model.DiskSetAside && (string(d.ID) == v.Status.Disk || v.Status.Disk == "" && d.Pool == v.Spec.Pool) {
			doubt = fmt.Sprintf("disk %s is set aside", d.ID)
		}
	}
	if pool, inForce := view.Capacity().Pool(v.Spec.Pool); !inForce {
		doubt = fmt.Sprintf("there is no pool %q", v.Spec.Pool)
	} else if pool.Problem != "" {
		doubt = fmt.Sprintf("pool %q is unavailable (%s)", v.Spec.Pool, pool.Problem)
	}
	if doubt == "" {
		return nil
	}
	return fmt.Errorf("the node has no record of it, and its data may be left, because %s: put that right, or set spec.forgotten on its Volume to give it up", doubt)
}

package nodesync

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
)

// followRemote records how far a copy of what is on another node has come. Its transfer does the work.
func (a *adapter) followRemote(ctx context.Context, v *v1alpha1.Volume) error {
	id := model.Admission(v).Incoming.Transfer
	var order v1alpha1.TransferOrder
	if given := a.transfers.order(id); given != nil {
		order = *given
	}
	var status v1alpha1.TransferStatus
	a.transfers.edit(id, func(p *part) { status = p.status })
	cause := a.admission.refusal(v.UID)
	switch {
	case v.Spec.Cancelled:
		cause = model.ErrCancelled
	case order.Step == v1alpha1.TransferUndo || status.Failed:
		cause = fmt.Errorf("%w: %s", errUnsent, cmp.Or(order.Reason, status.Reason))
	}
	if cause != nil && !a.finished(v.Name) {
		cause = a.admission.refuse(v.UID, cause)
		if err := a.undoRemote(ctx, v); err != nil {
			return err
		}
	}
	switch made, _ := a.core.Volumes.Get(v.Name); { // One that is absent has no state.
	case made.State == model.VolumeReady:
		setReady(v, made)
	case cause != nil:
		setRefused(v, cause)
	default:
		setPhase(v, v1alpha1.VolumePending, "Copying", cmp.Or(status.Reason, order.Reason))
		if !status.Open && status.Reason == "" {
			a.transfers.work.Add(id)
		}
	}
	return nil
}

var errUnsent = errors.New("it could not be copied from the node of its source")

// undoRemote ends the transfer to a Volume that has been refused, and erases its copy unless that is finished.
func (a *adapter) undoRemote(ctx context.Context, v *v1alpha1.Volume) error {
	id := model.Admission(v).Incoming.Transfer
	if id == "" {
		return nil
	}
	a.transfers.interrupt(id)
	release, err := a.transfers.turns.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer release()
	a.transfers.server.Close(id)
	return a.core.Volumes.Transfers.Undo(ctx, id)
}

// arriving says whether a move has a new copy of the volume here, which is not the volume yet.
func (a *adapter) arriving(name string) bool {
	return slices.ContainsFunc(a.core.Volumes.Transfers.Copies(), func(v model.Volume) bool { return v.Of == name && v.State == model.VolumeIncoming })
}

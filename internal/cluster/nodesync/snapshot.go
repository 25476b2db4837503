package nodesync

import (
	"context"
	"errors"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
)

var errInterrupted = errors.New("the node's berth agent was interrupted before it had taken the snapshot")

// takeSnapshot tries once. The status says that it has begun before it has, so a
// later agent refuses a snapshot that was interrupted, and never takes it at another moment.
func (a *adapter) takeSnapshot(ctx context.Context, v *v1alpha1.Volume) error {
	if v.Status.Phase == "" {
		a.announced.Store(v.UID, true)
		setPhase(v, v1alpha1.VolumePending, "Copying", "")
		return nil
	}
	found, absent := a.core.Volume(v.Name)
	_, first := a.announced.LoadAndDelete(v.UID)
	if first && absent != nil || found.State == model.VolumeReady {
		// Nothing is reserved beforehand: the record's time is taken once it is the source's turn.
		made, err := a.core.Create(ctx, model.DemandOf(v))
		if err == nil {
			// Nothing else says which node has a snapshot whose Volume is lost, so the report comes first.
			if err := a.publish(ctx, a.Agent.NodeID); err != nil {
				return err
			}
			setReady(v, made)
			return nil
		}
		a.admission.refused.Store(v.UID, err)
	}
	cause, _ := a.admission.refused.LoadOrStore(v.UID, errInterrupted)
	if left, err := a.core.Volume(v.Name); err == nil && left.IsSnapshot() && left.State != model.VolumeReady {
		if err := a.core.Delete(ctx, v.Name); err != nil {
			setPhase(v, v1alpha1.VolumePending, "Failed", err.Error())
			return err
		}
	}
	setRefused(v, cause.(error))
	return nil
}

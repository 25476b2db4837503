package nodesync

import (
	"context"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/report"
)

// rebind makes the node's record name the claim that the controller has given a Volume to.
func (a *adapter) rebind(ctx context.Context, v *v1alpha1.Volume) error {
	found, absent := a.core.Volumes.Get(v.Name)
	has, to := found.Binding(), model.VolumeOf(v).Binding()
	// A pod of another namespace has been given the volume, which the spec does not allow for yet.
	overtaken := has.Name == "" && has.Namespace != "" && has.Namespace != to.Namespace
	if absent == nil && found.State == model.VolumeReady && inspect.Leads(v) && has != to && !overtaken {
		return a.core.Volumes.Rebind(ctx, v.Name, to)
	}
	return nil
}

// describe puts in a status what can change in a ready volume's record with no
// change of its Volume, and says whether it has.
func describe(status *v1alpha1.VolumeStatus, found model.Volume) bool {
	claim, filled := status.Claim, status.FilledBytes
	// Until the label or mirror follows, a rebuilt ledger would name the last claim.
	if !found.Rebinding {
		status.Claim = found.Binding().String()
	}
	if !found.FillDue {
		status.FilledBytes = found.SizeBytes
	}
	return claim != status.Claim || filled != status.FilledBytes
}

// followRecords queues the Volumes whose status is behind their record.
func (a *adapter) followRecords(view *report.View) {
	for _, found := range view.Records() {
		if v := a.volumes.Get(found.Name); v != nil && found.State == model.VolumeReady && wasReady(v) && !v.Spec.Erase && !v.Spec.Forgotten {
			if status := v.Status; describe(&status, found) || status.Phase == v1alpha1.VolumeLost {
				a.volumeWork.Add(v.Name)
			}
		}
	}
}

package nodesync

import (
	"context"
	"errors"
	"slices"

	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/report"
)

// usageSteps is the number of steps in which a volume's use is reported, which keeps writes rare.
const usageSteps = 20

// watchVolumes reports, at every heartbeat, the volumes whose storage has gone,
// come back or filled.
func (a *adapter) watchVolumes(ctx context.Context) {
	for async.Sleep(ctx, a.Silence/beatsPerSilence) == nil {
		if err := a.survey(ctx); err != nil && ctx.Err() == nil {
			a.log.Warn("cannot report the state of volumes", "error", err)
		}
		a.pruneRefusals()
	}
}

func (a *adapter) survey(ctx context.Context) error {
	volumes, err := a.core.View().Volumes()
	for _, found := range volumes {
		seen := a.volumes.Get(found.Name)
		if seen == nil || !seen.Spec.Published || seen.Spec.Erase || seen.Spec.Forgotten {
			continue
		}
		v := seen.DeepCopy()
		switch found.State {
		case model.VolumeMissing:
			setPhase(v, v1alpha1.VolumeReady, "Missing", found.Reason)
		case model.VolumeReady, model.VolumeInUse:
			setReady(v, found)
			if change := found.UsedBytes - v.Status.UsedBytes; max(change, -change) >= found.SizeBytes/usageSteps {
				v.Status.UsedBytes = found.UsedBytes
			}
		}
		err = errors.Join(err, a.record(ctx, seen, v))
	}
	return err
}

// pruneRefusals forgets the refusals of Volumes that are gone.
func (a *adapter) pruneRefusals() {
	a.admission.Lock()
	defer a.admission.Unlock()
	present := map[types.UID]bool{}
	for _, v := range a.volumes.List() {
		present[v.UID] = true
	}
	for uid := range a.admission.refused.Range {
		if !present[uid.(types.UID)] {
			a.admission.refused.Delete(uid)
		}
	}
}

// locate records the disks of a ready volume, and says whether they have changed.
// If none is known, the last ones stay: they are what berth forget disk goes by.
func locate(status *v1alpha1.VolumeStatus, disks []string) bool {
	if status.Phase != v1alpha1.VolumeReady || len(disks) == 0 {
		return false
	}
	only := ""
	if len(disks) == 1 {
		only, disks = disks[0], nil
	}
	changed := status.Disk != only || !slices.Equal(status.Disks, disks)
	status.Disk, status.Disks = only, disks
	return changed
}

// followMoves queues the Volumes that a drain, or a thin pool's growth, has put on other disks.
func (a *adapter) followMoves(view *report.View) {
	for _, v := range a.volumes.List() {
		if status := v.Status; locate(&status, view.DisksOf(v.Name)) {
			a.volumeWork.Add(v.Name)
		}
	}
}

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
			if status := v.Status; describe(&status, found) || status.Phase == v1alpha1.VolumeLost || status.Epoch != found.Epoch {
				a.volumeWork.Add(v.Name)
			}
		}
	}
}

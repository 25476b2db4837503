package nodesync

import (
	"context"
	"errors"
	"fmt"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
)

func (a *adapter) erase(ctx context.Context, v *v1alpha1.Volume) error {
	_ = a.admission.refuse(v.UID, errAbandoned) // The reason is never shown.
	var err error
	found, absent := a.core.Volumes.Get(v.Name)
	_, erased := a.erased.Load(v.UID)
	switch {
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

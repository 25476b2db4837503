package mover

import (
	"cmp"
	"context"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/model/moveplan"
)

// promote takes on a promotion that is not decided. Its nodes do nothing until it is committed, so there is never anything to undo.
func (r *run) promote(ctx context.Context) error {
	lost, err := r.hold(ctx)
	if err != nil {
		return err
	} else if lost != "" {
		return r.abort(ctx, lost)
	}
	cluster, err := inspect.ForMoves(ctx, r.client)
	if err != nil {
		return err
	}
	if refusal := cluster.RecheckPromotion(r.move); refusal != nil {
		return r.abort(ctx, refusal.Error())
	}
	r.status.CutoverTime = new(metav1.NowMicro())
	return r.decide(ctx, v1alpha1.MoveCommitted, v1alpha1.MoveFinishing, "switching to the standby")
}

// promoted returns a Volume's standby once it names the copy that is to become the volume.
func (r *run) promoted(v *v1alpha1.Volume, moving v1alpha1.MovingVolume) *v1alpha1.VolumeStandby {
	s := &v1alpha1.VolumeStandby{ID: moving.Standby, Node: r.status.Node, Pool: moving.Pool, Promoted: true}
	if was := v.Spec.Standby; was != nil {
		s.IntervalSeconds, s.Invalid, s.Set = was.IntervalSeconds, was.Invalid, was.Set
	}
	return s
}

// hearStandby notes the moment that a promoted standby shows, which a last refresh may have made later, and returns why it has failed.
func (r *run) hearStandby(moving *v1alpha1.MovingVolume) (reason string) {
	report := moveplan.StandbyReport(r.Storages.Get(r.status.Node), moving.Standby)
	moving.Moment = cmp.Or(report.Moment, moving.Moment)
	return report.Reason
}

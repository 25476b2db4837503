package admin

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/moveplan"
	"berth.io/berth/internal/model/nodecapacity"
)

// FollowPromotion returns a promotion once it has ended. As soon as that is committed it deletes the pods that are
// bound to the dead node, which no kubelet will confirm, and which a PodDisruptionBudget keeps the controller from evicting.
func FollowPromotion(ctx context.Context, client *kube.Client, move *v1alpha1.VolumeMove, progress func(*v1alpha1.VolumeMove)) (*v1alpha1.VolumeMove, error) {
	deleted := false
	ended, err := FollowMoves(ctx, client, []*v1alpha1.VolumeMove{move}, func(moves []*v1alpha1.VolumeMove) {
		if progress(moves[0]); !deleted && moves[0].Status.Outcome == v1alpha1.MoveCommitted {
			deleted = deleteStranded(ctx, client, moves[0].Status) == nil // The move says which pod it waits for.
		}
	})
	return ended[0], err
}

func deleteStranded(ctx context.Context, client *kube.Client, status v1alpha1.VolumeMoveStatus) error {
	storage, err := client.NodeStorages.Find(ctx, status.SourceNode)
	if err != nil || nodecapacity.Silence(storage) == "" {
		return err
	}
	heir, err := client.NodeStorages.Get(ctx, status.Node)
	if err != nil {
		return err
	}
	for _, named := range status.Pods {
		pod, failure := client.Pods.In(named.Namespace).Find(ctx, named.Name)
		// One that was waiting for a node may be running on the new one by now.
		if pod != nil && pod.UID == named.UID && pod.Spec.NodeName != "" && pod.Spec.NodeName != heir.Status.NodeName {
			failure = client.Pods.ForceDelete(ctx, pod)
		}
		err = errors.Join(err, failure)
	}
	return err
}

// Promotions plans to promote each standby of the volumes that the plan would give up. It fails with ErrRefused, among other errors.
func (p Plan) Promotions(ctx context.Context, client *kube.Client, word v1alpha1.Promotion) (moves []*v1alpha1.VolumeMove, _ error) {
	for _, loss := range p.Losses {
		planned := slices.ContainsFunc(moves, func(move *v1alpha1.VolumeMove) bool {
			return slices.ContainsFunc(move.Status.Volumes, func(v v1alpha1.MovingVolume) bool { return v.Name == loss.Volume.Name })
		})
		if loss.Standby.Moment.IsZero() || planned {
			continue
		}
		move, err := PlanMove(ctx, client, v1alpha1.VolumeMoveSpec{Volume: loss.Volume.Name, Promote: &word})
		if err != nil {
			return nil, err
		}
		moves = append(moves, move)
	}
	return moves, nil
}

// evictStandbys has the controller find another place for each standby on the node. The copy here stays until that is complete.
func (e *Evacuation) evictStandbys(ctx context.Context) error {
	volumes, err := e.client.Volumes.List(ctx)
	for _, v := range volumes {
		if v.Spec.Standby == nil || v.Spec.Standby.Node != e.ID {
			continue
		}
		err = errors.Join(err, kube.IgnoreNotFound(e.client.Volumes.Edit(ctx, v.Name, func(v *v1alpha1.Volume) {
			if s := v.Spec.Standby; s != nil && s.Node == e.ID && moveplan.Placeable(v) {
				s.ID, s.Node, s.Pool, s.JournalPool, s.Problem = "", "", "", "", ""
			}
		})))
	}
	return err
}

// standbysLeft says which standbys the node still holds, and which is being made elsewhere.
func (e *Evacuation) standbysLeft(ctx context.Context, storage *v1alpha1.NodeStorage) (held []string, waiting string, _ error) {
	if !slices.ContainsFunc(storage.Status.Standbys, func(s v1alpha1.StandbyStatus) bool { return s.Records > 0 }) {
		return nil, "", nil
	}
	cluster, err := inspect.ForMoves(ctx, e.client)
	if err != nil {
		return nil, "", err
	}
	for _, left := range storage.Status.Standbys {
		switch v := cluster.Volumes[left.Volume]; {
		case left.Records == 0:
		case v == nil || v.Spec.Standby == nil:
			held = append(held, fmt.Sprintf("the standby of volume %s: see berth check", left.Volume))
		case v.Spec.Standby.Node == e.ID:
			held = append(held, fmt.Sprintf("the standby of %s, which no other node can keep", moveplan.Describe(v)))
		case v.Spec.Standby.Node == "" || moveplan.StandbyOf(v, cluster.Storages).Reason != "":
			held = append(held, fmt.Sprintf("the standby of %s, since the one that is to replace it is failing: see berth volumes", moveplan.Describe(v)))
		default:
			waiting = fmt.Sprintf("waiting for the standby of %s on node %s", moveplan.Describe(v), v.Spec.Standby.Node)
		}
	}
	return held, waiting, nil
}

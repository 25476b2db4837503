package admin

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/moveplan"
	"berth.io/berth/internal/storage/jobs"
)

// ErrRefused means that a move cannot be made as things are, and that nothing was changed.
var ErrRefused = errors.New("nothing was changed")

// FindMove returns the move that has the spec's claim or volume and has not ended, or nil.
func FindMove(ctx context.Context, client *kube.Client, spec v1alpha1.VolumeMoveSpec) (*v1alpha1.VolumeMove, error) {
	moves, err := client.Moves.List(ctx)
	for _, move := range moves {
		named := move.Spec.ClaimNamespace == spec.ClaimNamespace && move.Spec.ClaimName == spec.ClaimName && move.Spec.Volume == spec.Volume
		if !move.Status.Ended() && (named || slices.ContainsFunc(move.Status.Volumes, func(v v1alpha1.MovingVolume) bool {
			return v.Name == spec.Volume || spec.Volume == "" && v.ClaimNamespace == spec.ClaimNamespace && v.ClaimName == spec.ClaimName
		})) {
			return move, nil
		}
	}
	return nil, err
}

// PlanMove returns the move that a spec would make, with its plan as its status. It fails with ErrRefused, among other errors.
func PlanMove(ctx context.Context, client *kube.Client, spec v1alpha1.VolumeMoveSpec) (*v1alpha1.VolumeMove, error) {
	cluster, err := inspect.ForMoves(ctx, client)
	if err != nil {
		return nil, err
	}
	move := &v1alpha1.VolumeMove{ObjectMeta: metav1.ObjectMeta{UID: "planned"}, Spec: spec}
	if move.Status, err = cluster.Plan(move); err != nil {
		return nil, fmt.Errorf("%w; %w", err, ErrRefused)
	}
	move.Spec.Node = move.Status.Node
	return move, nil
}

// StartMove makes a VolumeMove. The controller plans it again, and may yet refuse it.
func StartMove(ctx context.Context, client *kube.Client, spec v1alpha1.VolumeMoveSpec) (*v1alpha1.VolumeMove, error) {
	const longest = 40
	hint := cmp.Or(spec.ClaimName, spec.Volume)
	return client.Moves.Create(ctx, &v1alpha1.VolumeMove{
		ObjectMeta: metav1.ObjectMeta{GenerateName: strings.TrimRight(hint[:min(len(hint), longest)], ".-") + "-"}, Spec: spec,
	})
}

// LimitMove gives a move that is under way a new limit, unless that is 0.
func LimitMove(ctx context.Context, client *kube.Client, move *v1alpha1.VolumeMove, bytesPerSecond int64) error {
	if bytesPerSecond == 0 {
		return nil
	}
	return client.Moves.Patch(ctx, move, map[string]any{"spec": map[string]any{"bytesPerSecond": bytesPerSecond}})
}

// FollowMoves calls progress with the moves whenever they change, and returns them once all have ended. It
// outlasts an outage of the API server. One that is deleted meanwhile counts as Failed, unless it was seen to end.
func FollowMoves(ctx context.Context, client *kube.Client, moves []*v1alpha1.VolumeMove, progress func([]*v1alpha1.VolumeMove)) ([]*v1alpha1.VolumeMove, error) {
	var tasks sync.WaitGroup
	defer tasks.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	moves, changed := slices.Clone(moves), make(chan struct{}, 1)
	var last sync.Map // A move that is deleted as it ends may never be in the cache as ended.
	cache := client.Moves.Cache(kube.CacheOptions[*v1alpha1.VolumeMove]{OnChange: func(old, current *v1alpha1.VolumeMove) {
		last.Store(kube.Either(old, current).UID, kube.Either(old, current))
		async.Wake(changed)
	}})
	if err := kube.Follow(ctx, &tasks, cache); err != nil {
		return moves, err
	}
	for {
		for i, move := range moves {
			now := cache.Get(move.Name)
			if now == nil || now.UID != move.UID {
				seen, _ := last.LoadOrStore(move.UID, move)
				if now = seen.(*v1alpha1.VolumeMove).DeepCopy(); !now.Status.Ended() {
					now.Status.Phase, now.Status.Message = v1alpha1.MoveFailed, "its VolumeMove was deleted; berth volumes shows where it is"
				}
			}
			moves[i] = now
		}
		if progress(moves); !slices.ContainsFunc(moves, func(move *v1alpha1.VolumeMove) bool { return !move.Status.Ended() }) {
			return moves, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return moves, ctx.Err()
		}
	}
}

// MoveFailure says why a move that has ended has failed, or returns nil.
func MoveFailure(move *v1alpha1.VolumeMove) error {
	switch {
	case move.Status.Phase == v1alpha1.MoveSucceeded:
		return nil
	case move.Status.Outcome == v1alpha1.MoveCommitted:
		return fmt.Errorf("%s has moved, but %s", MoveSubject(move), move.Status.Message)
	}
	return fmt.Errorf("%s has not moved: %s", MoveSubject(move), move.Status.Message)
}

// MoveSubject names what a move was asked to move.
func MoveSubject(move *v1alpha1.VolumeMove) string {
	if move.Spec.Volume != "" {
		return "volume " + move.Spec.Volume
	}
	return "claim " + move.Spec.ClaimNamespace + "/" + move.Spec.ClaimName
}

// CancelMove returns once a move has been undone. It fails with model.ErrInvalid if it is committed.
func CancelMove(ctx context.Context, client *kube.Client, move *v1alpha1.VolumeMove) error {
	late := fmt.Errorf("%w request: the move of %s is committed, and cannot be cancelled; move it back once it has ended", model.ErrInvalid, MoveSubject(move))
	if move.Status.Outcome == v1alpha1.MoveCommitted {
		return late
	}
	if err := client.Moves.Patch(ctx, move, map[string]any{"spec": map[string]any{"cancelled": true}}); err != nil {
		return err
	}
	ended, err := FollowMoves(ctx, client, []*v1alpha1.VolumeMove{move}, func([]*v1alpha1.VolumeMove) {})
	if err == nil && ended[0].Status.Outcome == v1alpha1.MoveCommitted {
		return late
	}
	return err
}

// cancelMoveJob cancels the move that a node's job is part of.
func cancelMoveJob(ctx context.Context, client *kube.Client, id string) error {
	moves, err := client.Moves.List(ctx)
	for _, move := range moves {
		if slices.ContainsFunc(move.Status.Volumes, func(v v1alpha1.MovingVolume) bool { return jobs.ID(model.JobMove, v.Transfer) == id }) {
			return CancelMove(ctx, client, move)
		}
	}
	return cmp.Or(err, fmt.Errorf("job %q is %w; it has ended", id, model.ErrNotFound))
}

// MoveAll carries out planned moves of claims at once, and then plans and carries out those of what is left, until plan
// returns none. A claim's move may take along other snapshots than were foreseen. It fails with each move that has.
func MoveAll(ctx context.Context, client *kube.Client, plan func(*moveplan.Cluster) (planned, running []*v1alpha1.VolumeMove, _ error), progress func([]*v1alpha1.VolumeMove)) error {
	for {
		cluster, err := inspect.ForMoves(ctx, client)
		if err != nil {
			return err
		}
		planned, moves, err := plan(cluster)
		if err != nil || len(planned)+len(moves) == 0 {
			return err
		}
		for _, move := range planned {
			if move.Status.Volumes[0].Snapshot && !planned[0].Status.Volumes[0].Snapshot {
				break
			}
			if move, err = StartMove(ctx, client, move.Spec); err != nil {
				return err
			}
			moves = append(moves, move)
		}
		if moves, err = FollowMoves(ctx, client, moves, progress); err != nil {
			return err
		}
		for _, move := range moves {
			err = errors.Join(err, MoveFailure(move))
		}
		if err != nil {
			return err
		}
	}
}

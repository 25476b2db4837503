package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"sync"

	"github.com/spf13/cobra"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/cluster/admin"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/control"
)

func (a *app) moveInCluster(ctx context.Context, client *kube.Client, namespace string, o moveOptions) error {
	if o.spec.Volume == "" {
		o.spec.ClaimNamespace = cmp.Or(o.spec.ClaimNamespace, namespace)
	}
	follower := a.newMoveFollower()
	move, err := admin.FindMove(ctx, client, o.spec)
	switch {
	case err != nil:
		return err
	case o.spec.Cancelled:
		return a.cancelMove(ctx, client, move, o.spec)
	case move != nil && !o.dryRun:
		err = a.rejoinMove(ctx, client, move, o.spec)
	default:
		if move, err = admin.PlanMove(ctx, client, o.spec); err != nil {
			return refusedMove(err)
		}
		if err := a.listMoves(move); err != nil || o.dryRun {
			return err
		}
		follower = a.newMoveFollower(move)
		move, err = admin.StartMove(ctx, client, move.Spec)
	}
	if err != nil {
		return err
	}
	ended, err := admin.FollowMoves(ctx, client, []*v1alpha1.VolumeMove{move}, follower.show)
	if follower.bar.end(); err != nil {
		return interruptedMove(err)
	}
	return admin.MoveFailure(ended[0])
}

// rejoinMove refuses to follow a move that goes elsewhere than is asked for now, and gives it a new limit.
func (a *app) rejoinMove(ctx context.Context, client *kube.Client, move *v1alpha1.VolumeMove, spec v1alpha1.VolumeMoveSpec) error {
	sameNode := slices.Contains([]string{"", move.Spec.Node, move.Status.Node}, spec.Node)
	if node, _ := client.Nodes.Find(ctx, cmp.Or(spec.Node, "-")); node != nil { // Without it, only the ID will do.
		sameNode = sameNode || node.Labels[v1alpha1.TopologyKey] == move.Status.Node
	}
	if !sameNode || spec.Pool != "" && spec.Pool != move.Spec.Pool {
		return badInput("%s is on its way elsewhere, by VolumeMove %s; wait for that, or give --cancel", admin.MoveSubject(move), move.Name)
	}
	a.notify("following VolumeMove " + move.Name + ", which is under way")
	return admin.LimitMove(ctx, client, move, spec.BytesPerSecond)
}

func (a *app) cancelMove(ctx context.Context, client *kube.Client, move *v1alpha1.VolumeMove, spec v1alpha1.VolumeMoveSpec) error {
	if move == nil {
		return badInput("%s is not moving", admin.MoveSubject(&v1alpha1.VolumeMove{Spec: spec}))
	}
	return a.reportCancel(move, admin.CancelMove(ctx, client, move))
}

func (a *app) reportCancel(move *v1alpha1.VolumeMove, err error) error {
	switch {
	case errors.Is(err, context.Canceled):
		return errors.New("interrupted; the move may be cancelled all the same")
	case errors.Is(err, model.ErrInvalid):
		return control.BadInput(err)
	case err != nil:
		return err
	}
	fmt.Fprintln(a.stdout, "the move of", admin.MoveSubject(move), "is cancelled")
	return nil
}

func refusedMove(err error) error {
	if errors.Is(err, admin.ErrRefused) {
		return control.BadInput(err)
	}
	return err
}

func interruptedMove(err error) error {
	if errors.Is(err, context.Canceled) {
		return errors.New("interrupted; a move that has begun goes on: run this again to follow it, or berth volume move --cancel to undo it")
	}
	return err
}

// listMoves prints what is planned.
func (a *app) listMoves(moves ...*v1alpha1.VolumeMove) error {
	type row struct {
		v1alpha1.MovingVolume
		status v1alpha1.VolumeMoveStatus
	}
	var rows []row
	var notes []string
	for _, move := range moves {
		for _, v := range move.Status.Volumes {
			rows = append(rows, row{v, move.Status})
		}
		for _, pod := range move.Status.Pods {
			notes = append(notes, fmt.Sprintf("pod %s/%s is evicted once its data is copied", pod.Namespace, pod.Name))
		}
		notes = append(notes, move.Status.Notes...)
	}
	if len(rows) == 0 {
		return nil
	}
	type c = column[row]
	err := list(a.stdout, "", rows,
		c{title: "CLAIM", cell: func(r row) string {
			if r.Snapshot {
				return "(snapshot)"
			}
			return path.Join(r.ClaimNamespace, r.ClaimName)
		}},
		c{title: "SIZE", cell: func(r row) string { return units.Bytes(r.SizeBytes) }},
		c{title: "FROM", cell: func(r row) string { return r.status.SourceNode }},
		c{title: "TO", cell: func(r row) string { return r.status.Node }},
		c{title: "POOL", cell: func(r row) string { return r.Pool }},
		c{title: "VOLUME", cell: func(r row) string { return r.Name }},
	)
	for _, note := range notes {
		a.notify(note)
	}
	return err
}

// moveFollower shows the progress of moves as one bar, and says each note and each success once.
type moveFollower struct {
	*app
	bar  *progressBar
	said map[string]bool
}

func (a *app) newMoveFollower(listed ...*v1alpha1.VolumeMove) *moveFollower {
	f := &moveFollower{a, a.newProgressBar(), map[string]bool{}}
	for _, move := range listed {
		for _, note := range move.Status.Notes {
			f.said[note] = true
		}
	}
	return f
}

func (f *moveFollower) show(moves []*v1alpha1.VolumeMove) {
	var done, total int64
	text := ""
	for _, move := range moves {
		status := move.Status
		if done, total = done+status.DoneBytes, total+status.TotalBytes; text == "" && !status.Ended() {
			text = admin.MoveSubject(move) + ": " + cmp.Or(status.Message, "waiting for berth's controller")
		}
	}
	if f.tell(moves); text != "" {
		f.bar.show(text, done, total)
	}
}

func (f *moveFollower) tell(moves []*v1alpha1.VolumeMove) {
	for _, move := range moves {
		for _, note := range move.Status.Notes {
			if !f.said[note] {
				f.said[note] = true
				f.bar.end()
				f.notify(note)
			}
		}
		if move.Status.Phase == v1alpha1.MoveSucceeded && !f.said[string(move.UID)] {
			f.said[string(move.UID)] = true
			f.bar.end()
			fmt.Fprintf(f.stdout, "%s moved to pool %s on node %s\n", admin.MoveSubject(move), move.Status.Volumes[0].Pool, move.Status.Node)
		}
	}
}

func (a *app) evacuateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "evacuate NODE",
		Short: "Move every volume and snapshot off a cluster's node",
		Long: `Find a place for all that a node holds, and change nothing if any has none. Then
cordon the node, move each claim as berth volume move does, and end once the node
holds no data. Pods that have no volume stay: kubectl drain evicts those.

Moves that have begun go on if this command is interrupted. Run it again to finish,
or with --cancel to undo them.`,
		Example: "  kubectl berth evacuate node-a --dry-run\n  kubectl berth evacuate node-a --bandwidth 200Mi",
		Args:    cobra.ExactArgs(1),
	}
	o := moveFlags(cmd)
	cmd.Flags().StringVar(&o.spec.Node, "to", "", "the `node` to move everything to (default: for each claim, the emptiest that will do)")
	cancel := cmd.Flags().Bool("cancel", false, "undo each move of the node's volumes that is not committed")
	cmd.MarkFlagsMutuallyExclusive("cancel", "dry-run")
	cmd.PreRunE = func(*cobra.Command, []string) error { return o.parse() }
	cmd.RunE = a.onCluster(accessFlags(cmd), func(ctx context.Context, client *kube.Client, _ string, args []string) error {
		if *cancel {
			return a.cancelEvacuation(ctx, client, args[0])
		}
		evacuation, err := admin.PlanEvacuation(ctx, client, args[0], o.spec)
		if err != nil {
			return refusedMove(err)
		}
		for _, move := range evacuation.Running {
			a.notify("the move of " + admin.MoveSubject(move) + " is under way")
		}
		if err := a.listMoves(evacuation.Moves...); err != nil || o.dryRun {
			return err
		}
		follower := a.newMoveFollower(evacuation.Moves...)
		err = evacuation.Run(ctx, follower.show, func(text string) { follower.bar.show(text, 0, 0) })
		if follower.bar.end(); err != nil {
			return interruptedMove(err)
		}
		fmt.Fprintln(a.stdout, "node", printable(args[0]), "is cordoned, and holds no data")
		return nil
	})
	return cmd
}

func (a *app) cancelEvacuation(ctx context.Context, client *kube.Client, node string) error {
	moves, err := admin.MovesFrom(ctx, client, node)
	if err != nil {
		return err
	}
	if len(moves) == 0 {
		return badInput("no volume of node %q is moving", node)
	}
	// All at once, or one could commit while another is being undone.
	errs := make([]error, len(moves))
	var tasks sync.WaitGroup
	for i, move := range moves {
		tasks.Go(func() { errs[i] = admin.CancelMove(ctx, client, move) })
	}
	tasks.Wait()
	for i, move := range moves {
		errs[i] = a.reportCancel(move, errs[i])
	}
	return errors.Join(errs...)
}

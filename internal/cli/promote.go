package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/duration"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/cluster/admin"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/moveplan"
)

func (a *app) promoteCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "promote CLAIM",
		Short: "Bring a claim up from its standby, after its node has died",
		Long: `Make a claim's standby its volume, together with those of its pod's other claims, and
delete the pod so that it starts on the standby's node. All that was written after
the standby's last refresh is lost. Without --yes it only says how much that is.

berth cannot stop a node that it cannot reach. So the claim's node must have the taint
node.kubernetes.io/out-of-service, or you vouch with --source-is-off that it is off.
If it returns, its copy is set aside. CLAIM may also be volume/NAME.`,
		Example: "  kubectl berth volume promote data-db-0 --source-is-off\n  kubectl berth volume promote data-db-0 --source-is-off --yes",
		Args:    cobra.ExactArgs(1),
	}
	spec := v1alpha1.VolumeMoveSpec{Promote: sourceIsOffFlag(cmd)}
	cmd.Flags().StringVar(&spec.Node, "to", "", "the `node` whose standby to take if there are two while one replaces the other (default: the one that has most of the pod's claims)")
	cmd.Flags().StringVarP(&spec.ClaimNamespace, "namespace", "n", "", "the claim's `namespace` (default: the kubeconfig's, or default)")
	yes := cmd.Flags().Bool("yes", false, "give up what was written after the last refresh")
	cmd.RunE = a.onCluster(accessFlags(cmd), func(ctx context.Context, client *kube.Client, namespace string, args []string) error {
		if name, byVolume := strings.CutPrefix(args[0], "volume/"); byVolume {
			spec.Volume, spec.ClaimNamespace = name, ""
		} else {
			spec.ClaimName, spec.ClaimNamespace = args[0], cmp.Or(spec.ClaimNamespace, namespace)
		}
		move, err := admin.FindMove(ctx, client, spec)
		if err != nil {
			return err
		}
		if move != nil && move.Spec.Promote != nil {
			a.notify("following VolumeMove " + move.Name + ", which is under way")
			return a.followPromotion(ctx, client, move)
		}
		if move, err = admin.PlanMove(ctx, client, spec); err != nil {
			return refusedMove(err)
		}
		if err := a.listPromotion(move); err != nil {
			return err
		}
		if !*yes {
			return badInput("this cannot be undone; add --yes to go ahead")
		}
		return a.promote(ctx, client, move)
	})
	return cmd
}

func sourceIsOffFlag(cmd *cobra.Command) *v1alpha1.Promotion {
	word := new(v1alpha1.Promotion)
	cmd.Flags().BoolVar(&word.SourceIsOff, "source-is-off", false, "vouch that the dead node is switched off, or that no pod can write to its copy")
	return word
}

func (a *app) listPromotion(move *v1alpha1.VolumeMove) error {
	type row = v1alpha1.MovingVolume
	type c = column[row]
	status := move.Status
	err := list(a.stdout, "", status.Volumes,
		c{title: "CLAIM", cell: func(v row) string { return path.Join(v.ClaimNamespace, v.ClaimName) }},
		c{title: "SIZE", cell: func(v row) string { return units.Bytes(v.SizeBytes) }},
		c{title: "FROM", cell: func(row) string { return status.SourceNode }},
		c{title: "TO", cell: func(row) string { return status.Node }},
		c{title: "AS OF", cell: func(v row) string { return v.Moment.UTC().Format(time.RFC3339) }},
		c{title: "VOLUME", cell: func(v row) string { return v.Name }},
	)
	for _, pod := range status.Pods {
		a.notify(fmt.Sprintf("pod %s/%s is deleted, for its controller to make again", pod.Namespace, pod.Name))
	}
	for _, note := range append(moveplan.Losses(status, time.Now()), status.Notes...) {
		a.notify(note)
	}
	return err
}

func (a *app) promote(ctx context.Context, client *kube.Client, planned *v1alpha1.VolumeMove) error {
	move, err := admin.StartMove(ctx, client, planned.Spec)
	if err != nil {
		return err
	}
	return a.followPromotion(ctx, client, move)
}

func (a *app) followPromotion(ctx context.Context, client *kube.Client, move *v1alpha1.VolumeMove) error {
	bar := a.newProgressBar()
	move, err := admin.FollowPromotion(ctx, client, move, func(now *v1alpha1.VolumeMove) {
		if !now.Status.Ended() {
			bar.show(admin.MoveSubject(now)+": "+cmp.Or(now.Status.Message, "waiting for berth's controller"), 0, 0)
		}
	})
	switch bar.end(); {
	case errors.Is(err, context.Canceled):
		return errors.New("interrupted; the promotion goes on: run this again to follow it")
	case err != nil:
		return err
	case move.Status.Phase != v1alpha1.MoveSucceeded:
		return admin.MoveFailure(move)
	}
	fmt.Fprintf(a.stdout, "%s promoted on node %s\n", admin.MoveSubject(move), move.Status.Node)
	for _, loss := range moveplan.Losses(move.Status, time.Now()) {
		fmt.Fprintln(a.stdout, printable(loss))
	}
	return nil
}

// standbyAge is a standby's cell in a table.
func standbyAge(s model.StandbyState) string {
	switch {
	case !s.Moment.IsZero():
		return duration.HumanDuration(max(0, time.Since(s.Moment))) + " on " + s.Node
	case s.Node != "" && s.Reason == "":
		return "filling on " + s.Node
	case s != model.StandbyState{}:
		return "none"
	}
	return ""
}

package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/spf13/cobra"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"berth.io/berth/internal/cluster/admin"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/standalone/routes"
)

func (a *app) rollbackCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "rollback CLAIM --to SNAPSHOT",
		Short: "Take a claim back to one of its snapshots, in place",
		Long: `Stop the claim's pods, keep its present state as a new snapshot, give its volume the
content of an earlier snapshot, and start the pods again. The claim keeps its volume
and its size. Without --yes, say what would be done.

Once the volume is being written, the rollback goes on if this command is interrupted
or berth restarts. Run the command again to follow it.`,
		Example: "  berth volume rollback data --to before-upgrade --yes\n  kubectl berth volume rollback data-db-0 --to nightly --keep-as broken --yes",
		Args:    cobra.ExactArgs(1),
	}
	var order model.RollbackOrder
	cmd.Flags().StringVar(&order.Snapshot, "to", "", "the VolumeSnapshot to go back to, by its `name` in the claim's namespace")
	cmd.Flags().StringVar(&order.KeepAs, "keep-as", "", "the `name` of the VolumeSnapshot that keeps the present state (default: CLAIM-before-rollback- and five characters)")
	cmd.Flags().StringVar(&order.KeepIn, "keep-in", "", "the `pool` of that snapshot (default: the volume's if it fits, or else that of the other snapshot)")
	cmd.Flags().StringVarP(&order.Namespace, "namespace", "n", "", "the claim's `namespace` (default: the kubeconfig's, or default)")
	cmd.Flags().BoolVar(&order.Force, "force", false, "in a cluster, evict a pod even if it has no controller to make it again")
	yes := cmd.Flags().Bool("yes", false, "do it")
	cobra.CheckErr(cmd.MarkFlagRequired("to"))
	cmd.PreRunE = func(_ *cobra.Command, args []string) error {
		if order.Claim = args[0]; strings.Contains(order.Snapshot, "/") {
			return badInput("--to takes the name of a VolumeSnapshot in the claim's own namespace, and not %q", order.Snapshot)
		}
		return cmp.Or(checkName("CLAIM", order.Claim), checkName("--to", order.Snapshot), checkName("--keep-as", cmp.Or(order.KeepAs, "a")), checkName("--namespace", cmp.Or(order.Namespace, "a")))
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if order.Namespace = cmp.Or(order.Namespace, metav1.NamespaceDefault); order.Force {
			return badInput("--force needs --cluster or --kubeconfig; on one machine, berth starts every pod that it has stopped again")
		}
		summary, err := routes.PlanRollback.Call(cmd.Context(), a.root, order)
		if err != nil {
			return err
		}
		order.KeepAs, order.Begun = summary.KeepAs, summary.Begun
		return a.rollBack(cmd.Context(), &summary, *yes, "stopped, and started again", func(bar *progressBar) error {
			return routes.Rollback.Follow(cmd.Context(), a.root, order, a.showMove(bar))
		})
	}
	a.orOnCluster(cmd, func(ctx context.Context, client *kube.Client, namespace string, _ []string) error {
		order.Namespace = cmp.Or(order.Namespace, namespace)
		rollback, err := admin.PlanRollback(ctx, client, order)
		if err != nil {
			return refusedMove(err)
		}
		return a.rollBack(ctx, &rollback.RollbackSummary, *yes, "evicted", func(bar *progressBar) error { return rollback.Run(ctx, bar.show) })
	})
	return cmd
}

func checkName(what, name string) error {
	if problems := validation.IsDNS1123Subdomain(name); len(problems) > 0 {
		return badInput("%s cannot be %q: use at most 253 lower-case letters, digits, '-' and '.'", what, name)
	}
	return nil
}

// rollBack says what a rollback would do, or runs it and says what it has done.
func (a *app) rollBack(ctx context.Context, s *model.RollbackSummary, yes bool, podsFate string, run func(*progressBar) error) error {
	subject, target := "claim "+s.Namespace+"/"+s.Claim, fmt.Sprintf("snapshot %s, of %s", s.Snapshot, s.Taken.UTC().Format(time.RFC3339))
	switch {
	case s.Begun != "":
		a.notify(subject + " is being rolled back to that snapshot already")
	case !yes:
		fmt.Fprintln(a.stdout, subject, "would go back to", target)
		if s.Unfinished {
			fmt.Fprintln(a.stdout, "that would replace its unfinished rollback, so no further snapshot would be kept")
		} else {
			fmt.Fprintln(a.stdout, "its present state would be kept as a snapshot in pool", printable(s.KeepIn))
		}
		for _, pod := range s.Pods {
			fmt.Fprintln(a.stdout, "pod", pod, "would be", podsFate)
		}
		return badInput("nothing was changed; add --yes to roll back")
	}
	bar := a.newProgressBar()
	err := run(bar)
	if bar.end(); err != nil && ctx.Err() != nil {
		return errors.New("interrupted; the rollback may go on: berth jobs shows it, and this command without --yes follows it")
	} else if err != nil {
		return err
	}
	if fmt.Fprintln(a.stdout, subject, "is rolled back to", target); !s.Unfinished && s.KeepAs != "" {
		fmt.Fprintln(a.stdout, "its state from before is kept as snapshot", s.KeepAs)
	}
	return nil
}

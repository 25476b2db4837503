package cli

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/cluster/admin"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
)

func (a *app) forgetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "forget",
		Short: "Give up on a cluster's dead disk or node",
		Long: `List the claims that are lost with a disk or node. With --yes, delete them and
their pods, so that those start elsewhere with empty volumes. It needs no agent and
erases nothing: if the hardware returns, its data is set aside.

If a claim has a standby, say what is to become of it: --promote brings it up from
that, as berth volume promote does, and --promote=false gives it up too.`,
		Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error { return badInput("say what to forget: disk or node") },
	}
	disk := &cobra.Command{Use: "disk DEVICE", Short: "Give up the claims on a dead disk", Long: cmd.Long, Args: cobra.ExactArgs(1)}
	on := nodeFlag(disk)
	a.forgets(disk, func(ctx context.Context, client *kube.Client, name string) (admin.Plan, error) {
		d, err := oneDisk(ctx, client, *on, name)
		if err != nil {
			return admin.Plan{}, err
		}
		return admin.ForgetDisk(ctx, client, d)
	})
	node := &cobra.Command{Use: "node ID", Short: "Give up the claims on a dead node", Long: cmd.Long, Args: cobra.ExactArgs(1)}
	a.forgets(node, admin.ForgetNode)
	cmd.AddCommand(disk, node)
	return cmd
}

func (a *app) forgets(cmd *cobra.Command, makePlan func(context.Context, *kube.Client, string) (admin.Plan, error)) {
	yes := cmd.Flags().Bool("yes", false, "delete the claims and their pods")
	promote, word := cmd.Flags().Bool("promote", false, "first promote each claim that has a standby"), sourceIsOffFlag(cmd)
	cmd.RunE = a.onCluster(accessFlags(cmd), func(ctx context.Context, client *kube.Client, _ string, args []string) error {
		plan, err := makePlan(ctx, client, args[0])
		if err != nil {
			return err
		}
		type loss = admin.Loss
		saveable := slices.ContainsFunc(plan.Losses, func(l loss) bool { return !l.Standby.Moment.IsZero() })
		type c = column[loss]
		if err := list(a.stdout, "", plan.Losses,
			c{title: "LOST CLAIM", cell: lostClaim},
			c{title: "SIZE", cell: func(l loss) string { return units.Bytes(model.VolumeOf(l.Volume).SizeBytes) }},
			c{title: "PODS", cell: lostPods},
			c{title: "STANDBY", cell: func(l loss) string { return standbyAge(l.Standby) }, wide: !saveable},
			c{title: "VOLUME", cell: func(l loss) string { return l.Volume.Name }},
		); err != nil {
			return err
		}
		var promotions []*v1alpha1.VolumeMove
		if *promote {
			promotions, err = plan.Promotions(ctx, client, *word)
		}
		for _, move := range promotions {
			err = cmp.Or(err, a.listPromotion(move))
		}
		switch {
		case err != nil:
			return refusedMove(err)
		case saveable && !cmd.Flags().Changed("promote"):
			return badInput("a claim that has a standby need not be lost: add --promote to bring it up from that, or --promote=false to give it up too")
		case !*yes && len(promotions) > 0:
			return badInput("this promotes those standbys, and deletes the other claims and their pods; add --yes to go ahead")
		case !*yes:
			return badInput("this deletes these claims and their pods; add --yes to go ahead")
		}
		for _, move := range promotions {
			if err := a.promote(ctx, client, move); err != nil {
				return err
			}
			plan.Losses = slices.DeleteFunc(plan.Losses, func(l loss) bool {
				return slices.ContainsFunc(move.Status.Volumes, func(v v1alpha1.MovingVolume) bool { return v.Name == l.Volume.Name })
			})
		}
		if err := plan.Forget(ctx, client); err != nil {
			return err
		}
		fmt.Fprintln(a.stdout, cmd.Name(), printable(args[0]), "forgotten")
		return nil
	})
}

func lostClaim(l admin.Loss) string {
	if l.Claim == nil {
		return ""
	}
	return path.Join(l.Claim.Namespace, l.Claim.Name)
}

func lostPods(l admin.Loss) string {
	var names []string
	for _, pod := range l.Pods {
		names = append(names, pod.Name)
	}
	return strings.Join(names, ",")
}

// oneDisk finds the only disk of that name. A path means another disk on each node, so it needs one.
func oneDisk(ctx context.Context, client *kube.Client, node, name string) (inspect.Disk, error) {
	if node == "" && strings.HasPrefix(name, "/") {
		return inspect.Disk{}, badInput("give --node with a path, or name the disk by its ID")
	}
	disks, err := inspect.Disks(ctx, client, node, name)
	if err != nil {
		return inspect.Disk{}, err
	}
	if len(disks) > 1 {
		return inspect.Disk{}, badInput("%q names both %s and %s; give --node", name, disks[0], disks[1])
	}
	return disks[0], nil
}

package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/resource"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/placement"
)

// moveOptions are the flags of the commands that move volumes.
type moveOptions struct {
	spec      v1alpha1.VolumeMoveSpec
	bandwidth string
	dryRun    bool
}

func moveFlags(cmd *cobra.Command) *moveOptions {
	o := new(moveOptions)
	cmd.Flags().StringVar(&o.bandwidth, "bandwidth", "", "copy at most this many `bytes` a second, such as 100Mi, until the pods are stopped (default: no limit)")
	cmd.Flags().BoolVar(&o.dryRun, "dry-run", false, "say what would move where, and change nothing")
	cmd.Flags().BoolVar(&o.spec.Force, "force", false, "in a cluster, evict a pod even if it has no controller to make it again")
	return o
}

// parse fills in the spec's BytesPerSecond.
func (o *moveOptions) parse() error {
	if o.bandwidth == "" {
		return nil
	}
	// An exponent can take ParseQuantity for ever.
	if len(o.bandwidth) <= 20 && !strings.ContainsAny(o.bandwidth, "eE") {
		if q, err := resource.ParseQuantity(o.bandwidth); err == nil && placement.Quantity(q) >= 1024 {
			o.spec.BytesPerSecond = placement.Quantity(q)
			return nil
		}
	}
	return badInput("--bandwidth takes bytes a second, from 1Ki up, such as 100Mi, and not %q", o.bandwidth)
}

func (a *app) moveCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "move CLAIM",
		Short: "Move a claim's volume to another pool or node",
		Long: `Copy a volume while its pod runs, stop the pod for the last changes, and start it
again on the new copy. The old copy is read once more, and erased if it is what was
copied. On the way to another node, the pod's other claims go too. Snapshots follow
if they fit. CLAIM may also be volume/NAME, for a snapshot or a volume with no claim.

A move that has begun goes on if this command is interrupted. Run the command again
to follow it, or with --cancel to leave the volume where it was.`,
		Example: "  berth volume move data --pool fast\n  kubectl berth volume move data-db-0 --to node-b --bandwidth 200Mi",
		Args:    cobra.ExactArgs(1),
	}
	o := moveFlags(cmd)
	cmd.Flags().StringVar(&o.spec.Node, "to", "", "in a cluster, the `node` to move to (default: its own if --pool is there, or else the emptiest that will do)")
	cmd.Flags().StringVar(&o.spec.Pool, "pool", "", "the `pool` to move to (default: the one that it is in)")
	cmd.Flags().StringVarP(&o.spec.ClaimNamespace, "namespace", "n", "", "the claim's `namespace` (default: the kubeconfig's, or default)")
	cmd.Flags().BoolVar(&o.spec.Cancelled, "cancel", false, "undo the claim's move, unless it is committed")
	cmd.MarkFlagsMutuallyExclusive("cancel", "dry-run")
	cmd.PreRunE = func(_ *cobra.Command, args []string) error {
		if name, byVolume := strings.CutPrefix(args[0], "volume/"); byVolume {
			o.spec.Volume, o.spec.ClaimNamespace = name, ""
		} else {
			o.spec.ClaimName = args[0]
		}
		return o.parse()
	}
	cmd.RunE = func(cmd *cobra.Command, _ []string) error { return a.moveLocally(cmd.Context(), *o) }
	a.orOnCluster(cmd, func(ctx context.Context, client *kube.Client, namespace string, _ []string) error {
		return a.moveInCluster(ctx, client, namespace, *o)
	})
	return cmd
}

package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/api/resource"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/cluster/adopt"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/node/control"
)

func (a *app) adoptCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "adopt CLAIM",
		Short: "Move a cluster's claim from another driver into berth",
		Long: `Copy a claim that no pod uses into a new volume of one of berth's classes, compare
the two, and make the claim again under the same name. The old volume is kept.
No pod can use the claim meanwhile, even if this is interrupted: run it again to
finish, or with --cancel to give the claim its old volume back.`,
		Example: "  berth volume adopt data-db-0 --namespace shop --class fast",
		Args:    cobra.ExactArgs(1),
	}
	var request adopt.Request
	var size resource.QuantityValue
	flags := cmd.Flags()
	flags.StringVarP(&request.Namespace, "namespace", "n", "", "the claim's `namespace` (default: the kubeconfig's, or default)")
	flags.StringVar(&request.Class, "class", "", "the `name` of the new volume's StorageClass")
	flags.StringVar(&request.Node, "to", "", "make the new volume on this `node` (default: the emptiest that reaches the old one)")
	flags.Var(&size, "size", "the new volume's `size` (default: the old one's)")
	flags.StringVar(&request.Image, "image", "", "copy with this `image` of berth (default: the controller's)")
	flags.BoolVar(&request.Privileged, "privileged", false, "copy in a privileged pod, which device nodes and trusted.* attributes need")
	dryRun := flags.Bool("dry-run", false, "check and print the plan, and change nothing")
	cancel := flags.Bool("cancel", false, "undo an unfinished adoption")
	cmd.MarkFlagsOneRequired("class", "cancel")
	cmd.MarkFlagsMutuallyExclusive("dry-run", "cancel")
	cmd.RunE = a.onCluster(accessFlags(cmd), func(ctx context.Context, client *kube.Client, namespace string, args []string) (err error) {
		request.Namespace, request.Claim, request.Size = cmp.Or(request.Namespace, namespace), args[0], size.Quantity
		if *cancel {
			err = a.cancelAdoption(ctx, client, request)
		} else {
			err = a.adopt(ctx, client, request, *dryRun)
		}
		if _, refused := errors.AsType[adopt.Refusal](err); refused {
			return control.BadInput(err)
		}
		return err
	})
	return cmd
}

func (a *app) adopt(ctx context.Context, client *kube.Client, request adopt.Request, dryRun bool) error {
	adoption, err := adopt.Plan(ctx, client, request)
	if err != nil {
		return err
	}
	plan := fmt.Sprintf("claim %s from PersistentVolume %s to %s of class %s on %s, with image %s",
		request.Claim, adoption.OldVolume, adoption.Size(), adoption.Class(), adoption.Node, adoption.Image)
	verb := "adopt"
	if adoption.Begun() {
		verb = "finish adopting"
	}
	if !adoption.Privileged && !adoption.Block() {
		a.notify("trusted.* attributes, which only a privileged pod can have written, are not copied without --privileged")
	}
	if dryRun {
		_, err := fmt.Fprintln(a.stdout, "would", verb, printable(plan))
		return err
	}
	a.notify("about to " + verb + " " + plan)
	result, err := adoption.Run(ctx, a.notify)
	if err != nil {
		return unfinished(adoption, err)
	}
	if result.Warning != "" {
		a.notify(result.Warning)
	}
	copied := units.Bytes(result.Copied.Bytes)
	if !result.Block() {
		copied += " in " + units.Count(result.Copied.Files, "file")
	}
	_, err = fmt.Fprintf(a.stdout, "claim %s adopted: %s copied to PersistentVolume %s on %s, and verified\nthe old PersistentVolume %s is kept\n",
		request.Claim, copied, result.NewVolume, result.Node, result.OldVolume)
	return err
}

func (a *app) cancelAdoption(ctx context.Context, client *kube.Client, request adopt.Request) error {
	adoption, err := adopt.Find(ctx, client, request.Namespace, request.Claim)
	if err != nil {
		return err
	}
	if adoption == nil {
		return badInput("claim %q of namespace %s is not being adopted", request.Claim, request.Namespace)
	}
	if err := adoption.Cancel(ctx); err != nil {
		return err
	}
	_, err = adoption.Run(ctx, a.notify)
	if undone, ok := errors.AsType[adopt.Undone](err); ok {
		_, err = fmt.Fprintln(a.stdout, printable(undone.Error()))
		return err
	}
	return unfinished(adoption, cmp.Or(err, errors.New("the adoption was finished instead")))
}

// unfinished drops an error's type, which could otherwise pass for bad input, after which nothing has changed.
func unfinished(adoption *adopt.Adoption, err error) error {
	if _, undone := errors.AsType[adopt.Undone](err); undone {
		return errors.New(printable(err.Error()))
	}
	if errors.Is(err, context.Canceled) {
		err = errors.New("interrupted")
	}
	advice := "Until the adoption ends, no pod can use the claim. Run this again to finish it, or with --cancel to undo it."
	if adoption.Committed() {
		advice = "The copy is verified, and both volumes are kept. Run this again to finish the adoption."
	}
	return errors.New(printable(err.Error()) + "\n" + advice)
}

// copyAdoptedCommand is what the pod of an adoption runs.
func (a *app) copyAdoptedCommand() *cobra.Command {
	return &cobra.Command{
		Use:    adopt.CopyCommand + " VOLUME",
		Short:  "Copy and compare the two volumes of an adoption's pod",
		Hidden: true,
		Args:   cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			return adopt.Copy(cmd.Context(), args[0], func(line string) { fmt.Fprintln(a.stdout, line) })
		},
	}
}

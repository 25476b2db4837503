package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/storage"
)

func (a *app) keepCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "keep COPY",
		Short: "Make a copy that a move has left the volume",
		Long: `Make a complete copy that a move has left the volume, so that pods can use it. Run
it on the machine that has the copy; berth volumes lists them. It refuses if this
machine has the volume already. In a cluster, you vouch that no other node has it.
It also takes a standby that the cluster no longer knows of.
Without --yes it only says what it would do.`,
		Args: cobra.ExactArgs(1),
	}
	yes := cmd.Flags().Bool("yes", false, "vouch that this copy is the one to use")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		c, volume, err := a.leftover(cmd.Context(), args[0])
		switch {
		case err != nil:
			return err
		case c.Role == model.Incoming || c.Role == model.Journal || c.State == model.VolumeDeleting:
			return badInput("%s is not complete, so it cannot be kept; berth volume discard erases it", c.Name)
		case volume.Name != "" && volume.Name != c.Name:
			return fmt.Errorf("%s cannot be kept while volume %s is in pool %q; to go back to the copy, delete that volume first", c.Name, volume.Name, volume.Pool)
		}
		fmt.Fprintf(a.stderr, "Keeping makes %s the volume %s.\nIt is %s.\n", nameCopy(c), cmp.Or(c.Of, c.Name), printable(explainCopy(c)))
		if !*yes {
			return badInput("if another copy is in use anywhere, the two will differ from now on; add --yes to go ahead")
		}
		if err := agent.SettleCopy(cmd.Context(), storage.Config{Root: a.root, Log: a.progressLog()}, control.CopyRequest{Name: c.Name, Role: c.Role, Keep: true}); err != nil {
			return err
		}
		fmt.Fprintln(a.stdout, "copy", c.Name, "kept as volume", cmp.Or(c.Of, c.Name))
		return nil
	}
	return cmd
}

func (a *app) discardCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "discard COPY",
		Short: "Erase a copy that a move has left",
		Long: `Erase a copy that a move has left, and give its space back. Run it on the machine
that has the copy; berth volumes lists them. It refuses a volume that pods can use,
a copy whose move is under way, and a standby that is still being refreshed.
Without --yes it only says what it would destroy.`,
		Args: cobra.ExactArgs(1),
	}
	yes := cmd.Flags().Bool("yes", false, "destroy the copy's data")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		c, volume, err := a.leftover(cmd.Context(), args[0])
		if err != nil {
			return err
		}
		fmt.Fprintf(a.stderr, "Discarding destroys %s.\nIt is %s.\n", nameCopy(c), printable(explainCopy(c)))
		if volume.Name == "" || volume.Name == c.Name || volume.State == model.VolumeMissing {
			fmt.Fprintln(a.stderr, "No other usable copy is on this machine, so this may be all that is left of the data.")
		}
		if !*yes {
			return badInput("this erases data for good; add --yes to go ahead")
		}
		if err := agent.SettleCopy(cmd.Context(), storage.Config{Root: a.root, Log: a.progressLog()}, control.CopyRequest{Name: c.Name, Role: c.Role}); err != nil {
			return err
		}
		if c.State == model.VolumeMissing {
			fmt.Fprintln(a.stdout, "copy", c.Name, "discarded, but not erased: its storage is away")
		} else {
			fmt.Fprintln(a.stdout, "copy", c.Name, "discarded")
		}
		return nil
	}
	return cmd
}

// leftover returns a copy that has a role, and the record that has its volume's name, if any.
func (a *app) leftover(ctx context.Context, name string) (c, volume model.Volume, _ error) {
	volumes, err := agent.Volumes(ctx, a.root)
	if err != nil {
		return c, volume, err
	}
	named := func(name string) model.Volume {
		if i := slices.IndexFunc(volumes, func(v model.Volume) bool { return v.Name == name }); i >= 0 {
			return volumes[i]
		}
		return model.Volume{}
	}
	switch c = named(name); {
	case c.Name == "":
		err = badInput("%s has no copy %q; berth volumes lists them, on the machine that has them", a.root, name)
	case c.Role == "":
		err = badInput("%s is a volume, and not a copy that a move has left", c.Name)
	}
	return c, named(cmp.Or(c.Of, c.Name)), err
}

func nameCopy(c model.Volume) string {
	return printable(fmt.Sprintf("%s (%s in pool %s, for %s)", c.Name, units.Bytes(c.SizeBytes), c.Pool, c.Binding()))
}

// explainCopy says what a record with a role is.
func explainCopy(c model.Volume) string {
	text := map[model.Role]string{
		model.Incoming: "an unfinished copy of ", model.Received: "a complete copy, not committed yet, of ", model.Retired: "the old copy of ",
		model.Standby: "the standby of ",
	}[c.Role] + cmp.Or(c.Of, c.CopyOf, "a volume on another node")
	switch {
	case c.Role == model.Journal:
		text = "the journal of " + model.StandbyName(c.Transfer)
	case c.Role == model.Sealed && c.Reason != "":
		return "the old copy of " + c.Name + ", sealed because " + c.Reason
	case c.Role == model.Sealed:
		text = "the volume itself, which a move has sealed for its last pass"
	case c.State == model.VolumeRetired && c.Reason != "":
		return text + ", kept because " + c.Reason
	}
	if c.Reason != "" {
		text += "; " + c.Reason
	}
	return text
}

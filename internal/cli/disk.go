package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/cluster/admin"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/node/moves"
	"berth.io/berth/internal/storage"
)

func (a *app) diskCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use: "disk", Short: "Drain, wipe or confirm a disk", Args: cobra.NoArgs,
		RunE: func(*cobra.Command, []string) error {
			return badInput("say what to do with a disk: drain, wipe or confirm")
		},
	}
	cmd.AddCommand(a.drainCommand(), a.wipeCommand(), a.confirmCommand())
	return cmd
}

func (a *app) wipeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "wipe DEVICE",
		Short: "Erase a disk, so that a Pool may take it",
		Long: `Write zeros over a whole disk, whatever is on it. It refuses one that a claim or
pod holds, or that anything has open or mounted. Without --yes it only says what
it would destroy.

The berth that runs on the root does the work, or else this command does. An
interrupted wipe resumes when either runs again.`,
		Example: "  berth disk wipe /dev/sdb --yes",
		Args:    cobra.ExactArgs(1),
	}
	yes := cmd.Flags().Bool("yes", false, "destroy the disk's data")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		d, err := a.attachedDisk(cmd.Context(), args)
		if err != nil {
			return err
		}
		if d.Owner.Volume != "" {
			return fmt.Errorf("%s is not wiped: %s; delete the claim to erase it", d.Path, d.Reason)
		}
		if d.Owner.Group != "" {
			return fmt.Errorf("%s is not wiped: %s; berth disk drain empties and zeroes it", d.Path, d.Reason)
		}
		fmt.Fprintf(a.stderr, "Wiping destroys everything on %s.\nIt is %s: %s.\n", nameDisk(d), d.State, printable(d.Reason))
		if !*yes {
			return badInput("this erases data for good; add --yes to go ahead")
		}
		// By ID, so that what is wiped is what was named, even if the path has moved on.
		err = agent.WipeDisk(cmd.Context(), storage.Config{Root: a.root, Log: a.progressLog()}, string(d.ID), a.wipeProgress(d))
		if errors.Is(err, context.Canceled) {
			return fmt.Errorf("interrupted; a wipe that has begun goes on whenever berth runs on %s", a.root)
		} else if err != nil {
			return err
		}
		fmt.Fprintln(a.stdout, "disk", d.Path, "wiped")
		return nil
	}
	a.wipeInCluster(cmd, yes)
	return cmd
}

func (a *app) wipeInCluster(cmd *cobra.Command, yes *bool) {
	node := nodeFlag(cmd)
	a.orOnCluster(cmd, func(ctx context.Context, client *kube.Client, _ string, args []string) error {
		d, err := oneDisk(ctx, client, *node, args[0])
		if err != nil {
			return err
		}
		fmt.Fprintf(a.stderr, "Wiping destroys everything on %s.\nIt is %s: %s.\n", printable(d.String()), printable(d.State), printable(d.Reason))
		if !*yes {
			return badInput("this erases data for good; add --yes to go ahead")
		}
		if err := admin.Wipe(ctx, client, d, a.notify); err != nil {
			return err
		}
		fmt.Fprintln(a.stdout, "disk", printable(d.Path), "wiped")
		return nil
	})
}

// wipeProgress prints a line for each percent at most.
func (a *app) wipeProgress(d model.Disk) func(control.WipeProgress) {
	last := int64(-1)
	return func(p control.WipeProgress) {
		if percent := p.WipedBytes * 100 / max(1, p.SizeBytes); percent != last {
			last = percent
			fmt.Fprintf(a.stderr, "berth: wiping %s: %d%% of %s\n", d.Path, percent, units.Bytes(p.SizeBytes))
		}
	}
}

func (a *app) confirmCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "confirm DEVICE",
		Short: "Vouch for a disk that cannot prove which it is",
		Long: `A disk is set aside if it may not be the one that berth recorded: it is raw, has
no WWID or serial and was plugged in again, its size or content has changed while
it was away, or the root was restored from a backup. Confirm it if it is the same
disk, with the same holder: the holder gets it back, and a wipe that is due goes ahead.
Confirming a disk of an lvm pool lets berth zero data in its free extents.
Without --yes this only says what it would vouch for.`,
		Args: cobra.ExactArgs(1),
	}
	yes := cmd.Flags().Bool("yes", false, "vouch that it is the same disk")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		d, err := a.attachedDisk(cmd.Context(), args)
		if err != nil {
			return err
		}
		if d.State != model.DiskSetAside {
			return badInput("%s is not set aside, so there is nothing to confirm; it is %s: %s", d.Path, d.State, printable(d.Reason))
		}
		fmt.Fprintf(a.stderr, "Confirming says that %s is the disk that this root recorded, and is nobody else's.\nIt is %s: %s.\n", nameDisk(d), d.State, printable(d.Reason))
		if !*yes {
			return badInput("its holder can then overwrite it, and a wipe that is due erases it; add --yes to go ahead")
		}
		if err := agent.ConfirmDisk(cmd.Context(), storage.Config{Root: a.root, Log: a.progressLog()}, string(d.ID)); err != nil {
			return err
		}
		if d, err = a.attachedDisk(cmd.Context(), args); err != nil {
			return err
		} else if d.State == model.DiskSetAside {
			return fmt.Errorf("%s stays set aside: %s; copy what you need from it, and use berth disk wipe", d.Path, printable(d.Reason))
		}
		fmt.Fprintln(a.stdout, "disk", d.Path, "confirmed")
		return nil
	}
	return cmd
}

// attachedDisk finds the one disk that args names.
func (a *app) attachedDisk(ctx context.Context, args []string) (model.Disk, error) {
	names, err := diskNames(args)
	if err != nil {
		return model.Disk{}, err
	}
	report, err := agent.Disks(ctx, a.root, control.DiskQuery{Names: names})
	if err != nil {
		return model.Disk{}, err
	}
	d := report.Disks[0]
	if d.State == model.DiskMissing {
		return d, fmt.Errorf("%s: %s", d.ID, d.Reason)
	}
	return d, nil
}

func nameDisk(d model.Disk) string {
	details := []string{units.Bytes(d.SizeBytes), string(d.ID)}
	if d.Model != "" {
		details = append(details, d.Model)
	}
	return printable(fmt.Sprintf("%s (%s)", d.Path, strings.Join(details, ", ")))
}

func (a *app) drainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drain DEVICE",
		Short: "Move every volume off a disk",
		Long: `Move every volume off a disk, and keep new ones away. It first checks that all has
a place to go, and otherwise changes nothing.

In an lvm pool, the volumes move to the pool's other disks while their pods run. A
whole disk's volume moves to a free disk of its pool, or to --pool, and its pods
are stopped for the last changes. Either disk is then zeroed, can be pulled, and
stays out of its pool until berth disk wipe.

From a disk beneath file pools, the volumes and snapshots move to --pool in the same
way. berth does not wipe that disk, and says what is left to do.

The berth that runs on the root does the work, or else this command does. An
interrupted drain resumes when either runs again. Name a disk that is not attached
by its ID.`,
		Example: "  berth disk drain /dev/sdb\n  berth disk drain /dev/sdc --pool fast\n  berth disk drain /dev/sdb --cancel",
		Args:    cobra.ExactArgs(1),
	}
	cancel := cmd.Flags().Bool("cancel", false, "stop a drain, and let the disk take volumes again")
	var o moveOptions
	cmd.Flags().StringVar(&o.spec.Pool, "pool", "", "the `pool` to move to (default: a whole disk's own, or for file pools the only other that has room)")
	cmd.Flags().StringVar(&o.bandwidth, "bandwidth", "", "copy at most this many `bytes` a second off a whole disk or a file pool, such as 100Mi (default: no limit)")
	cmd.Flags().BoolVar(&o.spec.Force, "force", false, "in a cluster, evict a pod even if it has no controller to make it again")
	cmd.MarkFlagsMutuallyExclusive("cancel", "pool")
	cmd.PreRunE = func(*cobra.Command, []string) error { return o.parse() }
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		names, err := diskNames(args)
		if err != nil {
			return err
		}
		config := storage.Config{Root: a.root, Log: a.progressLog()}
		if *cancel {
			return a.drained(args[0], true, agent.CancelDrain(cmd.Context(), config, names[0]))
		}
		bar := a.newProgressBar()
		defer bar.end()
		request := control.DrainRequest{Disk: names[0], Pool: o.spec.Pool, BytesPerSecond: o.spec.BytesPerSecond}
		if err := agent.Drain(cmd.Context(), config, request, a.showMove(bar)); err != nil {
			return a.drained(args[0], false, err)
		}
		return nil
	}
	node := nodeFlag(cmd)
	a.orOnCluster(cmd, func(ctx context.Context, client *kube.Client, _ string, args []string) error {
		d, err := oneDisk(ctx, client, *node, args[0])
		if err != nil {
			return err
		}
		switch drain, err := admin.NewDiskDrain(ctx, client, d, o.spec); {
		case err != nil:
			return err
		case *cancel:
			return a.drained(args[0], true, drain.Cancel(ctx, a.notify))
		case drain.ByMoves():
			return a.drainByMoves(ctx, args[0], drain)
		case (o.spec.Pool != "" || o.spec.BytesPerSecond != 0) && d.State != string(model.DiskWiping) && d.State != string(model.DiskDrained):
			return moves.ErrNoMoves
		case d.Pool == "" && d.State != string(model.DiskDrained):
			return fmt.Errorf("%s %w: it is not a disk of any pool", d, model.ErrRefused)
		}
		return a.drained(args[0], false, admin.Drain(ctx, client, d, false, a.notify))
	})
	return cmd
}

func (a *app) drainByMoves(ctx context.Context, name string, drain *admin.DiskDrain) error {
	if err := drain.Plan(ctx); err != nil {
		return err
	}
	if len(drain.Moves) > 0 {
		if err := a.listMoves(drain.Moves...); err != nil {
			return err
		}
	}
	follower := a.newMoveFollower(drain.Moves...)
	err := drain.Run(ctx, follower.show, func(text string) { follower.bar.show(text, 0, 0) })
	switch follower.bar.end(); {
	case errors.Is(err, context.Canceled):
		return errors.New("interrupted; the disk takes no new volume, and moves that have begun go on: run this again to finish, or with --cancel")
	case err != nil || len(drain.FilePools) == 0:
		return a.drained(name, false, err)
	}
	fmt.Fprintln(a.stdout, "disk", printable(name), "drained: it holds no volume")
	a.notify(model.AfterFileDrain(drain.FilePools))
	return nil
}

// drained says how a drain, or its cancelling, has ended.
func (a *app) drained(name string, cancelled bool, err error) error {
	switch {
	case errors.Is(err, context.Canceled):
		return errors.New("interrupted; a drain that has begun goes on whenever berth runs, until --cancel")
	case err != nil:
		return err
	case cancelled:
		fmt.Fprintln(a.stdout, "disk", printable(name), "takes volumes again")
	default:
		fmt.Fprintln(a.stdout, "disk", printable(name), "drained: it can be pulled")
	}
	return nil
}

package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"berth.io/berth/internal/cluster/admin"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/agent"
	"berth.io/berth/internal/storage"
)

func (a *app) drainCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drain DEVICE",
		Short: "Empty a disk of an lvm pool while its pods keep running",
		Long: `Move every volume off a disk to the other disks of its lvm pool, take the disk
out of the pool, and zero it. It first checks that all has a place to go, and
otherwise changes nothing. It ends when the disk can be pulled.

The berth that runs on the root does the work, or else this command does. An
interrupted drain resumes when either runs again. A drained disk stays out of its
pool until berth disk wipe. Name a disk that is not attached by its ID.`,
		Example: "  berth disk drain /dev/sdb\n  berth disk drain /dev/sdb --cancel",
		Args:    cobra.ExactArgs(1),
	}
	cancel := cmd.Flags().Bool("cancel", false, "stop a drain, and let the disk take volumes again")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		names, err := diskNames(args)
		if err != nil {
			return err
		}
		config := storage.Config{Root: a.root, Log: a.progressLog()}
		if *cancel {
			return a.drained(args[0], true, agent.CancelDrain(cmd.Context(), config, names[0]))
		}
		return a.drained(args[0], false, agent.Drain(cmd.Context(), config, names[0], func(d model.Disk) { a.drainProgress(d.Reason) }))
	}
	node := nodeFlag(cmd)
	a.orOnCluster(cmd, func(ctx context.Context, client *kube.Client, _ string, args []string) error {
		d, err := oneDisk(ctx, client, *node, args[0])
		if err != nil {
			return err
		}
		return a.drained(args[0], *cancel, admin.Drain(ctx, client, d, *cancel, a.drainProgress))
	})
	return cmd
}

func (a *app) drainProgress(state string) { fmt.Fprintln(a.stderr, "berth:", printable(state)) }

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

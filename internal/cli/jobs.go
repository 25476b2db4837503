package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/duration"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/cluster/admin"
	"berth.io/berth/internal/cluster/inspect"
	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/node/control"
)

func (a *app) jobsCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "jobs", Short: "List the copies, wipes and drains that are under way", Args: cobra.NoArgs}
	output := outputFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		jobs, err := control.Jobs.Call(cmd.Context(), a.root, control.Nothing{})
		if err != nil {
			return err
		}
		return a.listJobs(*output, jobs, false)
	}
	node := nodeFlag(cmd)
	a.orOnCluster(cmd, func(ctx context.Context, client *kube.Client, _ string, _ []string) error {
		jobs, err := inspect.Jobs(ctx, client, *node)
		if err != nil {
			return err
		}
		return a.listJobs(*output, jobs, true)
	})
	cmd.AddCommand(a.cancelJobCommand())
	return cmd
}

func (a *app) listJobs(output format, jobs []model.Job, manyNodes bool) error {
	if len(jobs) == 0 && output.isTable() {
		fmt.Fprintln(a.stdout, "No jobs are running.")
		return nil
	}
	type c = column[model.Job]
	return list(a.stdout, output, jobs,
		c{title: "ID", cell: func(j model.Job) string { return j.ID }},
		c{title: "NODE", cell: func(j model.Job) string { return j.Node }, wide: !manyNodes},
		c{title: "KIND", cell: func(j model.Job) string { return string(j.Kind) }},
		c{title: "SUBJECT", cell: func(j model.Job) string { return j.Subject }},
		c{title: "STATE", cell: func(j model.Job) string { return string(j.State) }},
		c{title: "PROGRESS", cell: func(j model.Job) string {
			return ifKnown(j.TotalBytes, fmt.Sprintf("%d%% of %s", j.DoneBytes*100/max(1, j.TotalBytes), units.Bytes(j.TotalBytes)))
		}},
		c{title: "RATE", cell: func(j model.Job) string { return ifKnown(j.BytesPerSecond, units.Bytes(j.BytesPerSecond)+"/s") }},
		c{title: "LEFT", cell: func(j model.Job) string { return ifKnown(j.TimeLeft(), duration.HumanDuration(j.TimeLeft())) }},
		c{title: "REASON", cell: func(j model.Job) string { return j.Reason }},
	)
}

// ifKnown returns the text of a figure, or nothing for one that is zero because it is unknown.
func ifKnown[T ~int64](figure T, text string) string {
	if figure == 0 {
		return ""
	}
	return text
}

func (a *app) cancelJobCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "cancel ID",
		Short: "End a snapshot, clone, backup, restore, move or drain",
		Long: `End a job that can safely end, and wait until it has. A cancelled snapshot, clone
or restore gives its space back and stays cancelled: to try again, apply it again on
one machine, or in a cluster delete its VolumeSnapshot or claim and create it again.
A cancelled move leaves its volume where it was, and a cancelled drain lets its disks
take volumes again. Jobs that verify, wipe, zero or read cannot be cancelled.`,
		Example: "  berth jobs cancel restore-5d41402a",
		Args:    cobra.ExactArgs(1),
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		_, err := control.CancelJob.Call(cmd.Context(), a.root, args[0])
		return a.jobCancelled(args[0], err)
	}
	node := nodeFlag(cmd)
	a.orOnCluster(cmd, func(ctx context.Context, client *kube.Client, _ string, args []string) error {
		return a.jobCancelled(args[0], admin.CancelJob(ctx, client, *node, args[0]))
	})
	return cmd
}

func (a *app) jobCancelled(id string, err error) error {
	switch {
	case err == nil:
		fmt.Fprintln(a.stdout, "job", id, "cancelled")
	case errors.Is(err, context.Canceled):
		return fmt.Errorf("interrupted; job %s may be cancelled all the same", id)
	case errors.Is(err, model.ErrNotFound), errors.Is(err, model.ErrInvalid):
		return control.BadInput(err)
	}
	return err
}

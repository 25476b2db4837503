package cli

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/spf13/cobra"

	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/standalone"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
)

func (a *app) applyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "apply -f FILE...",
		Short: "Store manifests on the running node",
		Long: `Store these manifests on the running node, all or none, so that their pods run
now and after every restart. A pod whose spec has changed is replaced. It waits for
a node that is still starting.`,
		ValidArgsFunction: manifestFiles,
	}
	files := filesFlag(cmd)
	wait := cmd.Flags().Bool("wait", false, "return only when the pods are ready, or have ended")
	timeout := cmd.Flags().Duration("timeout", 0, "how long --wait may take (default: no limit)")
	cmd.RunE = func(cmd *cobra.Command, more []string) error {
		if *files = append(*files, more...); len(*files) == 0 {
			return badInput("name the manifests to apply, with -f FILE")
		}
		set, err := a.read(*files)
		if err != nil {
			return err
		}
		if err := a.apply(cmd.Context(), set); err != nil || !*wait {
			return err
		}
		return a.await(cmd.Context(), store.ItemsOf(set).Keys(), *timeout)
	}
	return cmd
}

func filesFlag(cmd *cobra.Command) *[]string {
	files := cmd.Flags().StringArrayP("filename", "f", nil, "a manifest `file`, a directory of them, or - for standard input; repeatable")
	cobra.CheckErr(cmd.RegisterFlagCompletionFunc("filename", manifestFiles))
	return files
}

func (a *app) apply(ctx context.Context, set *manifest.Set) error {
	if len(set.Documents) == 0 {
		return badInput("the manifests hold no object that berth reads")
	}
	state, err := a.stateOnceStarted(ctx)
	if err != nil {
		return err
	}
	machine, stored := standalone.Machine{Root: a.root, Name: state.Name, Labels: state.Labels, Cgroups: state.Cgroups}, state.Objects.Objects()
	if err := machine.Validate(set, stored); err != nil {
		return err
	}
	applied, err := routes.Apply.Call(ctx, a.root, store.ItemsOf(set))
	a.printOutcomes(applied.Outcomes)
	for _, warning := range applied.Warnings {
		fmt.Fprintln(a.stderr, "berth:", warning)
	}
	return err
}

// stateOnceStarted waits for a node that is starting, as after "berth node &" or systemctl start.
func (a *app) stateOnceStarted(ctx context.Context) (routes.NodeState, error) {
	// launch is how long such a node is given to take its root.
	const launch, pause = 2 * time.Second, 50 * time.Millisecond
	defer a.ifSlow("waiting for the node to start")()
	for begun := time.Now(); ; time.Sleep(pause) {
		state, err := routes.State.Call(ctx, a.root, control.Nothing{})
		if !errors.Is(err, control.ErrNotRunning) || ctx.Err() != nil || time.Since(begun) > launch && !standalone.Present(a.root) {
			return state, err
		}
	}
}

func (a *app) printOutcomes(outcomes []routes.Outcome) {
	for _, outcome := range outcomes {
		fmt.Fprintln(a.stdout, outcome)
	}
}

func (a *app) await(ctx context.Context, keys []manifest.Key, timeout time.Duration) error {
	if timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, timeout)
		defer cancel()
	}
	defer a.ifSlow("waiting for the pods to be ready")()
	_, err := routes.Await.Call(ctx, a.root, routes.Wait{Keys: keys})
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("the pods are not ready after %v; berth pods says why", timeout)
	}
	return err
}

// ifSlow says what is going on, unless done is called within a second.
func (a *app) ifSlow(doing string) (done func() bool) {
	return time.AfterFunc(time.Second, func() { fmt.Fprintln(a.stderr, "berth:", doing) }).Stop
}

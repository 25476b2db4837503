package cli

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/manifestfile"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/node/supervisor"
	"berth.io/berth/internal/standalone"
	"berth.io/berth/internal/standalone/routes"
	"berth.io/berth/internal/standalone/store"
)

func (a *app) runCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run FILE...",
		Short: "Run manifests' pods in the foreground",
		Long: `Run the pods of these manifests afresh, and stream their logs. A FILE may be a
directory, or - for standard input.

It ends when the pods do, with status 0 only if all succeeded. Ctrl-C stops them
gracefully, and a second one kills them. Claims, StorageClasses and Pools stay.`,
		Example: "  berth run --image-archive bin/example.tar examples/quickstart.yaml",
		Args:    cobra.MinimumNArgs(1), ValidArgsFunction: manifestFiles,
	}
	config, output := nodeFlags(cmd), outputFlag(cmd)
	dry := cmd.Flags().Bool("dry-run", false, "validate and place, changing nothing; -o prints the defaulted objects")
	cmd.RunE = func(cmd *cobra.Command, files []string) error {
		if *output != "" && !*dry {
			return badInput("--output needs --dry-run")
		}
		if err := a.complete(config); err != nil {
			return err
		}
		set, err := a.read(files)
		if err != nil {
			return err
		}
		if *dry {
			return a.dryRun(cmd.Context(), config.Machine, set, *output)
		}
		if !slices.ContainsFunc(store.ItemsOf(set).Keys(), func(key manifest.Key) bool { return standalone.Runs(key.Kind) }) {
			return badInput("the manifests hold no Pod or workload, so there is nothing to run")
		}
		if _, err := rehearse(cmd.Context(), config.Machine, set); err != nil {
			return err
		}
		config.Transient, config.Log = true, a.progressLog()
		return a.withNode(cmd.Context(), config, func(node *standalone.Node) error { return a.run(cmd.Context(), node, set) })
	}
	return cmd
}

func (a *app) run(ctx context.Context, node *standalone.Node, set *manifest.Set) error {
	logs := newLogStreams(a.stdout, node, set)
	defer logs.wait()
	err := node.Run(ctx, func(ctx context.Context) error {
		if _, err := node.Apply(ctx, store.ItemsOf(set)); err != nil {
			return err
		}
		defer logs.follow(ctx)()
		err := node.Await(ctx, store.ItemsOf(set).Keys(), standalone.Ended)
		if ctx.Err() != nil {
			fmt.Fprintln(a.stderr, "berth: stopping the pods; interrupt again to kill them")
			return nil
		}
		return err
	})
	if err == nil && ctx.Err() != nil {
		return errors.New("interrupted")
	}
	return err
}

// read reads manifests, and tells the user what it left out.
func (a *app) read(files []string) (*manifest.Set, error) {
	set, err := manifestfile.Read(files, a.stdin)
	if err != nil {
		return nil, err
	}
	for _, notice := range set.Notices {
		fmt.Fprintln(a.stderr, notice)
	}
	return set, nil
}

func manifestFiles(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
	return []string{"yaml", "yml", "json"}, cobra.ShellCompDirectiveFilterFileExt
}

func (a *app) dryRun(ctx context.Context, machine standalone.Machine, set *manifest.Set, output format) error {
	volumes, err := rehearse(ctx, machine, set)
	if err != nil {
		return err
	}
	if !output.isTable() {
		return list(a.stdout, output, store.ItemsOf(set))
	}
	for _, key := range store.ItemsOf(set).Keys() {
		fmt.Fprintln(a.stdout, key, "is valid")
	}
	for _, v := range volumes {
		fmt.Fprintf(a.stdout, "claim %s/%s would get %s of pool %q\n", v.ClaimNamespace, v.ClaimName, units.Bytes(v.SizeBytes), v.Pool)
	}
	return nil
}

// rehearse validates and places what berth run would run, and changes nothing.
func rehearse(ctx context.Context, machine standalone.Machine, set *manifest.Set) ([]placement.Volume, error) {
	stored, err := storedObjects(ctx, machine.Root)
	if err != nil && !errors.Is(err, fs.ErrPermission) {
		return nil, err
	}
	stored.Delete(standalone.Running(stored).Keys()...)
	if err := machine.Validate(set, stored); err != nil {
		return nil, err
	}
	return machine.Place(ctx, set, stored)
}

// storedObjects asks the node of a root, or else reads its store.
func storedObjects(ctx context.Context, root string) (store.Objects, error) {
	state, err := routes.State.Call(ctx, root, control.Nothing{})
	if errors.Is(err, control.ErrNotRunning) {
		return standalone.Stored(root)
	}
	return state.Objects.Objects(), err
}

const (
	// hurryPatience is how long a node gets to stop after a second signal.
	hurryPatience = 12 * time.Second
	// abandonPatience is how long it then gets to kill and detach what is left.
	abandonPatience = 8 * time.Second
)

// untilInsisted calls run, which runs the node of config. A second signal hurries
// the node's stop, and if run does not return even then, this does without it.
func (a *app) untilInsisted(ctx context.Context, config *standalone.Config, kubeletDir string, run func() error) error {
	hurry, done := make(chan struct{}), make(chan error, 1)
	config.Runtime.Hurry = hurry
	runtime := config.Runtime
	go func() { done <- run() }()
	select {
	case err := <-done:
		return err
	case <-a.insisted:
	}
	close(hurry)
	select {
	case err := <-done:
		return err
	case <-time.After(hurryPatience):
	}
	gaveUp := fmt.Errorf("the node did not stop within %v of the second signal; its next start finishes the clean-up", hurryPatience)
	if supervisor.Detached(ctx) {
		return gaveUp
	}
	abandoned := make(chan error, 1)
	go func() { abandoned <- runtime.Abandon(a.root, kubeletDir) }()
	select {
	case err := <-abandoned:
		return errors.Join(gaveUp, err)
	case <-time.After(abandonPatience):
		return gaveUp
	}
}

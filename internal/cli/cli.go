// Package cli holds berth's commands: flags in, tables and exit statuses out. It
// decides nothing about pods or disks itself.
package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/spf13/cobra"

	"berth.io/berth/internal/base/version"
	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/storage"
)

// The exit statuses.
const (
	exitDone     = 0
	exitFailed   = 1
	exitBadInput = 2
)

// exitStatus is an error that ends the program with no message.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

// app is what every command shares.
type app struct {
	stdin          io.Reader
	stdout, stderr io.Writer
	// root is absolute and free of symbolic links, once a command runs.
	root    string
	verbose bool
	// insisted is closed at the interrupt after the one that ends a command's context.
	insisted <-chan struct{}
}

// Main runs the command line args, whose first is the program's name, and
// returns the exit status.
func Main(args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	a := &app{stdin: stdin, stdout: stdout, stderr: stderr}
	ctx, stop := a.catchSignals()
	defer stop()
	root := a.commands(filepath.Base(args[0]))
	root.SetArgs(args[1:])
	// Whatever cobra refuses before this runs is a fault of the command line.
	begun := false
	root.PersistentPreRunE = func(cmd *cobra.Command, _ []string) (err error) {
		if err := errors.Join(cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups()); err != nil {
			return err
		}
		a.root, err = resolve(a.root)
		begun = err == nil
		return err
	}
	cmd, err := root.ExecuteContextC(ctx)
	if err != nil && !begun {
		fmt.Fprintf(stderr, "berth: %v\nRun '%s --help' for usage.\n", err, cmd.CommandPath())
		return exitBadInput
	}
	return a.conclude(err)
}

// Commands returns berth's commands, to be described and never run.
func Commands() *cobra.Command { return new(app).commands("berth") }

func (a *app) commands(program string) *cobra.Command {
	root := &cobra.Command{
		Use:          "berth",
		Short:        "Give pods a node's own volumes, disks and devices",
		Version:      version.String(),
		SilenceUsage: true, SilenceErrors: true,
	}
	if program == "kubectl-berth" {
		root.Annotations = map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl berth"}
	}
	root.Flags().Bool("version", false, "print the version")
	root.SetIn(a.stdin)
	root.SetOut(a.stdout)
	root.SetErr(a.stderr)
	root.PersistentFlags().StringVar(&a.root, "root", cmp.Or(os.Getenv("BERTH_ROOT"), storage.DefaultRoot), "the `directory` that holds all state and sockets; also $BERTH_ROOT")
	root.PersistentFlags().BoolVarP(&a.verbose, "verbose", "v", false, "log every detail")
	root.AddCommand(
		a.runCommand(), a.nodeCommand(), a.agentCommand(),
		a.disksCommand(), a.diskCommand(), a.whoCommand(),
		a.controllerCommand(), a.whyCommand(), a.forgetCommand(), a.evacuateCommand(),
		a.applyCommand(), a.deleteCommand(), a.podsCommand(), a.logsCommand(), a.execCommand(),
		a.volumesCommand(), a.volumeCommand(), a.backupCommand(), a.jobsCommand(), a.checkCommand(), a.doctorCommand(), a.versionCommand(), a.keepLogsCommand(),
	)
	root.AddCommand(a.copyAdoptedCommand())
	return root
}

func (a *app) conclude(err error) int {
	if err == nil {
		return exitDone
	}
	if status, silent := errors.AsType[exitStatus](err); silent {
		return int(status)
	}
	if _, located := errors.AsType[*manifest.Error](err); located {
		fmt.Fprintln(a.stderr, err)
		return exitBadInput
	}
	fmt.Fprintln(a.stderr, "berth:", err)
	if _, bad := errors.AsType[control.InputError](err); bad {
		return exitBadInput
	}
	return exitFailed
}

func (a *app) catchSignals() (context.Context, func()) {
	ctx, cancel := context.WithCancel(context.Background())
	signals, second := make(chan os.Signal, 2), make(chan struct{})
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) {
		signal.Notify(signals, syscall.SIGHUP)
	}
	a.insisted = second
	go func() {
		<-signals
		cancel()
		<-signals
		close(second)
	}()
	return ctx, func() {
		signal.Stop(signals)
		close(signals)
	}
}

// resolve makes a path absolute and free of symbolic links, as far as it exists.
func resolve(path string) (string, error) {
	if path == "" {
		return "", errors.New("a directory's name cannot be empty")
	}
	path, err := filepath.Abs(path)
	if err != nil {
		return "", err
	}
	target, err := filepath.EvalSymlinks(path)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		target, err = resolve(filepath.Dir(path))
		target = filepath.Join(target, filepath.Base(path))
	}
	return target, err
}

func badInput(format string, args ...any) error { return control.BadInput(fmt.Errorf(format, args...)) }

func (a *app) versionCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "version", Short: "Print the version", Args: cobra.NoArgs}
	output := outputFlag(cmd)
	cmd.RunE = func(*cobra.Command, []string) error {
		build := version.Current()
		if !output.isTable() {
			return encode(a.stdout, *output, build)
		}
		_, err := fmt.Fprintln(a.stdout, "berth", build.Version, build.Go, build.Platform)
		return err
	}
	return cmd
}

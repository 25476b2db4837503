package cli

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/term"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/util/exec"
)

func (a *app) execCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "exec POD -- COMMAND [ARG...]",
		Short:   "Run a command in a container, and exit with its status",
		Example: "  berth exec -it db-0 -- sh",
		Args:    cobra.MinimumNArgs(2),
	}
	find := a.containerFlags(cmd)
	interactive := cmd.Flags().BoolP("stdin", "i", false, "pass standard input on")
	tty := cmd.Flags().BoolP("tty", "t", false, "give the command a terminal, if standard input is one")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		ctx, cancel := context.WithCancel(cmd.Context())
		defer cancel()
		container, err := find(ctx, args[0])
		if err != nil {
			return err
		}
		streams := remotecommand.StreamOptions{Stdout: a.stdout, Stderr: a.stderr}
		if *interactive {
			streams.Stdin = a.stdin
		}
		if file, ok := a.stdin.(*os.File); ok && *tty && *interactive && term.IsTerminal(int(file.Fd())) {
			cooked, err := term.MakeRaw(int(file.Fd()))
			if err != nil {
				return err
			}
			defer func() { _ = term.Restore(int(file.Fd()), cooked) }() // It fails only if the terminal has gone.
			resized := make(chan os.Signal, 1)
			resized <- syscall.SIGWINCH
			signal.Notify(resized, syscall.SIGWINCH)
			defer signal.Stop(resized)
			streams.Tty, streams.Stderr, streams.TerminalSizeQueue = true, nil, terminalSizes{file, resized, ctx.Done()}
		}
		err = container.Exec(ctx, args[1:], streams)
		if exit, ok := errors.AsType[exec.ExitError](err); ok {
			return exitStatus(exit.ExitStatus())
		}
		return err
	}
	return cmd
}

// terminalSizes reports a terminal's size at each change.
type terminalSizes struct {
	terminal *os.File
	resized  <-chan os.Signal
	done     <-chan struct{}
}

func (t terminalSizes) Next() *remotecommand.TerminalSize {
	select {
	case <-t.done:
		return nil
	case <-t.resized:
	}
	width, height, err := term.GetSize(int(t.terminal.Fd()))
	if err != nil {
		return nil
	}
	return &remotecommand.TerminalSize{Width: uint16(width), Height: uint16(height)}
}

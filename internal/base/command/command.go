// Package command runs outside programs: by argv, under a context, in the C
// locale. It never uses a shell.
package command

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"
)

// Find returns the path of the named program. It also looks in the sbin
// directories, which the PATH of sudo, cron and plain users often lacks.
func Find(name string) (string, error) {
	for _, candidate := range []string{name, filepath.Join("/usr/sbin", name), filepath.Join("/sbin", name)} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is not installed (berth doctor lists what is missing): %w", name, exec.ErrNotFound)
}

// Run runs the program to its end and returns its standard output, also when it
// fails. The error quotes its standard error. The program dies with this process.
func Run(ctx context.Context, name string, args ...string) ([]byte, error) {
	return Call{}.Run(ctx, name, args...)
}

// Call is what a program gets besides its arguments.
type Call struct {
	// Input is its standard input, which no other user can read, unlike its arguments.
	Input []byte
	// InputFile, if set, is that instead.
	InputFile *os.File
	// Env adds to this process's environment, or with OnlyEnv replaces it.
	Env     []string
	OnlyEnv bool
	// Grace, if set, is how long it has after SIGINT when the context ends. Otherwise it is killed at once.
	Grace time.Duration
	// Output, if set, gets its standard output as it comes, and Run then returns none.
	Output io.Writer
	// Warnings, if set, gets its standard error if it succeeds.
	Warnings *string
}

// Run is the function Run, with c's input, output and environment.
func (c Call) Run(ctx context.Context, name string, args ...string) ([]byte, error) {
	path, err := Find(name)
	if err != nil {
		return nil, err
	}
	var stdout, stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, path, args...)
	if cmd.Env = slices.Concat(c.Env, []string{"LC_ALL=C"}); !c.OnlyEnv {
		cmd.Env = append(os.Environ(), cmd.Env...)
	}
	if c.InputFile != nil {
		cmd.Stdin = c.InputFile
	} else if len(c.Input) > 0 {
		cmd.Stdin = bytes.NewReader(c.Input)
	}
	cmd.Stdout, cmd.Stderr = cmp.Or[io.Writer](c.Output, &stdout), &stderr
	if cmd.WaitDelay = cmp.Or(c.Grace, time.Second); c.Grace > 0 {
		cmd.Cancel = func() error { return cmd.Process.Signal(os.Interrupt) }
	}
	// An orphaned mkfs would go on writing beside the next process's recovery.
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL, Setpgid: true}
	// The kernel sends Pdeathsig when the parent thread ends, so this one is kept alive.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cmd.Run(); err != nil {
		if ctx.Err() != nil {
			err = errors.Join(ctx.Err(), err)
		}
		return stdout.Bytes(), fmt.Errorf("%s: %w: %s", filepath.Base(name), err, strings.TrimSpace(stderr.String()))
	}
	if c.Warnings != nil {
		*c.Warnings = stderr.String()
	}
	return stdout.Bytes(), nil
}

// Process is a program that nobody need wait for.
type Process struct {
	cmd   *exec.Cmd
	ended chan struct{}
}

// Start starts a program that outlives this process, with files as its descriptors from 3 on.
func Start(files []*os.File, name string, args ...string) (*Process, error) {
	path, err := Find(name)
	if err != nil {
		return nil, err
	}
	cmd := &exec.Cmd{Path: path, Args: append([]string{path}, args...), ExtraFiles: files, SysProcAttr: &syscall.SysProcAttr{Setsid: true}}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p := &Process{cmd, make(chan struct{})}
	go func() {
		_ = cmd.Wait() // Status says how it ended.
		close(p.ended)
	}()
	return p, nil
}

// PID is the process's ID until it has ended.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Ended is closed once it has.
func (p *Process) Ended() <-chan struct{} { return p.ended }

// Status is the exit status of a process that has ended, or -1 if a signal ended it.
func (p *Process) Status() int { return p.cmd.ProcessState.ExitCode() }

// Kill sends SIGKILL, and does not wait.
func (p *Process) Kill() { _ = p.cmd.Process.Kill() } // It may have ended.

// ExitStatus returns the status with which the program behind an error of Run
// exited, or -1 if it did not exit by itself.
func ExitStatus(err error) int {
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		return exit.ExitCode()
	}
	return -1
}

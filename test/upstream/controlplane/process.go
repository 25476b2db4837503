package controlplane

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"berth.io/berth/internal/testbed"
)

// Process is a program that a test runs.
type Process struct {
	t         testing.TB
	name, log string
	cmd       *exec.Cmd
	env       []string
	ended     chan struct{}
	killed    bool
}

// Launch runs a program under bin, such as "tools/etcd", until the test ends, and
// shows the end of its log if it stopped before that.
func Launch(t testing.TB, name string, args ...string) *Process {
	t.Helper()
	return Run(t, exec.Command(Program(t, name), args...))
}

// Program returns the path of a program under bin. If $BERTH_CONTROL_PLANE names
// a directory, etcd and Kubernetes' own programs come from there instead.
func Program(t testing.TB, name string) string {
	t.Helper()
	if dir := os.Getenv("BERTH_CONTROL_PLANE"); dir != "" && (name == "tools/etcd" || strings.HasPrefix(name, "tools/kube-")) {
		return filepath.Join(dir, filepath.Base(name))
	}
	return testbed.Built(t, name)
}

// Run is Launch for a command that is prepared, but for its output.
func Run(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{t: t, name: filepath.Base(cmd.Path), log: filepath.Join(t.TempDir(), "log"), env: cmd.Environ()}
	p.start(cmd)
	t.Cleanup(func() {
		if !p.Running() && !p.killed {
			t.Errorf("%s ended early, with %v:\n%s", p.name, p.cmd.ProcessState, p.Log())
		}
		p.Kill()
	})
	return p
}

func (p *Process) start(cmd *exec.Cmd) {
	log, err := os.OpenFile(p.log, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	must(p.t, err)
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	must(p.t, cmd.Start())
	ended := make(chan struct{})
	p.cmd, p.ended, p.killed = cmd, ended, false
	go func() {
		_ = cmd.Wait() // It only ever ends by failing, or by being killed.
		close(ended)
	}()
}

// Revive starts the program again if it has ended, with those additions to its first environment.
func (p *Process) Revive(env ...string) {
	if !p.Running() {
		p.start(&exec.Cmd{Path: p.cmd.Path, Args: p.cmd.Args, Dir: p.cmd.Dir, Env: slices.Concat(p.env, env)})
	}
}

// Kill ends the program as a crash would.
func (p *Process) Kill() {
	p.killed = true
	_ = p.cmd.Process.Kill()
	<-p.ended
}

// Stop asks the program to end, and returns its exit status.
func (p *Process) Stop() int {
	p.Signal(syscall.SIGTERM)
	return p.Wait()
}

// PID returns the ID of the process that was started last.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Signal does nothing to a program that has ended.
func (p *Process) Signal(signal syscall.Signal) { _ = p.cmd.Process.Signal(signal) }

// Wait returns the exit status of a program that is expected to end, or -1 after a signal.
func (p *Process) Wait() int {
	p.killed = true
	<-p.ended
	return p.cmd.ProcessState.ExitCode()
}

// Log returns the end of the program's output.
func (p *Process) Log() string {
	text := p.WholeLog()
	return text[max(len(text)-4096, 0):]
}

// WholeLog returns the output of all its runs.
func (p *Process) WholeLog() string {
	text, _ := os.ReadFile(p.log)
	return string(text)
}

// Running says whether the program has yet to end.
func (p *Process) Running() bool {
	select {
	case <-p.ended:
		return false
	default:
		return true
	}
}

func (p *Process) mustBeRunning(t testing.TB) {
	t.Helper()
	if !p.Running() {
		t.Fatalf("%s did not start", p.name)
	}
}

func write(t testing.TB, dir, name string, data []byte) string {
	t.Helper()
	path := filepath.Join(dir, name)
	must(t, os.WriteFile(path, data, 0o600))
	return path
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

package controlplane

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"berth.io/berth/internal/testbed"
)

// Process is a program that a test runs.
type Process struct {
	name, log string
	cmd       *exec.Cmd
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
	name := filepath.Base(cmd.Path)
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	must(t, err)
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	must(t, cmd.Start())
	p := &Process{name: name, log: log.Name(), cmd: cmd, ended: make(chan struct{})}
	go func() {
		_ = cmd.Wait() // It only ever ends by failing, or by being killed.
		close(p.ended)
	}()
	t.Cleanup(func() {
		if !p.running() && !p.killed {
			t.Errorf("%s ended early, with %v:\n%s", name, cmd.ProcessState, p.Log())
		}
		p.Kill()
	})
	return p
}

// Kill ends the program as a crash would.
func (p *Process) Kill() {
	p.killed = true
	_ = p.cmd.Process.Kill()
	<-p.ended
}

// Stop asks the program to end, and returns its exit status.
func (p *Process) Stop() int {
	_ = p.cmd.Process.Signal(syscall.SIGTERM) // It may have ended already.
	return p.Wait()
}

// Wait returns the exit status of a program that is expected to end, or -1 after a signal.
func (p *Process) Wait() int {
	p.killed = true
	<-p.ended
	return p.cmd.ProcessState.ExitCode()
}

// Log returns the end of the program's output.
func (p *Process) Log() string {
	text, _ := os.ReadFile(p.log)
	return string(text[max(len(text)-4096, 0):])
}

func (p *Process) running() bool {
	select {
	case <-p.ended:
		return false
	default:
		return true
	}
}

func (p *Process) mustBeRunning(t testing.TB) {
	t.Helper()
	if !p.running() {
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

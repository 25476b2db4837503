// Package berthnode drives the real berth binary for tests, as a user would.
// Its callers run inside the test bed.
package berthnode

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/socket"
	"berth.io/berth/internal/node/control"
	"berth.io/berth/internal/testbed"
)

// Image has busybox and bindfs. Start loads it.
const Image = "localhost/berth-example:1"

// Berth is the binary, on one root.
type Berth struct {
	t    testing.TB
	Root string
	// Env adds to the environment of its commands.
	Env []string

	daemon *exec.Cmd
	exited chan struct{}
	log    string
}

// Binary returns the berth to test: $BERTH_BINARY, or the one that make builds.
func Binary(t testing.TB) string {
	return cmp.Or(os.Getenv("BERTH_BINARY"), testbed.Built(t, "berth"))
}

// New returns a berth on a new root, with nothing running. When the test ends its
// daemon is stopped, berth check must pass, and no mount, loop device or process
// may be left. So such a test is never parallel, though its subtests may be.
func New(t testing.TB) *Berth {
	t.Helper()
	dir := t.TempDir()
	b := &Berth{t: t, Root: filepath.Join(dir, "root"), log: filepath.Join(dir, "daemon.log")}
	t.Cleanup(func() {
		if b.daemon != nil {
			b.Stop()
		}
		if t.Failed() {
			t.Logf("the daemon's log:\n%s", b.Log())
		}
		b.Must("check")
		testbed.AssertNoLeaks(t, dir)
	})
	return b
}

// For returns the same berth, reporting to a subtest. It cannot start or stop the daemon.
func (b *Berth) For(t testing.TB) *Berth { return &Berth{t: t, Root: b.Root, Env: b.Env, log: b.log} }

// Command returns a command of berth on this root.
func (b *Berth) Command(args ...string) *exec.Cmd {
	cmd := exec.Command(Binary(b.t), args...)
	cmd.Env = slices.Concat(os.Environ(), []string{"BERTH_ROOT=" + b.Root}, b.Env)
	return cmd
}

// Result is how a command ended.
type Result struct {
	Stdout, Stderr string
	Status         int
}

// Run runs a command to its end, with that standard input.
func (b *Berth) Run(stdin string, args ...string) Result {
	b.t.Helper()
	var stdout, stderr bytes.Buffer
	cmd := b.Command(args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	if err := cmd.Run(); cmd.ProcessState == nil {
		b.t.Fatal(err)
	}
	return Result{stdout.String(), stderr.String(), cmd.ProcessState.ExitCode()}
}

// Must runs a command that must succeed, and returns its output.
func (b *Berth) Must(args ...string) string { b.t.Helper(); return b.MustWith("", args...) }

// MustWith is Must with that standard input.
func (b *Berth) MustWith(stdin string, args ...string) string {
	b.t.Helper()
	result := b.Run(stdin, args...)
	if result.Status != 0 {
		b.t.Fatalf("berth %q exited with %d:\n%s%s", args, result.Status, result.Stdout, result.Stderr)
	}
	return result.Stdout
}

// Start runs berth node with no network and with Image, unless args say otherwise.
func (b *Berth) Start(args ...string) *Berth {
	b.t.Helper()
	return b.StartDaemon(append([]string{"node", "--network", "none", "--image-archive", testbed.Built(b.t, "example.tar")}, args...)...)
}

// Launch runs a command that lasts, and returns at once.
func (b *Berth) Launch(args ...string) {
	b.t.Helper()
	log, err := os.OpenFile(b.log, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	if err != nil {
		b.t.Fatal(err)
	}
	defer log.Close()
	daemon, exited := b.Command(args...), make(chan struct{})
	daemon.Stdout, daemon.Stderr = log, log
	if err := daemon.Start(); err != nil {
		b.t.Fatal(err)
	}
	go func() { _ = daemon.Wait(); close(exited) }() // Stop reads the status.
	b.daemon, b.exited = daemon, exited
}

// StartDaemon is Launch, but returns once the command answers on the root's socket.
func (b *Berth) StartDaemon(args ...string) *Berth {
	b.t.Helper()
	b.Launch(args...)
	daemon, exited := b.daemon, b.exited
	testbed.Eventually(b.t, func() error {
		select {
		case <-exited:
			b.daemon = nil
			b.t.Fatalf("berth %q ended: %v", args, daemon.ProcessState)
		default:
		}
		path := control.Socket(b.Root)
		if args[0] == "agent" {
			path = control.AgentSocket(b.Root)
		}
		conn, err := socket.Dial(b.t.Context(), path)
		if err == nil {
			err = conn.Close()
		}
		return err
	})
	return b
}

// PID returns the daemon's process id.
func (b *Berth) PID() int { return b.daemon.Process.Pid }

// Stop ends the daemon with SIGTERM, which it must obey cleanly.
func (b *Berth) Stop() { b.t.Helper(); b.ask(syscall.SIGTERM) }

// Detach ends the daemon with SIGUSR2, which leaves its pods running.
func (b *Berth) Detach() { b.t.Helper(); b.ask(syscall.SIGUSR2) }

func (b *Berth) ask(signal syscall.Signal) {
	b.t.Helper()
	if state := b.end(signal); !state.Success() {
		b.t.Errorf("the daemon ended with %v", state)
	}
}

// Kill ends the daemon with SIGKILL.
func (b *Berth) Kill() { b.end(syscall.SIGKILL) }

// Signal sends the daemon a signal, and returns its exit status once it has ended.
func (b *Berth) Signal(signal syscall.Signal) int { return b.end(signal).ExitCode() }

func (b *Berth) end(signal syscall.Signal) *os.ProcessState {
	daemon := b.daemon
	b.daemon = nil
	_ = daemon.Process.Signal(signal) // If it has ended already, its status says how.
	<-b.exited
	return daemon.ProcessState
}

// Log returns what the daemons have written.
func (b *Berth) Log() string {
	log, _ := os.ReadFile(b.log) // It is missing if none was started.
	return string(log)
}

// AwaitLog waits until the log has the text, from this run of the daemon or an earlier one.
func (b *Berth) AwaitLog(text string) {
	b.t.Helper()
	b.awaitLogFrom(0, text)
}

// Interrupt sends SIGINT, and waits until the daemon logs the text in answer. Until then, a second one would merge with it.
func (b *Berth) Interrupt(text string) {
	b.t.Helper()
	earlier := len(b.Log())
	testbed.Check(b.t, syscall.Kill(b.PID(), syscall.SIGINT))
	b.awaitLogFrom(earlier, text)
}

func (b *Berth) awaitLogFrom(offset int, text string) {
	b.t.Helper()
	testbed.Eventually(b.t, func() error {
		if log := b.Log()[offset:]; !strings.Contains(log, text) {
			return fmt.Errorf("the log lacks %q:\n%s", text, log)
		}
		return nil
	})
}

// Apply applies manifests, and waits until their pods are ready or have succeeded.
func (b *Berth) Apply(manifests string) string {
	b.t.Helper()
	return b.MustWith(manifests, "apply", "-f", "-", "--wait", "--timeout", "2m")
}

// Shell runs a script in a pod's first container, and returns its output, trimmed.
func (b *Berth) Shell(pod, script string) string {
	b.t.Helper()
	return strings.TrimSpace(b.Must("exec", pod, "--", "sh", "-ec", script))
}

// Items runs a listing, and decodes its JSON.
func Items[T any](b *Berth, args ...string) []T {
	b.t.Helper()
	var list struct{ Items []T }
	if err := json.Unmarshal([]byte(b.Must(append(args, "-o", "json")...)), &list); err != nil {
		b.t.Fatal(err)
	}
	return list.Items
}

// AwaitPod returns the newest pod of that name, once it satisfies the condition.
func (b *Berth) AwaitPod(name string, condition func(*corev1.Pod) bool) (found *corev1.Pod) {
	b.t.Helper()
	testbed.Eventually(b.t, func() error {
		for _, pod := range slices.Backward(Items[*corev1.Pod](b, "pods")) {
			if found = pod; pod.Name == name && condition(pod) {
				return nil
			} else if pod.Name == name {
				status, _ := json.Marshal(pod.Status)
				return fmt.Errorf("pod %s has the status %s", name, status)
			}
		}
		return fmt.Errorf("there is no pod %s", name)
	})
	return found
}

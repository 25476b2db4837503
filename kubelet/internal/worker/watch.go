package worker

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/lifecycle"
	"berth.io/berth/kubelet/internal/podnet"
	"berth.io/berth/kubelet/internal/probe"
)

// watch is what the worker knows of a run or sandbox beyond the runtime's record.
type watch struct {
	begun   bool
	verdict probe.State
	// interrupted says that a kubelet has begun to stop a run, and recalled that the record of that has been read.
	interrupted, recalled bool
	// exited is closed once a watched run has ended.
	exited chan struct{}
	// message is an exited run's termination message, once it has been read.
	message *string
}

// watchOf needs w.mu.
func (w *Worker) watchOf(id string) *watch {
	if w.watches[id] == nil {
		w.watches[id] = &watch{exited: make(chan struct{})}
	}
	return w.watches[id]
}

// observe returns the pod's state with its probes' verdicts, and watches all
// that runs.
func (w *Worker) observe(ctx context.Context) (lifecycle.State, error) {
	state, err := w.node.Runtime.Observe(ctx, w.uid)
	if err != nil {
		return state, err
	}
	for run := range state.All() {
		if run.Stage == lifecycle.Created {
			if err := w.removeRun(ctx, run); err != nil {
				return state, err
			}
			return w.observe(ctx)
		}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	current := map[string]*watch{}
	if sandbox, ok := state.Sandbox(); ok {
		current[sandbox.ID] = w.watchSandbox(sandbox.ID)
	}
	for run := range state.All() {
		known := w.watchOf(run.ID)
		current[run.ID] = known
		if !known.recalled {
			known.recalled, known.interrupted = true, w.recallInterruption(run.ID)
		}
		if run.Stage == lifecycle.Running && !known.begun {
			w.watchRun(known, *run, state)
		}
		if run.Stage == lifecycle.Exited && known.message == nil {
			known.message = new(w.terminationMessage(ctx, run))
		}
		if known.message != nil {
			run.Message = *known.message
		}
		run.Started, run.Ready = known.verdict.Started, known.verdict.Ready
		run.Unhealthy, run.Interrupted = run.Unhealthy || known.verdict.Failed != nil, known.interrupted
	}
	w.watches, w.seen = current, state
	return state, nil
}

func (w *Worker) watchSandbox(id string) *watch {
	known := w.watchOf(id)
	if !known.begun {
		known.begun = true
		w.watchers.Go(func() {
			_ = w.node.Runtime.AwaitSandboxExit(w.life, id) // It fails only when the worker ends.
			w.Wake()
		})
	}
	return known
}

// watchRun probes a run until it exits.
func (w *Worker) watchRun(known *watch, run lifecycle.Run, state lifecycle.State) {
	known.begun = true
	ctx, cancel := context.WithCancel(w.life)
	var chores sync.WaitGroup
	if c := lifecycle.Container(w.pod, run.Container); c != nil && known.verdict.Failed == nil {
		known.verdict = w.firstVerdict(c, run.ID)
		target, initial := w.target(c, run.ID, state), known.verdict
		chores.Go(func() {
			probe.Watch(ctx, target, run.StartedAt, initial, func(verdict probe.State) {
				w.mu.Lock()
				defer w.mu.Unlock()
				known.verdict = verdict
				w.Wake()
			})
		})
	}
	w.watchers.Go(func() {
		_ = w.node.Runtime.AwaitExit(ctx, run.ID) // It fails only when the worker ends.
		close(known.exited)
		w.Wake()
		cancel()
		chores.Wait()
	})
}

// firstVerdict is what holds of a run until its probes have spoken: for one that
// was adopted, what the last status said.
func (w *Worker) firstVerdict(c *corev1.Container, id string) probe.State {
	verdict := probe.State{Started: c.StartupProbe == nil}
	for _, last := range podspec.ContainerStatuses(w.pod) {
		if strings.HasSuffix(last.ContainerID, "://"+id) && last.Started != nil && *last.Started {
			verdict = probe.State{Started: true, Ready: last.Ready}
		}
	}
	verdict.Ready = verdict.Ready || verdict.Started && c.ReadinessProbe == nil
	return verdict
}

// target says how probes and hooks reach a run.
func (w *Worker) target(c *corev1.Container, id string, state lifecycle.State) probe.Target {
	target := probe.Target{
		Container: c, PodIP: w.node.HostIP, Stopping: w.Leaving,
		Warn: func(reason, message string) {
			w.node.Cluster.RecordEvent(w.Pod(), corev1.EventTypeWarning, reason, message)
		},
		Exec: func(ctx context.Context, argv []string, timeout time.Duration) error {
			return w.node.Runtime.ExecSync(ctx, id, argv, timeout)
		},
	}
	if w.pod.Spec.HostNetwork {
		return target
	}
	sandbox, _ := state.Sandbox()
	target.PodIP = "127.0.0.1"
	if len(sandbox.IPs) > 0 {
		target.PodIP = sandbox.IPs[0]
	}
	if ip, err := netip.ParseAddr(target.PodIP); err != nil || ip.IsLoopback() {
		// From outside the pod, that address would be the machine's own.
		target.Dial = func(ctx context.Context, network, address string) (net.Conn, error) {
			pid, err := w.node.Runtime.SandboxPID(ctx, sandbox.ID)
			if err != nil {
				return nil, fmt.Errorf("%w: %w", probe.ErrUnavailable, err)
			}
			return podnet.DialInside(ctx, pid, network, address)
		}
	}
	return target
}

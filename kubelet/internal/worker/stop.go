package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/lifecycle"
	"berth.io/berth/kubelet/internal/probe"
)

// leastGrace is what a container gets after its stop signal, even if its hook
// or the containers before it used up the grace period.
const leastGrace = 2 * time.Second

// GracePeriod returns how long the pod's containers get to stop.
func GracePeriod(pod *corev1.Pod) time.Duration {
	seconds := ptr.Deref(pod.Spec.TerminationGracePeriodSeconds, corev1.DefaultTerminationGracePeriodSeconds)
	return duration(ptr.Deref(pod.DeletionGracePeriodSeconds, seconds))
}

// duration saturates at a span that time's arithmetic can still add to.
func duration(seconds int64) time.Duration { return time.Duration(min(seconds, 1<<31)) * time.Second }

// finish ends a pod for good. Its runs and logs stay until it is removed.
func (w *Worker) finish(ctx context.Context, phase corev1.PodPhase, cause lifecycle.Cause) error {
	if w.Released() {
		return nil
	}
	// A retry must not take the runs that halt stops for ones that finished.
	w.finalPhase, w.progress.Cause = phase, cause
	w.finishing.Store(true)
	state, _, err := w.halt(ctx)
	if err != nil {
		return err
	}
	w.progress.Phase = phase
	if err := w.report(ctx, state); err != nil {
		return err
	}
	return w.release(ctx)
}

func (w *Worker) suspend(ctx context.Context) error {
	if len(w.pod.Spec.Containers) == 0 {
		// Its spec is lost, so nothing says that it has ended.
		_, _, err := w.halt(ctx)
		return err
	}
	state, err := w.observe(ctx)
	if err != nil {
		return err
	}
	if phase, cause := w.ending(state); phase != "" {
		return w.finish(ctx, phase, cause)
	}
	if w.pod.Spec.RestartPolicy == corev1.RestartPolicyNever && len(state.Runs) > 0 {
		return w.finish(ctx, corev1.PodFailed, lifecycle.Cause{Reason: "Terminated", Message: "the node was stopped"})
	}
	state, interrupted, err := w.halt(ctx)
	for _, run := range interrupted {
		// The node's stop is no failure of the pod's, and must not count against its Job.
		c := lifecycle.Container(w.pod, run.Container)
		if w.pod.Spec.RestartPolicy == corev1.RestartPolicyOnFailure || c != nil && ptr.Deref(c.RestartPolicy, "") == corev1.ContainerRestartPolicyOnFailure {
			err = errors.Join(err, w.forgetRun(ctx, run))
			state.Runs = maps.Clone(state.Runs)
			delete(state.Runs, run.Container)
		}
	}
	if err != nil {
		return err
	}
	return w.report(ctx, state)
}

func (w *Worker) remove(ctx context.Context) error {
	state, _, err := w.halt(ctx)
	if err != nil {
		return err
	}
	w.progress.Phase = cmp.Or(w.finalPhase, lifecycle.Interrupted(w.pod, state))
	if err := w.report(ctx, state); err != nil {
		return err
	}
	for _, sandbox := range state.Sandboxes {
		if err := w.node.Runtime.RemoveSandbox(ctx, sandbox.ID); err != nil {
			return because(podspec.ReasonFailedKill, fmt.Errorf("remove the sandbox: %w", err))
		}
	}
	if err := w.release(ctx); err != nil {
		return err
	}
	return w.Logs().Remove()
}

// halt stops the pod's containers and sandboxes, and unmounts its volumes. It
// returns the state afterwards, and the runs that it stopped.
func (w *Worker) halt(ctx context.Context) (state lifecycle.State, stopped []*lifecycle.Run, err error) {
	w.progress.Stopping = true
	if state, err = w.observe(ctx); err != nil {
		return state, nil, because(podspec.ReasonFailedKill, err)
	}
	stopped = slices.DeleteFunc(slices.Collect(state.All()), func(run *lifecycle.Run) bool { return run.Stage != lifecycle.Running })
	if len(stopped) > 0 {
		_ = w.report(ctx, state) // A cluster that is away must not keep a pod from stopping.
	}
	stop := w.stopRuns
	if w.pod.DeletionTimestamp != nil {
		stop = w.drain
	}
	if err := stop(ctx, stopped); err != nil {
		return state, nil, err
	}
	if err := w.stopSandboxes(ctx, state); err != nil {
		return state, stopped, because(podspec.ReasonFailedKill, err)
	}
	if state, err = w.observe(ctx); err != nil {
		return state, stopped, err
	}
	if err := w.node.Cgroups.Release(ctx, w.uid); err != nil {
		// In a PID namespace that is not its own, a run ends with its first process, whatever the others wait for.
		for run := range state.All() {
			if stuck := w.free(ctx, run); stuck != "" {
				err = fmt.Errorf("%w: %s waits in the kernel", err, stuck)
			}
		}
		return state, stopped, because(podspec.ReasonFailedKill, err)
	}
	return state, stopped, because(podspec.ReasonFailedUnmount, w.node.Volumes.Unmount(ctx, w.uid))
}

// release frees what a halted pod holds. The directory goes first, since plugins
// take that as the sign that its disks may go to another pod.
func (w *Worker) release(ctx context.Context) error {
	if err := w.node.Volumes.TearDown(ctx, w.uid); err != nil {
		return because(podspec.ReasonFailedUnmount, err)
	}
	if err := w.node.Claims.Release(ctx, w.uid); err != nil {
		return because(podspec.ReasonFailedUnprepare, err)
	}
	if err := w.node.Devices.Release(w.uid); err != nil {
		return err
	}
	if err := w.node.Cgroups.Unpin(ctx, w.uid); err != nil {
		return err
	}
	w.released.Store(true)
	w.node.OnRelease()
	return nil
}

func (w *Worker) stopSandboxes(ctx context.Context, state lifecycle.State) error {
	// One that is not ready may still hold its address and host ports.
	for _, sandbox := range state.Sandboxes {
		if err := w.node.Runtime.StopSandbox(ctx, sandbox.ID); err != nil {
			return fmt.Errorf("stop the sandbox: %w", err)
		}
	}
	return nil
}

// stopRuns ends runs in Kubernetes' order, within one grace period.
func (w *Worker) stopRuns(ctx context.Context, runs []*lifecycle.Run) error {
	began := time.Now()
	var stuck error
	for _, group := range lifecycle.StopOrder(w.pod, runs) {
		var stops errgroup.Group
		for _, run := range group {
			stops.Go(func() error { return w.stopRun(ctx, run, began) })
		}
		// One that cannot be killed may be waiting for a sidecar, such as its FUSE daemon.
		if err := stops.Wait(); errors.Is(err, errStuck) {
			stuck = errors.Join(stuck, err)
		} else if err != nil {
			return because(podspec.ReasonFailedKill, err)
		}
	}
	return because(podspec.ReasonFailedKill, stuck)
}

func (w *Worker) stopRun(ctx context.Context, run *lifecycle.Run, began time.Time) error {
	w.mu.Lock()
	failure, state := w.watchOf(run.ID).verdict.Failed, w.seen
	w.mu.Unlock()
	grace, why := GracePeriod(w.pod), ""
	if failure != nil && !w.progress.Stopping {
		why = ": " + failure.Message
		if failure.TerminationGracePeriodSeconds != nil {
			grace = duration(*failure.TerminationGracePeriodSeconds)
		}
	}
	if lifecycle.Superseded(w.pod, state, run) {
		grace, why = 0, ": a rule restarts all of the pod's containers"
	}
	if grace = w.allowed(grace); !w.interruptRun(run) {
		grace = 0
	}
	w.note("Killing", "stopping container "+run.Container+why)
	deadline := began.Add(grace)
	if c := lifecycle.Container(w.pod, run.Container); grace > 0 && c != nil && c.Lifecycle != nil && c.Lifecycle.PreStop != nil {
		hookCtx, cancel := context.WithDeadline(ctx, deadline)
		err := probe.Hook(hookCtx, w.target(c, run.ID, state), c.Lifecycle.PreStop)
		cancel()
		if err != nil && ctx.Err() == nil {
			w.warn("FailedPreStopHook", fmt.Sprintf("container %s: %v", c.Name, err))
		}
	}
	if err := w.stopContainer(ctx, run, max(time.Until(deadline), min(grace, leastGrace))); err != nil {
		return fmt.Errorf("stop container %s: %w", run.Container, err)
	}
	return nil
}

// Eviction says why a pod is evicted.
type Eviction struct {
	Message string
	// Disruption says that the cause is the node's shortage, and no limit of the pod's own.
	Disruption bool
}

// Evict stops the pod with the least grace, and ends it as Failed. Its claims are
// only unmounted. One that is ending already is just hurried. It never blocks.
func (w *Worker) Evict(e Eviction) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.goal != suspend && w.eviction.CompareAndSwap(nil, &e) {
		w.node.Cluster.RecordEvent(w.spec, corev1.EventTypeWarning, podspec.ReasonEvicted, e.Message)
		w.interrupt()
		w.Wake()
	}
}

// Evicting reports whether Evict has taken effect.
func (w *Worker) Evicting() bool { return w.eviction.Load() != nil }

// allowed cuts a grace period short for a pod that is evicted.
func (w *Worker) allowed(grace time.Duration) time.Duration {
	if w.Evicting() {
		return min(grace, leastGrace)
	}
	return grace
}

// Discard removes the logs and containers of a pod that is Released. Its status stays.
func (w *Worker) Discard(ctx context.Context) error {
	defer w.Wake()
	// The logs go first, since a runtime needs space in order to remove anything.
	err := w.Logs().Clear()
	for _, sandbox := range w.State().Sandboxes {
		err = errors.Join(err, w.node.Runtime.RemoveSandbox(ctx, sandbox.ID))
	}
	if err != nil {
		return err
	}
	return w.Logs().Remove()
}

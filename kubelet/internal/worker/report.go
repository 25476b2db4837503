package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/lifecycle"
)

// reasonedError is an error with the reason under which statuses and events show it.
type reasonedError struct {
	reason string
	error
}

func (o reasonedError) Unwrap() error { return o.error }

// because gives err a reason, unless it is nil or has one.
func because(reason string, err error) error {
	if _, has := errors.AsType[reasonedError](err); err == nil || has {
		return err
	}
	return reasonedError{reason, err}
}

func causeOf(err error) lifecycle.Cause {
	if o, ok := errors.AsType[reasonedError](err); ok {
		return lifecycle.Cause{Reason: o.reason, Message: o.Error()}
	}
	return lifecycle.Cause{Reason: "FailedSync", Message: err.Error()}
}

// recordFailure records a step's error as an event, once. It keeps quiet about what
// passes within a moment, such as a plugin that is about to register.
func (w *Worker) recordFailure(err error) {
	if err == nil {
		w.failingSince, w.lastFailure = time.Time{}, lifecycle.Cause{}
		return
	}
	if w.failingSince.IsZero() {
		w.failingSince = time.Now()
	}
	if cause := causeOf(err); cause != w.lastFailure && time.Since(w.failingSince) >= time.Second {
		w.lastFailure = cause
		w.warn(cause.Reason, cause.Message)
	}
}

func (w *Worker) warn(reason, message string) {
	w.node.Cluster.RecordEvent(w.pod, corev1.EventTypeWarning, reason, message)
}

func (w *Worker) note(reason, message string) {
	w.node.Cluster.RecordEvent(w.pod, corev1.EventTypeNormal, reason, message)
}

// withStatus returns the pod with the status that state gives it.
func (w *Worker) withStatus(last *corev1.Pod, state lifecycle.State) *corev1.Pod {
	pod := *last
	pod.Status = lifecycle.Status(last, state, w.progress, time.Now())
	w.node.Claims.AddHealth(&pod)
	return &pod
}

// reportExits tells of a run's end at once, since what follows it takes far longer.
func (w *Worker) reportExits(ctx context.Context, state lifecycle.State) {
	if slices.ContainsFunc(podspec.ContainerStatuses(w.pod), func(s corev1.ContainerStatus) bool {
		run := state.Last(s.Name)
		return s.State.Running != nil && run != nil && run.Stage == lifecycle.Exited
	}) {
		_ = w.report(ctx, state) // The step ends with another report.
	}
}

// report tells the cluster of a changed status. The status of a pod that has
// ended is final.
func (w *Worker) report(ctx context.Context, state lifecycle.State) (err error) {
	w.pod, err = w.reportSince(ctx, w.pod, state)
	return err
}

// reportSince is report, but takes and returns the pod with the last status that the cluster has.
func (w *Worker) reportSince(ctx context.Context, last *corev1.Pod, state lifecycle.State) (*corev1.Pod, error) {
	if podspec.Ended(last) {
		return last, nil
	}
	pod := w.withStatus(last, state)
	if equality.Semantic.DeepEqual(pod.Status, last.Status) {
		return last, nil
	}
	if err := w.node.Cluster.UpdatePodStatus(ctx, pod); err != nil {
		return last, fmt.Errorf("report the status: %w", err)
	}
	if last.Status.StartTime == nil && pod.Spec.ActiveDeadlineSeconds != nil {
		w.Wake() // The deadline is known only now.
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.reported = &pod.Status
	return pod, nil
}

// drain stops a deleted pod's runs, and meanwhile reports their readiness and exits.
func (w *Worker) drain(ctx context.Context, runs []*lifecycle.Run) error {
	done := make(chan error, 1)
	go func() { done <- w.stopRuns(ctx, runs) }()
	for pod := w.pod; ; { // stopRuns reads w.pod until it returns.
		select {
		case err := <-done:
			w.pod = pod
			return err
		case <-w.wake:
			if state, err := w.observe(ctx); err == nil {
				pod, _ = w.reportSince(ctx, pod, state) // The stop ends with another report.
			}
		}
	}
}

// Run is one execution of a container, for those who read its log or enter it.
type Run struct {
	ID      string
	Attempt uint32
	Running bool
	LogFile string
	// Exited is closed once the run has ended.
	Exited <-chan struct{}
}

// Status returns the pod's status as it was last reported.
func (w *Worker) Status() corev1.PodStatus {
	w.mu.Lock()
	defer w.mu.Unlock()
	return *w.reported
}

// State returns what the runtime held of the pod when the worker last looked.
// Nobody may change it.
func (w *Worker) State() lifecycle.State {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.seen
}

// Runs returns the runs of a container that still exist, the newest first.
func (w *Worker) Runs(container string) ([]Run, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if lifecycle.Container(w.spec, container) == nil {
		return nil, fmt.Errorf("pod %s has no container %q", w.spec.Name, container)
	}
	past := make(chan struct{})
	close(past)
	var runs []Run
	for _, seen := range w.seen.Runs[container] {
		run := Run{ID: seen.ID, Attempt: seen.Attempt, LogFile: w.logFile(container, seen.Attempt), Exited: past}
		if seen.Stage == lifecycle.Running {
			run.Running, run.Exited = true, w.watchOf(seen.ID).exited
		}
		runs = append(runs, run)
	}
	if len(runs) == 0 && w.reported.Phase == corev1.PodFailed {
		return nil, fmt.Errorf("pod %s has failed, and its container %s never started or has been removed: %s",
			w.spec.Name, container, cmp.Or(w.reported.Message, "see the pod's status"))
	}
	if len(runs) == 0 {
		return nil, fmt.Errorf("container %s of pod %s has not started yet", container, w.spec.Name)
	}
	return runs, nil
}

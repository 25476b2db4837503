package worker

import (
	"fmt"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/kubelet/internal/lifecycle"
)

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
	if len(runs) == 0 {
		return nil, fmt.Errorf("container %s of pod %s has not started yet", container, w.spec.Name)
	}
	return runs, nil
}

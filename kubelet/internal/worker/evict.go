package worker

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
)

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
	var err error
	for run := range w.State().All() {
		err = errors.Join(err, os.RemoveAll(filepath.Dir(w.logFile(run.Container, run.Attempt))))
	}
	for _, sandbox := range w.State().Sandboxes {
		err = errors.Join(err, w.node.Runtime.RemoveSandbox(ctx, sandbox.ID))
	}
	if err != nil {
		return err
	}
	return os.RemoveAll(w.logDir())
}

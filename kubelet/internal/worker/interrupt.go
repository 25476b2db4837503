package worker

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/durable"
	"berth.io/berth/kubelet/internal/lifecycle"
)

// A run that obeys its stop signal exits with 0, and the runtime's record of it is then
// that of a success. So a file is made for each run before it is told to stop. Its
// name is the record, which needs no free block and cannot be cut short. It lies with
// the logs, which last as long as the runs do.

// failure is what that file holds if the whole pod is ending as Failed.
type failure struct {
	Reason    string `json:"reason"`
	Message   string `json:"message"`
	Disrupted bool   `json:"disrupted,omitempty"`
}

func (w *Worker) interruptionFile(id string) string {
	return filepath.Join(w.logDir(), id+".interrupted")
}

// interruptRun durably records that a run is about to be stopped. It reports whether the
// run may stop gracefully: with no record, only a kill keeps it from passing for a success.
func (w *Worker) interruptRun(run *lifecycle.Run) (gracefully bool) {
	w.mu.Lock()
	w.watchOf(run.ID).interrupted = true
	w.mu.Unlock()
	err := w.recordInterruption(run.ID)
	if err == nil || lifecycle.AlwaysRestarts(w.pod, run.Container) {
		return true
	}
	w.warn("Killing", fmt.Sprintf("container %s gets no grace period, since its stop cannot be recorded: %v", run.Container, err))
	return false
}

func (w *Worker) recordInterruption(id string) error {
	if err := os.MkdirAll(w.logDir(), 0o700); err != nil {
		return err
	}
	file, err := os.OpenFile(w.interruptionFile(id), os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	if cause := w.progress.Cause; w.finalPhase == corev1.PodFailed && cause.Reason != "" {
		// A full disk loses only the reason.
		_ = json.NewEncoder(file).Encode(failure{cause.Reason, cause.Message, w.progress.Disrupted})
	}
	return durable.SyncDir(w.logDir())
}

// recallInterruption reports whether an earlier kubelet began to stop a run, and
// takes over the failure for which it did.
func (w *Worker) recallInterruption(id string) bool {
	text, err := os.ReadFile(w.interruptionFile(id))
	var f failure
	if json.Unmarshal(text, &f) == nil && f.Reason != "" && w.finalPhase == "" {
		w.finalPhase, w.progress.Disrupted = corev1.PodFailed, f.Disrupted
		w.progress.Cause = lifecycle.Cause{Reason: f.Reason, Message: f.Message}
	}
	return !errors.Is(err, fs.ErrNotExist)
}

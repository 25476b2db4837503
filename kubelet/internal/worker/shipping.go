package worker

import (
	"errors"
	"os"
	"path/filepath"

	"berth.io/berth/kubelet/internal/cri"
	"berth.io/berth/kubelet/internal/lifecycle"
	"berth.io/berth/kubelet/internal/logs"
)

// Logs returns the directory of the pod's logs.
func (w *Worker) Logs() logs.Dir { return logs.Dir(w.logDir()) }

func (w *Worker) publishLogs(container string, running bool) error {
	if w.node.ShippedLogs == "" {
		return nil
	}
	return w.Logs().Publish(w.node.ShippedLogs, &w.pod.ObjectMeta, container, running)
}

// linkLogs publishes the log of each run that is new to this worker or has moved, whichever kubelet started it.
func (w *Worker) linkLogs(state lifecycle.State) {
	if w.node.ShippedLogs == "" {
		return
	}
	linked := map[string]string{}
	for run := range state.All() {
		_, gone := os.Stat(filepath.Join(w.logDir(), run.Container))
		if gone == nil && w.linked[run.ID] != w.Logs().Holding(run.Container) {
			err := w.publishLogs(run.Container, state.Last(run.Container).Stage != lifecycle.Exited)
			w.warnUnshipped(errors.Join(err, w.Logs().Link(&w.pod.ObjectMeta, cri.LogFile(run.Container, run.Attempt), run.ID)))
		}
		linked[run.ID] = w.Logs().Holding(run.Container)
	}
	w.linked = linked
}

// warnUnshipped lets the pod go on, with its logs in the kubelet's directory.
func (w *Worker) warnUnshipped(err error) {
	if err != nil {
		w.warn("FailedLogPublish", "log shippers may miss the pod's logs: "+err.Error())
	}
}

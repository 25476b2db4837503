package worker

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	runtimeapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"berth.io/berth/kubelet/internal/cri"
	"berth.io/berth/kubelet/internal/lifecycle"
	"berth.io/berth/kubelet/internal/logs"
	"berth.io/berth/kubelet/internal/podnet"
)

// Kubernetes' limits on a termination message, and on the log that stands in for one.
const (
	maxMessageBytes = 4096
	maxTailBytes    = 2048
	maxTailLines    = 80
)

// LogRoot holds a directory for each pod, named by its UID. It lies outside the
// pods' own directories, which go as soon as they end.
func (n *Node) LogRoot() string { return filepath.Join(n.Dir, "pod-logs") }

func (w *Worker) logDir() string { return filepath.Join(w.node.LogRoot(), string(w.uid)) }

func (w *Worker) logFile(container string, attempt uint32) string {
	return filepath.Join(w.logDir(), cri.LogFile(container, attempt))
}

// hasLogs reports whether one of the pod's containers has ever been started, which a stored status may not say.
func (w *Worker) hasLogs() bool {
	for c := range lifecycle.Containers(w.pod) {
		if files, _ := os.ReadDir(filepath.Dir(w.logFile(c.Name, 0))); len(files) > 0 {
			return true
		}
	}
	return false
}

func (w *Worker) messageFile(container string, attempt uint32) string {
	return filepath.Join(w.node.Volumes.PodDir(w.uid), "containers", container, strconv.Itoa(int(attempt)))
}

func (n *Node) podFile(uid types.UID) string { return filepath.Join(n.Volumes.PodDir(uid), "pod.json") }

// savePod needs no sync: the file matters only while containers run.
func (w *Worker) savePod() error {
	data, err := json.Marshal(w.pod)
	if err != nil {
		return err
	}
	path := w.node.podFile(w.uid)
	if err := errors.Join(os.MkdirAll(w.logDir(), 0o700), os.WriteFile(path+".new", data, 0o600)); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

// savePodAgain replaces the file of a pod that has a sandbox, if that is damaged or lost.
func (w *Worker) savePodAgain() {
	if _, sound := w.node.SavedPod(w.uid); sound {
		return
	}
	if err := w.savePod(); err != nil {
		w.node.Log.Warn("cannot write a pod's lost or damaged pod.json again", "pod", w.pod.Name, "error", err)
	}
}

// SavedPod returns the pod as it was when its sandbox was made, so that one
// which no source knows any more still gets its hooks and grace period.
func (n *Node) SavedPod(uid types.UID) (*corev1.Pod, bool) {
	data, err := os.ReadFile(n.podFile(uid))
	pod := new(corev1.Pod)
	return pod, err == nil && json.Unmarshal(data, pod) == nil && pod.UID == uid
}

// containerFiles writes the hosts file and an empty termination message, and
// returns their mounts.
func (w *Worker) containerFiles(pod *corev1.Pod, c *corev1.Container, attempt uint32) ([]*runtimeapi.Mount, error) {
	hosts, message := filepath.Join(w.node.Volumes.PodDir(w.uid), "etc-hosts"), w.messageFile(c.Name, attempt)
	content, err := w.node.Names.Hosts(pod, podnet.HostFiles())
	if err != nil {
		return nil, err
	}
	w.warnUnshipped(w.publishLogs(c.Name, false))
	err = errors.Join(
		os.MkdirAll(filepath.Dir(w.logFile(c.Name, attempt)), 0o700),
		os.MkdirAll(filepath.Dir(message), 0o700),
		writeIfChanged(hosts, content, 0o644),
		writeIfChanged(message, nil, 0o666),
	)
	readOnly := c.SecurityContext != nil && c.SecurityContext.ReadOnlyRootFilesystem != nil && *c.SecurityContext.ReadOnlyRootFilesystem
	mounts := []*runtimeapi.Mount{{ContainerPath: "/etc/hosts", HostPath: hosts, Readonly: readOnly, SelinuxRelabel: true}}
	if c.TerminationMessagePath != "" {
		mounts = append(mounts, &runtimeapi.Mount{ContainerPath: filepath.Join("/", c.TerminationMessagePath), HostPath: message, SelinuxRelabel: true})
	}
	return mounts, err
}

// writeIfChanged spares running containers, which share the file, an empty moment.
func writeIfChanged(path string, data []byte, mode fs.FileMode) error {
	if old, err := readAtMost(path, len(data)+1); err == nil && bytes.Equal(old, data) {
		return nil
	}
	return errors.Join(os.WriteFile(path, data, mode), os.Chmod(path, mode))
}

func readAtMost(path string, limit int) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, int64(limit)))
}

// terminationMessage returns what an exited run left to be said of it.
func (w *Worker) terminationMessage(ctx context.Context, run *lifecycle.Run) string {
	message, _ := readAtMost(w.messageFile(run.Container, run.Attempt), maxMessageBytes) // Most leave none.
	c := lifecycle.Container(w.pod, run.Container)
	if len(message) == 0 && run.ExitCode != 0 && c != nil && c.TerminationMessagePolicy == corev1.TerminationMessageFallbackToLogsOnError {
		var tail bytes.Buffer
		options := logs.Options{TailLines: new(int64(maxTailLines)), LimitBytes: new(int64(maxLogBytes))}
		_ = logs.Read(ctx, w.logFile(run.Container, run.Attempt), options, nil, &tail, &tail) // A run that never started has no log.
		message = tail.Bytes()[max(0, tail.Len()-maxTailBytes):]
	}
	if len(message) == 0 {
		return run.Message
	}
	return string(message)
}

// forgetRun removes a run, and leaves its log for the next that has its number.
func (w *Worker) forgetRun(ctx context.Context, run *lifecycle.Run) error {
	if err := w.node.Runtime.RemoveContainer(ctx, run.ID); err != nil {
		return err
	}
	return os.RemoveAll(w.interruptionFile(run.ID))
}

func (w *Worker) removeRun(ctx context.Context, run *lifecycle.Run) error {
	if err := w.forgetRun(ctx, run); err != nil {
		return err
	}
	w.warnUnshipped(w.Logs().Unlink(cri.LogFile(run.Container, run.Attempt)))
	return errors.Join(logs.Remove(w.logFile(run.Container, run.Attempt)), os.RemoveAll(w.messageFile(run.Container, run.Attempt)))
}

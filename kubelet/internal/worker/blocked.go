package worker

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"berth.io/berth/internal/host/teardown"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/lifecycle"
)

const (
	// killTimeout is how long a container gets to die of SIGKILL before berth looks at why it has not.
	killTimeout = 2 * time.Second
	// stuckTimeout is how long berth goes on trying before it says so, and turns to the pod's other containers.
	stuckTimeout = 6 * time.Second
	// freezeTimeout is how long another pod may keep a shared claim frozen, as its backup hook does.
	freezeTimeout = 30 * time.Second
)

// errStuck means that a container has been killed, and its processes wait in the kernel.
var errStuck = errors.New("cannot be killed")

// Blockage is what keeps a pod from stopping, or from letting go of its volumes and devices.
type Blockage struct {
	lifecycle.Cause
	Since time.Time
	// killed says that every container has had its grace period, and SIGKILL.
	killed bool
}

// Halted says whether the pod's containers have all ended.
func (b *Blockage) Halted() bool { return b != nil && b.Reason != podspec.ReasonFailedKill }

// Busy says whether only a mount that is in use is in the way. A driver's error arrives as text.
func (b *Blockage) Busy() bool {
	return b.Halted() && strings.Contains(b.Message, syscall.EBUSY.Error())
}

// Blockage returns nil unless the pod's last step was a teardown that failed.
func (w *Worker) Blockage() *Blockage { return w.blockage.Load() }

// noteBlockage is given the outcome of each step.
func (w *Worker) noteBlockage(err error) {
	last := w.blockage.Load()
	if err != nil && podspec.BlocksTeardown(causeOf(err).Reason) {
		now := &Blockage{causeOf(err), time.Now(), errors.Is(err, errStuck)}
		if now.killed && w.failingSince.IsZero() { // It has failed for long enough to say so.
			w.failingSince = now.Since.Add(-stuckTimeout)
		}
		if last != nil && last.Reason == now.Reason {
			now.Since = last.Since
		}
		w.blockage.Store(now)
		return
	}
	if w.blockage.Store(nil); last != nil && podspec.BlocksTeardown(w.lastFailure.Reason) {
		w.note(podspec.ReasonUnblocked, "what held up the pod's teardown has passed")
	}
}

// stopContainer is the runtime's, but frees a container that SIGKILL does not end, or fails with errStuck.
func (w *Worker) stopContainer(ctx context.Context, run *lifecycle.Run, grace time.Duration) error {
	if last := w.Blockage(); last != nil && last.killed && w.progress.Stopping {
		grace = 0
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	done := make(chan error, 1)
	go func() { done <- w.node.Runtime.StopContainer(ctx, run.ID, grace) }()
	killed := time.Now().Add(grace + time.Second) // The runtime counts in whole seconds.
	for pause := grace + killTimeout; ; pause = killTimeout {
		select {
		case err := <-done:
			return err
		case <-time.After(pause):
		}
		if stuck := w.free(ctx, run); stuck != "" && time.Since(killed) > stuckTimeout {
			return fmt.Errorf("it %w: %s waits in the kernel, on a disk, a server or a frozen filesystem that is not the pod's own", errStuck, stuck)
		}
	}
}

// free names the run's processes that wait in the kernel, unless it has just done something for them.
func (w *Worker) free(ctx context.Context, run *lifecycle.Run) string {
	kubeletDir, err := filepath.EvalSymlinks(w.node.Dir)
	if err != nil {
		return ""
	}
	container := teardown.Container{
		ID: run.ID, PID: w.node.Runtime.ContainerPID(ctx, run.ID), KubeletDir: kubeletDir, PodDir: filepath.Join(kubeletDir, "pods", string(w.uid)),
	}
	blockage := w.Blockage()
	stuck, err := container.Free(w.node.Hurried.Load() || blockage != nil && time.Since(blockage.Since) > freezeTimeout)
	if err != nil {
		w.node.Log.Warn("cannot free a container that does not end", "pod", w.pod.Namespace+"/"+w.pod.Name, "container", run.Container, "error", err)
	}
	if len(stuck.Freed) > 0 {
		w.warn("ForcedStop", fmt.Sprintf("container %s did not end when it was killed, so berth %s", run.Container, strings.Join(stuck.Freed, " and ")))
		return ""
	}
	return stuck.Processes
}

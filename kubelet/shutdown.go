package kubelet

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/worker"
)

const (
	// stopMargin is how long pods get to stop and unmount, beyond their grace period.
	stopMargin = time.Minute
	// busyTimeout is how long a stop waits for a process to leave a volume, and again after detaching that.
	busyTimeout = 5 * time.Second
)

// Hurry makes the stop that Options.StopPodsOnExit asks for, now or later, kill the
// pods without their grace periods, and wait for no process that uses their volumes.
func (k *Kubelet) Hurry() { k.node.Hurried.Store(true) }

// stopPods suspends every pod: the critical ones last, since they may be the drivers of the others' volumes.
func (k *Kubelet) stopPods() error {
	// The stop may have come before the first clean-up.
	if err := k.findOrphans(k.life); err != nil {
		k.options.Logger.Warn("cannot look for the remains of old pods", "error", err)
	}
	k.start()
	forced := map[*worker.Worker]*worker.Blockage{}
	k.suspend(func(pod *corev1.Pod) bool { return !podspec.Critical(pod) }, forced)
	k.suspend(podspec.Critical, forced)
	stuck := k.snapshot()
	if len(stuck) > 0 {
		k.end()
	}
	k.working.Wait()
	var failures error
	for _, w := range stuck {
		delete(forced, w)
		failures = errors.Join(failures, k.abandon(w))
	}
	for w, blockage := range forced {
		failures = errors.Join(failures, fmt.Errorf("the volumes of pod %s were detached while in use: %s", nameOf(w), blockage.Message))
	}
	return failures
}

// abandon says why a pod did not stop. If its containers did, it leaves nothing mounted.
func (k *Kubelet) abandon(w *worker.Worker) error {
	blockage, err := w.Blockage(), fmt.Errorf("pod %s could not be stopped and unmounted", nameOf(w))
	if blockage != nil {
		err = fmt.Errorf("%w: %s", err, blockage.Message)
	}
	if blockage.Halted() {
		err = errors.Join(err, k.node.Volumes.Abandon(context.WithoutCancel(k.life), w.UID()))
	}
	return err
}

func nameOf(w *worker.Worker) string { return w.Pod().Namespace + "/" + w.Pod().Name }

// suspend gives up on the chosen pods that outlast the longest of their grace periods
// by stopMargin. It adds to forced those whose volumes it had to detach.
func (k *Kubelet) suspend(chosen func(*corev1.Pod) bool, forced map[*worker.Worker]*worker.Blockage) {
	k.endOrphans(chosen, (*worker.Worker).Suspend)
	var longest time.Duration
	for _, w := range k.snapshot() {
		if chosen(w.Pod()) {
			w.Suspend()
			longest = max(longest, worker.GracePeriod(w.Pod()))
		}
	}
	// Those that are left say how it went.
	_ = wait.PollUntilContextTimeout(k.life, 10*time.Millisecond, longest+stopMargin, true, func(ctx context.Context) (bool, error) {
		settled := true
		for _, w := range k.snapshot() {
			if chosen(w.Pod()) && k.escalate(ctx, w, forced) {
				settled = false
			}
		}
		return settled, nil
	})
}

// escalate does what is due for a pod that has yet to stop, and reports whether it is still worth waiting for.
func (k *Kubelet) escalate(ctx context.Context, w *worker.Worker, forced map[*worker.Worker]*worker.Blockage) bool {
	hurried := k.node.Hurried.Load()
	if pod := *w.Pod(); hurried && worker.GracePeriod(&pod) > 0 {
		pod.DeletionGracePeriodSeconds = new(int64(0))
		w.Update(&pod)
	}
	blockage := w.Blockage()
	if !blockage.Busy() || !hurried && time.Since(blockage.Since) < busyTimeout {
		return true
	}
	// Each new obstacle earns a try, since a claim is mounted in two places.
	if last := forced[w]; last == nil || last.Message != blockage.Message {
		forced[w] = &worker.Blockage{Cause: blockage.Cause, Since: time.Now()}
		if err := k.node.Volumes.DetachBusy(ctx, w.UID()); err != nil {
			k.options.Logger.Warn("cannot detach a pod's volumes", "pod", nameOf(w), "error", err)
		}
		w.Wake()
	}
	return time.Since(forced[w].Since) < busyTimeout
}

package kubelet

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/wait"

	"berth.io/berth/internal/podspec"
	"berth.io/berth/kubelet/internal/worker"
)

// stopMargin is how long pods get to stop and unmount, beyond their grace period.
const stopMargin = time.Minute

// stopPods suspends every pod: the critical ones last, since they may be the drivers of the others' volumes.
func (k *Kubelet) stopPods() error {
	// The stop may have come before the first clean-up.
	if err := k.findStrays(k.life); err != nil {
		k.options.Logger.Warn("cannot look for the remains of old pods", "error", err)
	}
	k.start()
	k.suspend(func(pod *corev1.Pod) bool { return !podspec.Critical(pod) })
	k.suspend(podspec.Critical)
	var stuck []string
	for _, w := range k.snapshot() {
		stuck = append(stuck, w.Pod().Namespace+"/"+w.Pod().Name)
	}
	if len(stuck) > 0 {
		k.end()
	}
	k.working.Wait()
	if len(stuck) == 0 {
		return nil
	}
	return fmt.Errorf("these pods could not be stopped and unmounted: %s", strings.Join(stuck, ", "))
}

// suspend gives up on the chosen pods that outlast the longest of their grace periods by stopMargin.
func (k *Kubelet) suspend(chosen func(*corev1.Pod) bool) {
	k.endStrays(chosen, (*worker.Worker).Suspend)
	var longest time.Duration
	for _, w := range k.snapshot() {
		if chosen(w.Pod()) {
			w.Suspend()
			longest = max(longest, worker.GracePeriod(w.Pod()))
		}
	}
	// Those that are left say how it went.
	_ = wait.PollUntilContextTimeout(k.life, 10*time.Millisecond, longest+stopMargin, true, func(context.Context) (bool, error) {
		return !slices.ContainsFunc(k.snapshot(), func(w *worker.Worker) bool { return chosen(w.Pod()) }), nil
	})
}

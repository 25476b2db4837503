package worker

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/devices"
	"berth.io/berth/kubelet/internal/lifecycle"
)

// refusal is a reasonedError that ends the pod.
type refusal struct{ error }

func (r refusal) Unwrap() error { return r.error }

// Refuse returns the error with which admission ends a pod as Failed.
func Refuse(reason string, why error) error { return refusal{reasonedError{reason, why}} }

// Postpone returns the error with which admission makes a pod wait.
func Postpone(reason string, why error) error { return reasonedError{reason, why} }

// TurnAway is for a pod whose copies the node would refuse too. It ends the pod as Failed,
// unless that has run here, or its controller would then make copies without end. Those wait.
func (w *Worker) TurnAway(reason string, why error) error {
	if w.Ran() || podspec.ReplacedWithoutLimit(w.Pod()) {
		return Postpone(reason, why)
	}
	return Refuse(reason, why)
}

// Inherit says, before Run, that the runtime has the pod from an earlier kubelet.
func (w *Worker) Inherit() { w.inherited = true }

// Ran reports whether the pod ran under an earlier kubelet. Such a pod is never refused.
func (w *Worker) Ran() bool { return w.inherited }

func hasRun(pod *corev1.Pod) bool {
	return slices.ContainsFunc(podspec.ContainerStatuses(pod), func(s corev1.ContainerStatus) bool { return s.ContainerID != "" })
}

// Admitted reports whether the pod's requests count against the node.
func (w *Worker) Admitted() bool { return (w.inherited || w.admitted.Load()) && !w.Released() }

// Leaving reports whether the pod has ended or is stopping for good.
func (w *Worker) Leaving() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.goal == remove || w.finishing.Load() || podspec.Ended(w.spec)
}

// Vanished reports whether the pod is being removed, and went with no notice of deletion.
func (w *Worker) Vanished() bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.goal == remove && w.spec.DeletionTimestamp == nil
}

// prepare admits the pod, gets it its devices and volumes, and refreshes their files.
func (w *Worker) prepare(ctx context.Context, state lifecycle.State) error {
	err := w.allocate(ctx, state)
	if err == nil {
		err = w.setUpVolumes(ctx)
	}
	if err == nil {
		err = w.confine(ctx)
	}
	if _, running := state.Sandbox(); running && err == nil {
		w.savePodAgain()
	}
	w.progress.Cause = lifecycle.Cause{}
	if err != nil && ctx.Err() == nil {
		w.progress.Cause = causeOf(err)
	}
	return err
}

// unprepared ends a pod that was refused, and reports why any other waits.
func (w *Worker) unprepared(ctx context.Context, state lifecycle.State, err error) error {
	if _, final := errors.AsType[refusal](err); !final {
		return errors.Join(err, w.report(ctx, state))
	}
	cause := causeOf(err)
	w.warn(cause.Reason, cause.Message)
	return w.finish(ctx, corev1.PodFailed, cause)
}

func (w *Worker) allocate(ctx context.Context, state lifecycle.State) (err error) {
	if w.allocated {
		return nil
	}
	if err := w.admit(state); err != nil {
		return err
	}
	// Containers that are running already stay where they are.
	if _, adopted := state.Sandbox(); !adopted && w.node.Cgroups.Wants(w.pod) {
		err = w.pin(ctx)
	} else if err = w.allocateDevices(ctx); err == nil {
		err = w.prepareClaims(ctx)
	}
	w.allocated = err == nil
	return err
}

func (w *Worker) admit(state lifecycle.State) error {
	w.node.admitting.Lock()
	defer w.node.admitting.Unlock()
	if _, adopted := state.Sandbox(); !adopted && !w.admitted.Load() {
		if refused := w.unsupported(nil); len(refused) > 0 {
			return w.TurnAway("UnsupportedField", refused.ToAggregate())
		}
		if err := w.node.Admit(w); err != nil {
			return err
		}
	}
	w.admitted.Store(true)
	return nil
}

func (w *Worker) allocateDevices(ctx context.Context) error {
	near := devices.Near{Nodes: w.node.Cgroups.Nodes(w.uid), Only: w.node.Cgroups.Strict()}
	return because("WaitingForDevices", w.node.Devices.Allocate(ctx, w.pod, near))
}

func (w *Worker) prepareClaims(ctx context.Context) error {
	// Only the pod as it was given has the names of the claims that templates made.
	return because("FailedPrepareDynamicResources", w.node.Claims.Prepare(ctx, w.Pod()))
}

func (w *Worker) setUpVolumes(ctx context.Context) error {
	err := w.node.Volumes.SetUp(ctx, w.pod)
	// A slow driver must not keep the worker from its containers.
	pod := w.Pod()
	w.watchers.Go(func() { w.node.Volumes.Refresh(w.life, pod) })
	return because("FailedMount", err)
}

// confine comes after the pod's directory is made, by which a later kubelet finds a cgroup to remove.
func (w *Worker) confine(ctx context.Context) error {
	if w.confined != nil && *w.confined == w.pod.Generation {
		return nil
	}
	if err := w.node.Cgroups.Confine(ctx, w.pod); err != nil {
		return because("FailedToCreatePodContainer", err)
	}
	w.confined = new(w.pod.Generation)
	return nil
}

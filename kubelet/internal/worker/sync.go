package worker

import (
	"context"
	"errors"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/cri"
	"berth.io/berth/kubelet/internal/lifecycle"
	"berth.io/berth/kubelet/internal/podnet"
)

// keptRuns is how many runs of a container stay, for its status and logs.
const keptRuns = 2

// sync follows lifecycle's plans until one changes nothing.
func (w *Worker) sync(ctx context.Context) error {
	for prepared := false; ; {
		state, err := w.observe(ctx)
		if err != nil {
			return err
		}
		w.linkLogs(state)
		w.reportExits(ctx, state)
		if phase, cause := w.ending(state); phase != "" {
			return w.finish(ctx, phase, cause)
		}
		plan := lifecycle.Next(w.pod, state)
		if plan.Outcome != "" {
			return w.finish(ctx, plan.Outcome, lifecycle.Cause{})
		}
		if !prepared && len(plan.Stop) == 0 {
			if err := w.prepare(ctx, state); err != nil {
				return w.unprepared(ctx, state, err)
			}
			prepared = true
		}
		changed, err := w.follow(ctx, plan, state)
		if !changed {
			return errors.Join(err, w.prune(ctx, state), w.report(ctx, state))
		}
	}
}

// ending returns the phase of a pod that has come to its end, or must.
func (w *Worker) ending(state lifecycle.State) (corev1.PodPhase, lifecycle.Cause) {
	if podspec.Ended(w.pod) {
		return w.pod.Status.Phase, lifecycle.Cause{}
	}
	if w.finalPhase != "" {
		return w.finalPhase, w.progress.Cause
	}
	if outcome := lifecycle.Outcome(w.pod, state); outcome != "" {
		return outcome, lifecycle.Cause{}
	}
	if w.pod.Spec.RestartPolicy == corev1.RestartPolicyNever && len(state.Runs) == 0 && (hasRun(w.pod) || w.hasLogs()) {
		return corev1.PodFailed, lifecycle.Cause{Reason: "ContainerStatusUnknown", Message: "the container runtime has lost the pod's containers, and its restartPolicy is Never"}
	}
	if e := w.eviction.Load(); e != nil {
		w.progress.Disrupted = e.Disruption
		return corev1.PodFailed, lifecycle.Cause{Reason: podspec.ReasonEvicted, Message: e.Message}
	}
	if seconds, start := w.pod.Spec.ActiveDeadlineSeconds, w.pod.Status.StartTime; seconds != nil && start != nil {
		deadline := start.Add(duration(*seconds))
		if !time.Now().Before(deadline) {
			return corev1.PodFailed, lifecycle.Cause{Reason: "DeadlineExceeded", Message: "the pod was active for longer than activeDeadlineSeconds"}
		}
		w.retryAt(deadline)
	}
	return "", lifecycle.Cause{}
}

// follow carries out a plan, and reports whether the runtime's state changed.
func (w *Worker) follow(ctx context.Context, plan lifecycle.Plan, state lifecycle.State) (changed bool, err error) {
	switch {
	case len(plan.Stop) > 0:
		_ = w.report(ctx, state) // A stop can take the whole grace period, and must not wait for the cluster.
		err = w.stopRuns(ctx, plan.Stop)
		return err == nil, err
	case plan.NewSandbox:
		err = because("FailedCreatePodSandBox", w.newSandbox(ctx, state))
		if err != nil && ctx.Err() == nil {
			w.progress.Cause = causeOf(err)
		}
		return err == nil, err
	}
	for _, c := range plan.Start {
		started, failure := w.start(ctx, c, state)
		changed, err = changed || started, errors.Join(err, failure)
	}
	return changed, err
}

func (w *Worker) newSandbox(ctx context.Context, state lifecycle.State) error {
	if err := w.stopSandboxes(ctx, state); err != nil {
		return err
	}
	attempt := uint32(0)
	if len(state.Sandboxes) > 0 {
		attempt = state.Sandboxes[0].Attempt + 1
	}
	spec, err := w.sandboxSpec(attempt)
	if err != nil {
		return err
	}
	if spec.Handler, err = w.runtimeHandler(ctx); err != nil {
		return err
	}
	if err := w.savePod(); err != nil {
		return err
	}
	if err := w.node.Runtime.RunSandbox(ctx, spec); err != nil {
		return err
	}
	if w.node.NeedsClusterDNS && len(w.node.Names.Servers) == 0 && podspec.WantsClusterDNS(w.pod) {
		w.warn("MissingClusterDNS", fmt.Sprintf(
			"the pod's dnsPolicy is %s, and the node has no --cluster-dns, so it gets the machine's resolvers, which know no Service", w.pod.Spec.DNSPolicy))
	}
	return nil
}

// runtimeHandler returns that of the pod's RuntimeClass, or "" for the runtime's default.
func (w *Worker) runtimeHandler(ctx context.Context) (string, error) {
	name := ptr.Deref(w.pod.Spec.RuntimeClassName, "")
	if name == "" {
		return "", nil
	}
	classes, known := w.node.Cluster.(RuntimeClasses)
	if !known {
		return "", fmt.Errorf("spec.runtimeClassName is %s, and the node's cluster has no RuntimeClasses", name)
	}
	class, err := classes.RuntimeClass(ctx, name)
	if err != nil {
		return "", fmt.Errorf("read RuntimeClass %s: %w", name, err)
	}
	return class.Handler, nil
}

func (w *Worker) sandboxSpec(attempt uint32) (cri.SandboxSpec, error) {
	dns, err := w.node.Names.DNS(w.pod, podnet.HostFiles())
	return cri.SandboxSpec{Pod: w.pod, Attempt: attempt, Hostname: w.node.Names.Hostname(w.pod), DNS: dns, LogDir: w.logDir(), Cgroup: w.node.Cgroups.Parent(w.pod)}, err
}

// prune removes the runs that no status shows, and the sandboxes left empty.
func (w *Worker) prune(ctx context.Context, state lifecycle.State) (err error) {
	used := map[string]bool{}
	for _, runs := range state.Runs {
		for i, run := range runs {
			if i < keptRuns || run.Stage != lifecycle.Exited {
				used[run.SandboxID] = true
			} else {
				err = errors.Join(err, w.removeRun(ctx, run))
			}
		}
	}
	for i, sandbox := range state.Sandboxes {
		if i > 0 && !sandbox.Ready && !used[sandbox.ID] {
			err = errors.Join(err, w.node.Runtime.RemoveSandbox(ctx, sandbox.ID))
		}
	}
	return err
}

package lifecycle_test

import (
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/kubelet/internal/lifecycle"
)

func interrupted(r run) run { r.Interrupted = true; return r }

func TestARunThatWasToldToStopIsNoSuccess(t *testing.T) {
	for _, c := range []struct {
		name    string
		pod     *corev1.Pod
		state   lifecycle.State
		outcome corev1.PodPhase
		start   string
	}{
		{"Never", podOf(never, "app"), stateOf(interrupted(exited("app", 0))), corev1.PodFailed, ""},
		{"OnFailure", podOf(onFailure, "app"), stateOf(interrupted(exited("app", 0))), "", "app"},
		{"an init container, Never", podOf(never, "init app"), stateOf(interrupted(exited("init", 0))), corev1.PodFailed, ""},
		{"an init container, Always", podOf(always, "init app"), stateOf(interrupted(exited("init", 0))), "", "init"},
		{"a sidecar", podOf(never, "side app"), stateOf(interrupted(exited("side", 0)), exited("app", 0)), corev1.PodSucceeded, ""},
	} {
		plan, start := lifecycle.Next(c.pod, c.state), ""
		for _, container := range plan.Start {
			start += container.Name
		}
		if plan.Outcome != c.outcome || start != c.start {
			t.Errorf("%s: the outcome is %q and %q starts, want %q and %q", c.name, plan.Outcome, start, c.outcome, c.start)
		}
	}
}

func TestAStopThatWasBegunIsFinished(t *testing.T) {
	if plan := lifecycle.Next(podOf(always, "app"), stateOf(interrupted(ready("app")))); len(plan.Stop) != 1 {
		t.Errorf("the plan is %+v", plan)
	}
}

func TestADeletedPodSucceedsOnlyIfItHadFinished(t *testing.T) {
	pod, stopped := podOf(never, "app"), stateOf(interrupted(exited("app", 0)))
	if phase := lifecycle.Interrupted(pod, stateOf(exited("app", 0))); phase != corev1.PodSucceeded {
		t.Errorf("one that had finished is %s", phase)
	}
	if phase := lifecycle.Interrupted(pod, stopped); phase != corev1.PodFailed {
		t.Errorf("one that was stopped is %s", phase)
	}
	if phase := lifecycle.Interrupted(new(corev1.Pod), stopped); phase != corev1.PodFailed {
		t.Errorf("one whose spec is lost is %s", phase)
	}
	status := lifecycle.Status(pod, stopped, lifecycle.Progress{Phase: corev1.PodFailed}, time.Now())
	if reason := status.ContainerStatuses[0].State.Terminated.Reason; reason != "Interrupted" {
		t.Errorf("its container's reason is %q", reason)
	}
}

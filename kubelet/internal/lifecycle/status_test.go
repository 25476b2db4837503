package lifecycle_test

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/resource"

	"berth.io/berth/kubelet/internal/lifecycle"
)

var noon = time.Date(2026, 1, 2, 12, 0, 0, 0, time.UTC)

type progress = lifecycle.Progress

func condition(status corev1.PodStatus, kind corev1.PodConditionType) corev1.PodCondition {
	return status.Conditions[slices.IndexFunc(status.Conditions, func(c corev1.PodCondition) bool { return c.Type == kind })]
}

// summary gives the phase, the Initialized and Ready conditions, and each container.
func summary(status corev1.PodStatus) string {
	ready := condition(status, corev1.PodReady)
	parts := []string{fmt.Sprintf("%s %s %s/%s", status.Phase, condition(status, corev1.PodInitialized).Status, ready.Status, ready.Reason)}
	for _, cs := range slices.Concat(status.InitContainerStatuses, status.ContainerStatuses) {
		parts = append(parts, containerSummary(cs))
	}
	return strings.Join(parts, "; ")
}

func containerSummary(cs corev1.ContainerStatus) (text string) {
	switch state := cs.State; {
	case state.Waiting != nil:
		text = state.Waiting.Reason
	case state.Running != nil:
		text = "running"
	default:
		text = fmt.Sprint("exit ", state.Terminated.ExitCode)
	}
	if cs.Ready {
		text += " ready"
	}
	if last := cs.LastTerminationState.Terminated; last != nil {
		text += fmt.Sprintf(" after %d, %d restarts", last.ExitCode, cs.RestartCount)
	}
	return text
}

func TestStatusReadsAsInKubernetes(t *testing.T) {
	backOff := map[string]lifecycle.Cause{"app": {Reason: "CrashLoopBackOff"}}
	for _, c := range []struct {
		containers string
		state      lifecycle.State
		progress   progress
		want       string
	}{
		{"app", lifecycle.State{}, progress{}, "Pending True False/ContainersNotReady; ContainerCreating"},
		{"app", stateOf(created("app")), progress{}, "Pending True False/ContainersNotReady; ContainerCreating"},
		{"init app", stateOf(ready("init")), progress{}, "Pending False False/ContainersNotReady; running; PodInitializing"},
		{"init app", stateOf(exited("init", 0), ready("app")), progress{}, "Running True True/; exit 0 ready; running ready"},
		{"side app", stateOf(starting("side"), ready("app")), progress{}, "Running True False/ContainersNotReady; running; running ready"},
		{"app", stateOf(unhealthy(ready("app"))), progress{}, "Running True False/ContainersNotReady; running"},
		{"app", stateOf(ready("app")), progress{Stopping: true}, "Running True False/ContainersNotReady; running"},
		{"app", stateOf(exited("app", 2), ready("app")), progress{}, "Running True True/; running ready after 2, 1 restarts"},
		{"app", stateOf(exited("app", 2), exited("app", 3)), progress{Waiting: backOff}, "Running True False/ContainersNotReady; CrashLoopBackOff after 3, 1 restarts"},
		{"app", stateOf(exited("app", 3)), progress{Waiting: backOff, Phase: corev1.PodFailed}, "Failed True False/PodFailed; exit 3"},
		{"init app", renewed(stateOf(exited("init", 0), exited("app", 137))), progress{}, "Pending True False/ContainersNotReady; PodInitializing after 0, 0 restarts; exit 137"},
		{"side app", renewed(stateOf(exited("side", 137), exited("app", 137))), progress{Stopping: true}, "Running True False/ContainersNotReady; exit 137; exit 137"},
		{"init app", stateOf(exited("init", 1)), progress{Phase: corev1.PodFailed}, "Failed False False/PodFailed; exit 1; PodInitializing"},
		{"app", lost(stateOf(exited("app", 0))), progress{Phase: corev1.PodSucceeded}, "Succeeded True False/PodCompleted; exit 0"},
	} {
		if got := summary(lifecycle.Status(podOf(always, c.containers), c.state, c.progress, noon)); got != c.want {
			t.Errorf("got  %s\nwant %s", got, c.want)
		}
	}
}

func TestEndedPodKeepsItsResultsAndAddress(t *testing.T) {
	pod, done := podOf(never, "init app"), progress{Phase: corev1.PodSucceeded}
	pod.Status = lifecycle.Status(pod, stateOf(exited("init", 0), ready("app")), progress{}, noon)
	pod.Status = lifecycle.Status(pod, lost(stateOf(exited("init", 0), exited("app", 0))), done, noon)
	if got := lifecycle.Status(pod, lifecycle.State{}, done, noon.Add(time.Hour)); !reflect.DeepEqual(got, pod.Status) || got.PodIP != "10.0.0.2" {
		t.Errorf("got  %v\nwant %v", &got, &pod.Status)
	}
}

func TestReadinessGateHoldsThePodUntilItsOwnerOpensIt(t *testing.T) {
	pod, state, later := podOf(always, "app"), stateOf(ready("app")), noon.Add(time.Hour)
	pod.Spec.ReadinessGates = []corev1.PodReadinessGate{{ConditionType: "gate"}}
	pod.Status = lifecycle.Status(pod, state, progress{}, noon)
	if got := condition(pod.Status, corev1.PodReady); got.Reason != "ReadinessGatesNotReady" {
		t.Errorf("closed: %v", got)
	}
	pod.Status.Conditions = append(pod.Status.Conditions, corev1.PodCondition{Type: "gate", Status: corev1.ConditionTrue})
	status := lifecycle.Status(pod, state, progress{}, later)
	for kind, since := range map[corev1.PodConditionType]time.Time{corev1.PodReady: later, corev1.ContainersReady: noon, "gate": {}} {
		if got := condition(status, kind); got.Status != corev1.ConditionTrue || !got.LastTransitionTime.Time.Equal(since) {
			t.Errorf("got %v, want True since %s", got, since)
		}
	}
}

func TestQOSClass(t *testing.T) {
	both := corev1.ResourceList{"cpu": resource.MustParse("1"), "memory": resource.MustParse("1Gi")}
	fixed := corev1.ResourceRequirements{Requests: both, Limits: both}
	for _, c := range []struct {
		init, app, whole corev1.ResourceRequirements
		want             corev1.PodQOSClass
	}{
		{want: corev1.PodQOSBestEffort},
		{app: fixed, want: corev1.PodQOSBurstable},
		{init: fixed, app: fixed, want: corev1.PodQOSGuaranteed},
		{whole: fixed, want: corev1.PodQOSGuaranteed},
	} {
		pod := podOf(always, "init app")
		pod.Spec.InitContainers[0].Resources, pod.Spec.Containers[0].Resources, pod.Spec.Resources = c.init, c.app, &c.whole
		if got := lifecycle.Status(pod, lifecycle.State{}, progress{}, noon).QOSClass; got != c.want {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

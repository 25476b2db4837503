package lifecycle_test

import (
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/kubelet/internal/lifecycle"
)

func TestARuleRestartsEveryContainerOnceInTheSameSandbox(t *testing.T) {
	pod := podOf(never, "init side app app2 app3")
	for i := range pod.Spec.Containers {
		pod.Spec.Containers[i].RestartPolicyRules = []corev1.ContainerRestartRule{
			{Action: "Restart", ExitCodes: &corev1.ContainerRestartRuleOnExitCodes{Operator: "In", Values: []int32{7}}},
			{Action: "RestartAllContainers", ExitCodes: &corev1.ContainerRestartRuleOnExitCodes{Operator: "NotIn", Values: []int32{0}}},
		}
	}
	if got := describe(lifecycle.Next(pod, stateOf(exited("init", 0), ready("side"), exited("app", 7), ready("app2"), ready("app3")))); got != "start app" {
		t.Errorf("an earlier rule matches: got %q", got)
	}
	state := stateOf(exited("init", 0), ready("side"), exited("app", 42), ready("app2"), exited("app3", 0))
	for _, want := range []struct{ plan, status, restarting string }{
		{"stop side-0, stop app2-0", "Pending", "True"},
		{"start init", "Pending", "False"},
		{"start side", "Running", "False"},
		{"start app, start app2, start app3", "Running", "False"},
		{"", "Running", "False"},
	} {
		plan, status := lifecycle.Next(pod, state), lifecycle.Status(pod, state, progress{}, noon)
		restarting := condition(status, corev1.AllContainersRestarting).Status
		if describe(plan) != want.plan || string(status.Phase) != want.status || string(restarting) != want.restarting {
			t.Fatalf("got %q, %s and %s; want %v", describe(plan), summary(status), restarting, want)
		}
		for _, r := range plan.Stop {
			r.Stage, r.ExitCode = lifecycle.Exited, 137
		}
		for _, c := range plan.Start {
			next := ready(c.Name)
			if c.Name == "init" {
				next = exited(c.Name, 0)
			}
			next.Round = lifecycle.Round(pod, state)
			add(state, next)
		}
	}
	for _, name := range []string{"app", "app2", "app3"} {
		state.Last(name).Stage = lifecycle.Exited
	}
	if got := describe(lifecycle.Next(pod, state)); got != "Succeeded" {
		t.Errorf("the second round ends with %q", got)
	}
}

func TestANewImageReplacesARunningContainerButNotAFinishedOne(t *testing.T) {
	for _, policy := range []corev1.RestartPolicy{never, onFailure} {
		pod, state := podOf(policy, "app app2"), stateOf(exited("app", 0), ready("app2"))
		pod.Status = lifecycle.Status(pod, state, progress{}, noon)
		pod.Spec.Containers[0].Image, pod.Spec.Containers[1].Image = "new", "new"
		if got := describe(lifecycle.Next(pod, state)); got != "stop app2-0" {
			t.Errorf("%s: got %q", policy, got)
		}
		state.Last("app2").Stage = lifecycle.Exited
		// A status is reported while the image is pulled.
		pod.Status = lifecycle.Status(pod, state, progress{}, noon)
		if got := describe(lifecycle.Next(pod, state)); got != "start app2" {
			t.Errorf("%s: got %q after %s", policy, got, summary(pod.Status))
		}
	}
}

func TestANewImageEndsTheBackOff(t *testing.T) {
	if got := new(lifecycle.BackOff).Longer().After(new(oldImage(exited("app", 1))), "new").String(); got != "0s" {
		t.Errorf("got %s", got)
	}
}

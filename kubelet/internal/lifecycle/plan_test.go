package lifecycle_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/kubelet/internal/lifecycle"
)

const (
	always    = corev1.RestartPolicyAlways
	onFailure = corev1.RestartPolicyOnFailure
	never     = corev1.RestartPolicyNever
)

// podOf takes a container's kind from its name: init…, side… or app….
func podOf(policy corev1.RestartPolicy, names string) *corev1.Pod {
	pod := &corev1.Pod{Spec: corev1.PodSpec{RestartPolicy: policy}}
	for name := range strings.FieldsSeq(names) {
		c := corev1.Container{Name: name}
		if strings.HasPrefix(name, "side") {
			c.RestartPolicy = new(corev1.ContainerRestartPolicyAlways)
		}
		if strings.HasPrefix(name, "app") {
			pod.Spec.Containers = append(pod.Spec.Containers, c)
		} else {
			pod.Spec.InitContainers = append(pod.Spec.InitContainers, c)
		}
	}
	return pod
}

type run = lifecycle.Run

func created(name string) run  { return run{Container: name, Stage: lifecycle.Created} }
func starting(name string) run { return run{Container: name, Stage: lifecycle.Running} }
func ready(name string) run {
	return run{Container: name, Stage: lifecycle.Running, Started: true, Ready: true}
}
func exited(name string, code int32) run {
	return run{Container: name, Stage: lifecycle.Exited, ExitCode: code}
}
func unhealthy(r run) run { r.Unhealthy = true; return r }
func oldImage(r run) run  { r.Image = "old"; return r }

// stateOf puts runs, oldest first, in one ready sandbox.
func stateOf(runs ...run) lifecycle.State {
	s := lifecycle.State{Sandboxes: []lifecycle.Sandbox{{ID: "first", Ready: true, IPs: []string{"10.0.0.2"}}}, Runs: map[string][]*run{}}
	for _, r := range runs {
		add(s, r)
	}
	return s
}

func add(s lifecycle.State, r run) {
	r.Attempt, r.SandboxID = uint32(len(s.Runs[r.Container])), s.Sandboxes[0].ID
	r.ID = fmt.Sprint(r.Container, "-", r.Attempt)
	s.Runs[r.Container] = slices.Insert(s.Runs[r.Container], 0, &r)
}

func lost(s lifecycle.State) lifecycle.State { s.Sandboxes[0].Ready = false; return s }

func renewed(s lifecycle.State) lifecycle.State {
	s.Sandboxes = slices.Insert(s.Sandboxes, 0, lifecycle.Sandbox{ID: fmt.Sprint(len(s.Sandboxes)), Ready: true})
	return s
}

func describe(plan lifecycle.Plan) string {
	steps := strings.Fields(string(plan.Outcome))
	if plan.NewSandbox {
		steps = append(steps, "sandbox")
	}
	for _, r := range plan.Stop {
		steps = append(steps, "stop "+r.ID)
	}
	for _, c := range plan.Start {
		steps = append(steps, "start "+c.Name)
	}
	return strings.Join(steps, ", ")
}

func TestNextStep(t *testing.T) {
	for _, c := range []struct {
		name       string
		policy     corev1.RestartPolicy
		containers string
		state      lifecycle.State
		want       string
	}{
		{"a new pod gets a sandbox", never, "app", lifecycle.State{}, "sandbox"},
		{"apps start together", always, "app app2", stateOf(), "start app, start app2"},
		{"init containers go one at a time", always, "init init2 app", stateOf(), "start init"},
		{"a running init container holds the rest", always, "init init2 app", stateOf(ready("init")), ""},
		{"the next follows a success", always, "init init2 app", stateOf(exited("init", 0)), "start init2"},
		{"failed init, Always", always, "init app", stateOf(exited("init", 1)), "start init"},
		{"failed init, OnFailure", onFailure, "init app", stateOf(exited("init", 1)), "start init"},
		{"failed init, Never", never, "side init app", stateOf(ready("side"), exited("init", 1)), "Failed"},
		{"a sidecar holds the rest until it has started", always, "side app", stateOf(starting("side")), ""},
		{"a started sidecar lets them go", always, "side app", stateOf(ready("side")), "start app"},
		{"a sidecar restarts under Never", never, "side init app", stateOf(exited("side", 0), exited("init", 0), ready("app")), "start side"},
		{"a sidecar restarts beside a later init container", never, "side init app", stateOf(exited("side", 1), ready("init")), "start side"},
		{"sidecars do not decide the outcome", never, "side app", stateOf(exited("side", 1), exited("app", 0)), "Succeeded"},
		{"success, Always", always, "app", stateOf(exited("app", 0)), "start app"},
		{"success, OnFailure", onFailure, "app", stateOf(exited("app", 0)), "Succeeded"},
		{"failure, OnFailure", onFailure, "app app2", stateOf(exited("app", 0), exited("app2", 1)), "start app2"},
		{"failure, Never", never, "app app2", stateOf(exited("app", 1), exited("app2", 0)), "Failed"},
		{"a failure waits for the other apps", never, "app app2", stateOf(exited("app", 1), ready("app2")), ""},
		{"an unhealthy run is stopped", never, "app", stateOf(unhealthy(ready("app"))), "stop app-0"},
		{"and restarted though it exits with 0", onFailure, "app", stateOf(unhealthy(exited("app", 0))), "start app"},
		{"a new image stops the run", never, "app", stateOf(oldImage(ready("app"))), "stop app-0"},
		{"and replaces it under Never", never, "app", stateOf(oldImage(exited("app", 143))), "start app"},
		{"but lets an init container finish", always, "init app", stateOf(oldImage(ready("init"))), ""},
		{"of two live runs the older goes", always, "app", stateOf(ready("app"), ready("app")), "stop app-0"},
		{"a run that never started is tried again", never, "app", stateOf(created("app")), "start app"},
		{"and does not fail a pod that lost its sandbox", never, "app", lost(stateOf(created("app"))), "sandbox"},
		{"a lost sandbox stops its runs", always, "app", lost(stateOf(ready("app"))), "stop app-0"},
		{"and is replaced", always, "app", lost(stateOf(exited("app", 137))), "sandbox"},
		{"but not under Never", never, "init app", lost(stateOf(exited("init", 0))), "Failed"},
		{"where it fails a pod that is still running", never, "app", lost(stateOf(ready("app"))), "Failed"},
		{"a new sandbox runs init containers again", always, "init app", renewed(stateOf(exited("init", 0), exited("app", 137))), "start init"},
		{"but not an app that is done", onFailure, "app app2", renewed(stateOf(exited("app", 0), exited("app2", 137))), "start app2"},
		{"a pruned init run is not repeated", always, "init app", stateOf(exited("app", 1)), "start app"},
	} {
		if got := describe(lifecycle.Next(podOf(c.policy, c.containers), c.state)); got != c.want {
			t.Errorf("%s: got %q, want %q", c.name, got, c.want)
		}
	}
}

func TestContainersOwnRulesOutrankThePodsPolicy(t *testing.T) {
	for operator, want := range map[corev1.ContainerRestartRuleOnExitCodesOperator][2]string{
		"In": {"start app", "Failed"}, "NotIn": {"Failed", "start app"},
	} {
		pod := podOf(always, "app")
		pod.Spec.Containers[0].RestartPolicy = new(corev1.ContainerRestartPolicyNever)
		pod.Spec.Containers[0].RestartPolicyRules = []corev1.ContainerRestartRule{
			{Action: "Restart", ExitCodes: &corev1.ContainerRestartRuleOnExitCodes{Operator: operator, Values: []int32{42}}},
		}
		for i, code := range []int32{42, 1} {
			if got := describe(lifecycle.Next(pod, stateOf(exited("app", code)))); got != want[i] {
				t.Errorf("%s [42], exit %d: got %q, want %q", operator, code, got, want[i])
			}
		}
	}
}

func TestSidecarsStopLastInReverse(t *testing.T) {
	runs := []*run{new(ready("side")), new(ready("app")), new(ready("side3")), new(ready("app2"))}
	var order []string
	for _, group := range lifecycle.StopOrder(podOf(always, "side side2 side3 app app2"), runs) {
		for _, r := range group {
			order = append(order, r.Container)
		}
		order = append(order, "|")
	}
	if got, want := strings.Join(order, " "), "app app2 | side3 | side |"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestNoBackOffWaitsForAClockThatWasSetBack(t *testing.T) {
	b := lifecycle.BackOff{}.Longer()
	for since, want := range map[time.Duration]bool{-time.Hour: false, 0: true, 9 * time.Second: true, 10 * time.Second: false} {
		if got := b.Holds(noon, noon.Add(since)); got != want {
			t.Errorf("%v after the end, it holds: %t", since, got)
		}
	}
}

func TestBackOffDoublesToFiveMinutesAndIsForgottenAfterTen(t *testing.T) {
	var b lifecycle.BackOff
	for _, want := range []time.Duration{0, 10, 20, 40, 80, 160, 300, 300} {
		if got := b.Due(noon).Sub(noon); got != want*time.Second {
			t.Errorf("got %s, want %s", got, want*time.Second)
		}
		b = b.Longer()
	}
	for started, want := range map[time.Time]string{noon.Add(-9 * time.Minute): "5m0s", noon.Add(-10 * time.Minute): "0s", {}: "5m0s"} {
		if got := b.After(&run{StartedAt: started, FinishedAt: noon}, "").String(); got != want {
			t.Errorf("started at %s: got %s, want %s", started, got, want)
		}
	}
}

package lifecycle_test

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/lifecycle"
)

// world is a pod whose containers and sandbox fail at random.
type world struct {
	*testing.T
	random *rand.Rand
	pod    *corev1.Pod
	state  lifecycle.State
	// passed has the init containers that have done their part in this sandbox.
	passed map[string]bool
}

func TestRandomLivesKeepTheRulesAndSettle(t *testing.T) {
	for seed := range uint64(500) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			random, names := rand.New(rand.NewPCG(seed, 0)), "app"
			for i := range random.IntN(6) {
				names += fmt.Sprint(" ", []string{"init", "side", "app"}[random.IntN(3)], i)
			}
			policy := []corev1.RestartPolicy{always, onFailure, never}[random.IntN(3)]
			w := world{t, random, podOf(policy, names), stateOf(), map[string]bool{}}
			for range 40 {
				if w.step() != "" {
					return
				}
				w.disturb()
			}
			w.settle()
		})
	}
}

func (w *world) step() corev1.PodPhase {
	plan := lifecycle.Next(w.pod, w.state)
	for _, r := range plan.Stop {
		r.Stage, r.ExitCode = lifecycle.Exited, 137
	}
	if plan.NewSandbox {
		if slices.ContainsFunc(slices.Collect(w.state.All()), func(r *run) bool { return r.Stage == lifecycle.Running }) {
			w.Fatal("a sandbox was replaced under a live run")
		}
		w.state = renewed(w.state)
		clear(w.passed)
	}
	for _, c := range plan.Start {
		w.checkStart(c)
		add(w.state, starting(c.Name))
	}
	if plan.Outcome != "" && w.pod.Spec.RestartPolicy == always || plan.Outcome == corev1.PodFailed && w.pod.Spec.RestartPolicy != never {
		w.Fatalf("%s under %s", plan.Outcome, w.pod.Spec.RestartPolicy)
	}
	before := w.pod.Status.Phase
	w.pod.Status = lifecycle.Status(w.pod, w.state, progress{Phase: plan.Outcome}, noon)
	if before == corev1.PodRunning && w.pod.Status.Phase == corev1.PodPending && !plan.NewSandbox {
		w.Fatal("the phase went back in one sandbox")
	}
	if again := lifecycle.Status(w.pod, w.state, progress{Phase: plan.Outcome}, noon.Add(time.Hour)); !reflect.DeepEqual(again, w.pod.Status) {
		w.Fatal("the status changed though nothing happened")
	}
	return plan.Outcome
}

func (w *world) checkStart(c *corev1.Container) {
	last := w.state.Last(c.Name)
	if _, ready := w.state.Sandbox(); !ready || last != nil && last.Stage == lifecycle.Running {
		w.Fatalf("%s starts twice, or with no sandbox", c.Name)
	}
	if !podspec.IsSidecar(c) && (w.passed[c.Name] || last != nil && w.pod.Spec.RestartPolicy == never) {
		w.Fatalf("%s runs again", c.Name)
	}
	for _, earlier := range w.pod.Spec.InitContainers {
		if earlier.Name == c.Name {
			break
		}
		if !w.passed[earlier.Name] {
			w.Fatalf("%s starts before %s has passed", c.Name, earlier.Name)
		}
	}
}

func (w *world) disturb() {
	if w.random.IntN(25) == 0 {
		lost(w.state)
	}
	for c := range lifecycle.Containers(w.pod) {
		switch r, dice := w.state.Last(c.Name), w.random.IntN(10); {
		case r == nil || r.Stage != lifecycle.Running:
		case dice == 0:
			r.Stage, r.ExitCode = lifecycle.Exited, 1
		case dice == 1:
			r.Unhealthy = c.Name[0] != 'i'
		case dice == 2:
			r.Stage = lifecycle.Exited
			w.passed[c.Name] = w.passed[c.Name] || c.Name[0] == 'i'
		case dice < 7:
			w.thrive(r)
		}
	}
}

func (w *world) thrive(r *run) {
	r.Started, r.Ready, w.passed[r.Container] = true, true, r.Container[0] != 'a'
	if r.Container[0] == 'i' {
		r.Stage = lifecycle.Exited
	}
}

// settle checks that once the trouble ends, the pod ends or all that should run does.
func (w *world) settle() {
	for range 12 {
		if w.step() != "" {
			return
		}
		for r := range w.state.All() {
			if r.Stage == lifecycle.Running {
				w.thrive(r)
			}
		}
	}
	plan, ready := describe(lifecycle.Next(w.pod, w.state)), condition(w.pod.Status, corev1.PodReady).Status == corev1.ConditionTrue
	if plan != "" || w.pod.Status.Phase != corev1.PodRunning || w.pod.Spec.RestartPolicy == always && !ready {
		w.Fatalf("not settled: %s, and next %q", summary(w.pod.Status), plan)
	}
}

package lifecycle

import (
	"slices"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
)

// Plan is the next step for a pod. At most one of its parts is set, since each
// changes the State from which the following step is decided.
type Plan struct {
	// Outcome is Succeeded or Failed once nothing will start again.
	Outcome corev1.PodPhase
	// Stop lists runs to end.
	Stop []*Run
	// NewSandbox asks for the old sandboxes to be stopped, and a new one made.
	NewSandbox bool
	// Start lists containers to run, in order, subject to back-off.
	Start []*corev1.Container
}

// Next decides what to do for a pod that should run.
func Next(pod *corev1.Pod, s State) Plan {
	if outcome := Outcome(pod, s); outcome != "" {
		return Plan{Outcome: outcome}
	}
	_, sandboxed := s.Sandbox()
	if !sandboxed && pod.Spec.RestartPolicy == corev1.RestartPolicyNever && s.anyRan(slices.Concat(pod.Spec.InitContainers, pod.Spec.Containers)) {
		// A new sandbox would run the init containers a second time.
		return Plan{Outcome: corev1.PodFailed}
	}
	if stop := unwanted(pod, s); len(stop) > 0 {
		return Plan{Stop: stop}
	}
	if !sandboxed {
		return Plan{NewSandbox: true}
	}
	// An ephemeral container runs once, even beside an init container that is stuck.
	plan := Plan{Start: slices.DeleteFunc(ephemeral(pod), func(c *corev1.Container) bool { return s.hasRun(c.Name) })}
	passed := initPassed(pod, s)
	for i := range pod.Spec.InitContainers {
		c := &pod.Spec.InitContainers[i]
		if (i == passed || i < passed && podspec.IsSidecar(c)) && !current(pod, s, c.Name).running() {
			plan.Start = append(plan.Start, c)
		}
	}
	if passed < len(pod.Spec.InitContainers) {
		return plan
	}
	for i := range pod.Spec.Containers {
		c := &pod.Spec.Containers[i]
		if run := s.Last(c.Name); !run.ran() || run.exited() && restarts(pod, s, c, run) {
			plan.Start = append(plan.Start, c)
		}
	}
	return plan
}

// Outcome returns Succeeded or Failed if the pod's containers have come to
// their end, and otherwise "". Sidecars do not count.
func Outcome(pod *corev1.Pod, s State) corev1.PodPhase {
	for i := range pod.Spec.InitContainers {
		c := &pod.Spec.InitContainers[i]
		if run := s.Last(c.Name); !podspec.IsSidecar(c) && run.exited() && !run.succeeded() && !restarts(pod, s, c, run) {
			return corev1.PodFailed
		}
	}
	outcome := corev1.PodSucceeded
	for i := range pod.Spec.Containers {
		c := &pod.Spec.Containers[i]
		run := s.Last(c.Name)
		if !run.exited() || restarts(pod, s, c, run) {
			return ""
		}
		if !run.succeeded() {
			outcome = corev1.PodFailed
		}
	}
	return outcome
}

// Interrupted returns the last phase of a pod that was stopped for good.
func Interrupted(pod *corev1.Pod, s State) corev1.PodPhase {
	unfinished := func(c corev1.Container) bool { return !s.Last(c.Name).succeeded() }
	if len(pod.Spec.Containers) == 0 || slices.ContainsFunc(pod.Spec.Containers, unfinished) {
		return corev1.PodFailed
	}
	return corev1.PodSucceeded
}

func unwanted(pod *corev1.Pod, s State) (stop []*Run) {
	sandbox, _ := s.Sandbox()
	for c := range Containers(pod) {
		// An init container that was told to stop could exit with 0, and pass with its work half done.
		replaceable := podspec.IsSidecar(c) || named(pod.Spec.Containers, c.Name)
		for i, run := range s.Runs[c.Name] {
			if run.running() && (i > 0 || run.SandboxID != sandbox.ID || Superseded(pod, s, run) || run.Unhealthy || run.Interrupted || replaceable && run.Image != c.Image) {
				stop = append(stop, run)
			}
		}
	}
	return stop
}

// initPassed counts the init containers that no longer hold the pod back in its
// newest sandbox and round. A later container having run proves all before it, so
// that neither a crashed sidecar nor a pruned run starts them over.
func initPassed(pod *corev1.Pod, s State) int {
	inits := pod.Spec.InitContainers
	if slices.ContainsFunc(pod.Spec.Containers, func(c corev1.Container) bool { return current(pod, s, c.Name) != nil }) {
		return len(inits)
	}
	for i := range slices.Backward(inits) {
		run := current(pod, s, inits[i].Name)
		switch sidecar := podspec.IsSidecar(&inits[i]); {
		case run == nil:
		case sidecar && run.running() && run.Started, !sidecar && run.succeeded():
			return i + 1
		default:
			return i
		}
	}
	return 0
}

// StopOrder groups runs so that each group ends before the next is told to:
// first all but the sidecars, then the sidecars from last to first.
func StopOrder(pod *corev1.Pod, runs []*Run) [][]*Run {
	rest := slices.Clone(runs)
	var order [][]*Run
	for i := range pod.Spec.InitContainers {
		if c := &pod.Spec.InitContainers[i]; podspec.IsSidecar(c) {
			mine := func(run *Run) bool { return run.Container == c.Name }
			order = append(order, slices.DeleteFunc(slices.Clone(rest), func(run *Run) bool { return !mine(run) }))
			rest = slices.DeleteFunc(rest, mine)
		}
	}
	order = append(order, rest)
	slices.Reverse(order)
	return slices.DeleteFunc(order, func(group []*Run) bool { return len(group) == 0 })
}

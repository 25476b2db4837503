package lifecycle

import (
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
)

// Round counts how often a rule has restarted all of the pod's containers. A new
// run belongs to this round, and the runs of earlier ones no longer count.
func Round(pod *corev1.Pod, s State) (round uint32) {
	for c := range Containers(pod) {
		for _, run := range s.Runs[c.Name] {
			round = max(round, run.Round)
			if run.exited() && action(c, run) == corev1.ContainerRestartRuleActionRestartAllContainers {
				round = max(round, run.Round+1)
			}
		}
	}
	return round
}

// Superseded reports whether a rule has restarted all of the pod's containers since the run was made.
func Superseded(pod *corev1.Pod, s State, run *Run) bool { return run.Round < Round(pod, s) }

// action returns that of the first rule which matches an exited run, or "".
func action(c *corev1.Container, run *Run) corev1.ContainerRestartRuleAction {
	for _, rule := range c.RestartPolicyRules {
		if codes := rule.ExitCodes; codes != nil &&
			slices.Contains(codes.Values, run.ExitCode) == (codes.Operator == corev1.ContainerRestartRuleOnExitCodesOpIn) {
			return rule.Action
		}
	}
	return ""
}

// restarts reports whether an exited run is followed by another. The container's
// rules come first, then its own policy, then the pod's.
func restarts(pod *corev1.Pod, s State, c *corev1.Container, run *Run) bool {
	if Superseded(pod, s, run) || replaced(pod, c, run) || action(c, run) != "" {
		return true
	}
	switch policyOf(pod, c) {
	case corev1.RestartPolicyNever:
		return false
	case corev1.RestartPolicyOnFailure:
		return !run.succeeded() || run.Unhealthy
	default:
		return true
	}
}

func policyOf(pod *corev1.Pod, c *corev1.Container) corev1.RestartPolicy {
	if c.RestartPolicy != nil {
		return corev1.RestartPolicy(*c.RestartPolicy)
	}
	return pod.Spec.RestartPolicy
}

// AlwaysRestarts reports whether a container starts again whatever its exit code, so that nothing depends on that.
func AlwaysRestarts(pod *corev1.Pod, container string) bool {
	c := Container(pod, container)
	return c != nil && (podspec.IsSidecar(c) || named(pod.Spec.Containers, container) && policyOf(pod, c) == corev1.RestartPolicyAlways)
}

// replaced reports whether an app container's run makes way for a new image, as
// it does under any policy. One whose end had been reported by then stays finished.
func replaced(pod *corev1.Pod, c *corev1.Container, run *Run) bool {
	finished := func(last corev1.ContainerStatus) bool {
		return last.State.Terminated != nil && strings.HasSuffix(last.ContainerID, "://"+run.ID)
	}
	return run.Image != c.Image && named(pod.Spec.Containers, c.Name) && !slices.ContainsFunc(pod.Status.ContainerStatuses, finished)
}

func named(containers []corev1.Container, name string) bool {
	return slices.ContainsFunc(containers, func(c corev1.Container) bool { return c.Name == name })
}

const (
	firstBackOff = 10 * time.Second
	maxBackOff   = 5 * time.Minute
	// stableAfter is how long a run must last for its failures to be forgotten.
	stableAfter = 10 * time.Minute
)

// BackOff spaces out the retries of one container's starts or pulls. The zero
// value allows a try at once.
type BackOff struct{ delay time.Duration }

// Due returns when the next try may begin, if the last one ended at end.
func (b BackOff) Due(end time.Time) time.Time { return end.Add(b.delay) }

// Holds says whether the next try must wait. None waits for a clock that has been set back.
func (b BackOff) Holds(end, now time.Time) bool { return !now.Before(end) && now.Before(b.Due(end)) }

// Longer returns the BackOff after one more failure.
func (b BackOff) Longer() BackOff {
	return BackOff{min(max(2*b.delay, firstBackOff), maxBackOff)}
}

// After returns the BackOff that applies once run has exited, if the next has that image.
func (b BackOff) After(run *Run, image string) BackOff {
	if run.Image != image || !run.StartedAt.IsZero() && run.FinishedAt.Sub(run.StartedAt) >= stableAfter {
		return BackOff{}
	}
	return b
}

func (b BackOff) String() string { return b.delay.String() }

package lifecycle

import (
	"cmp"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/model/podspec"
)

// Cause is a reason and message, as a status shows them.
type Cause struct{ Reason, Message string }

// Progress is what the kubelet knows of a pod beyond its State.
type Progress struct {
	// Phase is Succeeded or Failed once the pod has ended and let go of its volumes.
	Phase corev1.PodPhase
	// Cause says why the pod as a whole waits, or failed.
	Cause Cause
	// Waiting says why a container does not start, by its name.
	Waiting map[string]Cause
	// Stopping says that no container will start again.
	Stopping bool
	// Disrupted says that the Cause is the node's, and no fault of the pod.
	Disrupted bool
	// Runtime is the runtime's name, which prefixes container ids.
	Runtime string
	HostIP  string
}

// Status returns the pod's status at now. pod.Status is the last one reported.
func Status(pod *corev1.Pod, s State, p Progress, now time.Time) corev1.PodStatus {
	status := corev1.PodStatus{
		Phase: p.Phase, Reason: p.Cause.Reason, Message: p.Cause.Message,
		StartTime: pod.Status.StartTime, QOSClass: QOSClass(pod),
		HostIP: p.HostIP, PodIPs: podIPs(pod, s, p), ObservedGeneration: pod.Generation,
	}
	if status.StartTime == nil {
		status.StartTime = new(seconds(now))
	}
	if p.HostIP != "" {
		status.HostIPs = []corev1.HostIP{{IP: p.HostIP}}
	}
	if len(status.PodIPs) > 0 {
		status.PodIP = status.PodIPs[0].IP
	}
	for i := range pod.Spec.InitContainers {
		c := &pod.Spec.InitContainers[i]
		cs := containerStatus(pod, c, s, p)
		if !podspec.IsSidecar(c) {
			cs.Ready = cs.State.Terminated != nil && cs.State.Terminated.ExitCode == 0 && cs.State.Terminated.Reason != podspec.ReasonInterrupted
		}
		status.InitContainerStatuses = append(status.InitContainerStatuses, cs)
	}
	phase := corev1.PodRunning
	if slices.ContainsFunc(pod.Spec.InitContainers[initPassed(pod, s):], func(c corev1.Container) bool { return !podspec.IsSidecar(&c) }) {
		phase = corev1.PodPending
	}
	for i := range pod.Spec.Containers {
		c := &pod.Spec.Containers[i]
		if !s.hasRun(c.Name) {
			phase = corev1.PodPending
		}
		status.ContainerStatuses = append(status.ContainerStatuses, containerStatus(pod, c, s, p))
	}
	for _, c := range ephemeral(pod) {
		cs := containerStatus(pod, c, s, p)
		cs.Ready, cs.Started = false, nil
		status.EphemeralContainerStatuses = append(status.EphemeralContainerStatuses, cs)
	}
	status.Phase = cmp.Or(p.Phase, phase)
	status.Conditions = conditions(pod, s, status, now)
	if p.Disrupted {
		disrupted := verdict{true, Cause{corev1.PodReasonTerminationByKubelet, p.Cause.Message}}
		status.Conditions = append(status.Conditions, disrupted.condition(pod, corev1.DisruptionTarget, now))
	}
	return WithOthers(status, pod.Status)
}

// WithOthers returns the kubelet's own status with what others have written in
// the stored one. A stored status that has ended is final.
func WithOthers(own, stored corev1.PodStatus) corev1.PodStatus {
	if stored.Phase == corev1.PodSucceeded || stored.Phase == corev1.PodFailed {
		own.Phase = stored.Phase
	}
	own.ResourceClaimStatuses, own.ExtendedResourceClaimStatus = stored.ResourceClaimStatuses, stored.ExtendedResourceClaimStatus
	others := slices.DeleteFunc(slices.Clone(stored.Conditions), kubelets)
	// DisruptionTarget has several writers, and the first keeps it.
	theirs := func(c corev1.PodCondition) bool { return !kubelets(c) || find(others, c.Type).Type != "" }
	own.Conditions = slices.Concat(slices.DeleteFunc(slices.Clone(own.Conditions), theirs), others)
	return own
}

// podIPs keeps the last addresses of a pod that is ending or has ended.
func podIPs(pod *corev1.Pod, s State, p Progress) (ips []corev1.PodIP) {
	if pod.Spec.HostNetwork && p.HostIP != "" {
		return []corev1.PodIP{{IP: p.HostIP}}
	}
	sandbox, ready := s.Sandbox()
	if !ready && (p.Stopping || p.Phase != "") {
		return pod.Status.PodIPs
	}
	for _, ip := range sandbox.IPs {
		ips = append(ips, corev1.PodIP{IP: ip})
	}
	return ips
}

func containerStatus(pod *corev1.Pod, c *corev1.Container, s State, p Progress) corev1.ContainerStatus {
	status := corev1.ContainerStatus{Name: c.Name, Image: c.Image, Started: new(false)}
	waiting, held := p.Waiting[c.Name]
	if !held {
		waiting.Reason = "ContainerCreating"
		if len(pod.Spec.InitContainers) > 0 {
			waiting.Reason = "PodInitializing"
		}
	}
	status.State.Waiting = &corev1.ContainerStateWaiting{Reason: waiting.Reason, Message: waiting.Message}
	runs := s.Runs[c.Name]
	if len(runs) == 0 {
		// A pod that has ended keeps its results once the runtime has forgotten them.
		for _, last := range podspec.ContainerStatuses(pod) {
			if p.Phase != "" && last.Name == c.Name && last.State.Terminated != nil {
				return last
			}
		}
		return status
	}
	run := runs[0]
	status.ContainerID, status.ImageID, status.RestartCount = p.Runtime+"://"+run.ID, run.ImageID, int32(run.Attempt)
	status.Image = cmp.Or(run.Image, c.Image)
	if len(runs) > 1 && runs[1].exited() {
		status.LastTerminationState = terminated(c, runs[1], p)
	}
	switch {
	case run.exited() && (held || awaitsItsTurn(pod, s, c, run)) && !p.Stopping && p.Phase == "":
		status.LastTerminationState = terminated(c, run, p)
	case run.exited():
		status.State = terminated(c, run, p)
	case run.running():
		status.State = corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: seconds(run.StartedAt)}}
		// A Service knows that a deleted pod is going, and drains it for as long as it is ready. It learns of no other stop but by this.
		withdrawn := (run.Interrupted || p.Stopping) && pod.DeletionTimestamp == nil
		status.Started, status.Ready = new(run.Started), run.Started && run.Ready && !run.Unhealthy && !withdrawn
	}
	return status
}

// awaitsItsTurn reports whether an exited run is no result, since another takes its place.
func awaitsItsTurn(pod *corev1.Pod, s State, c *corev1.Container, run *Run) bool {
	initializesAgain := current(pod, s, c.Name) == nil && named(pod.Spec.InitContainers, c.Name)
	return initializesAgain || replaced(pod, c, run) || Superseded(pod, s, run) && named(pod.Spec.Containers, c.Name)
}

func terminated(c *corev1.Container, run *Run, p Progress) corev1.ContainerState {
	reason := run.Reason
	if run.Interrupted && run.ExitCode == 0 && !podspec.IsSidecar(c) {
		reason = podspec.ReasonInterrupted
	}
	return corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{
		ExitCode: run.ExitCode, Reason: reason, Message: run.Message, ContainerID: p.Runtime + "://" + run.ID,
		StartedAt: seconds(run.StartedAt), FinishedAt: seconds(run.FinishedAt),
	}}
}

// seconds rounds as the API does, so that a stored status equals a fresh one.
func seconds(t time.Time) metav1.Time { return metav1.NewTime(t.Truncate(time.Second)) }

// QOSClass ranks the pod by its requests and limits.
func QOSClass(pod *corev1.Pod) corev1.PodQOSClass {
	var all []corev1.ResourceRequirements
	for c := range Containers(pod) {
		all = append(all, c.Resources)
	}
	if whole := pod.Spec.Resources; whole != nil && len(whole.Requests)+len(whole.Limits) > 0 {
		all = []corev1.ResourceRequirements{*whole}
	}
	asks, guaranteed := false, true
	for _, resources := range all {
		for _, name := range []corev1.ResourceName{corev1.ResourceCPU, corev1.ResourceMemory} {
			request, limit := resources.Requests[name], resources.Limits[name]
			asks = asks || !request.IsZero() || !limit.IsZero()
			guaranteed = guaranteed && !limit.IsZero() && request.Equal(limit)
		}
	}
	switch {
	case guaranteed:
		return corev1.PodQOSGuaranteed
	case asks:
		return corev1.PodQOSBurstable
	default:
		return corev1.PodQOSBestEffort
	}
}

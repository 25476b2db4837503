package lifecycle

import (
	"fmt"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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
	// Runtime is the runtime's name, which prefixes container ids.
	Runtime string
	HostIP  string
}

// Status returns the pod's status at now. pod.Status is the last one reported.
func Status(pod *corev1.Pod, s State, p Progress, now time.Time) corev1.PodStatus {
	status := corev1.PodStatus{
		Phase: p.Phase, Reason: p.Cause.Reason, Message: p.Cause.Message,
		StartTime: pod.Status.StartTime, QOSClass: qosClass(pod),
		HostIP: p.HostIP, HostIPs: []corev1.HostIP{{IP: p.HostIP}},
	}
	if status.StartTime == nil {
		status.StartTime = new(seconds(now))
	}
	sandbox, hasSandbox := s.Sandbox()
	if pod.Spec.HostNetwork {
		sandbox.IPs = []string{p.HostIP}
	}
	for _, ip := range sandbox.IPs {
		status.PodIP = sandbox.IPs[0]
		status.PodIPs = append(status.PodIPs, corev1.PodIP{IP: ip})
	}

	var unready []string
	for i := range pod.Spec.InitContainers {
		c := &pod.Spec.InitContainers[i]
		cs := containerStatus(pod, c, s, p)
		if !IsSidecar(c) {
			cs.Ready = s.Last(c.Name).succeeded()
		} else if !cs.Ready {
			unready = append(unready, c.Name)
		}
		status.InitContainerStatuses = append(status.InitContainerStatuses, cs)
	}
	allRan := true
	for i := range pod.Spec.Containers {
		c := &pod.Spec.Containers[i]
		cs := containerStatus(pod, c, s, p)
		if !cs.Ready {
			unready = append(unready, c.Name)
		}
		allRan = allRan && s.Last(c.Name) != nil
		status.ContainerStatuses = append(status.ContainerStatuses, cs)
	}
	switch {
	case status.Phase != "":
	case allRan:
		status.Phase = corev1.PodRunning
	default:
		status.Phase = corev1.PodPending
	}

	notReady := Cause{"ContainersNotReady", fmt.Sprintf("containers with unready status: [%s]", strings.Join(unready, " "))}
	if status.Phase == corev1.PodSucceeded {
		notReady = Cause{Reason: "PodCompleted"}
	}
	initialized := initPassed(pod, s) == len(pod.Spec.InitContainers)
	status.Conditions = []corev1.PodCondition{
		condition(pod, corev1.PodReadyToStartContainers, hasSandbox, Cause{}, now),
		condition(pod, corev1.PodInitialized, initialized, Cause{Reason: "ContainersNotInitialized"}, now),
		condition(pod, corev1.PodReady, len(unready) == 0, notReady, now),
		condition(pod, corev1.ContainersReady, len(unready) == 0, notReady, now),
		condition(pod, corev1.PodScheduled, true, Cause{}, now),
	}
	return status
}

func condition(pod *corev1.Pod, kind corev1.PodConditionType, holds bool, otherwise Cause, now time.Time) corev1.PodCondition {
	c := corev1.PodCondition{Type: kind, Status: corev1.ConditionTrue, LastTransitionTime: seconds(now)}
	if !holds {
		c.Status, c.Reason, c.Message = corev1.ConditionFalse, otherwise.Reason, otherwise.Message
	}
	for _, old := range pod.Status.Conditions {
		if old.Type == kind && old.Status == c.Status {
			c.LastTransitionTime = old.LastTransitionTime
		}
	}
	return c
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
		return status
	}
	run := runs[0]
	status.ContainerID, status.ImageID, status.RestartCount = p.Runtime+"://"+run.ID, run.ImageID, int32(run.Attempt)
	if run.exited() && held && !p.Stopping {
		status.LastTerminationState = terminated(run, p)
		return status
	}
	if len(runs) > 1 && runs[1].exited() {
		status.LastTerminationState = terminated(runs[1], p)
	}
	if run.exited() {
		status.State = terminated(run, p)
		return status
	}
	status.State = corev1.ContainerState{Running: &corev1.ContainerStateRunning{StartedAt: seconds(run.StartedAt)}}
	status.Started, status.Ready = new(run.Started), run.Started && run.Ready && !p.Stopping
	return status
}

func terminated(run *Run, p Progress) corev1.ContainerState {
	return corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{
		ExitCode: run.ExitCode, Reason: run.Reason, Message: run.Message, ContainerID: p.Runtime + "://" + run.ID,
		StartedAt: seconds(run.StartedAt), FinishedAt: seconds(run.FinishedAt),
	}}
}

// seconds rounds as the API does, so that a stored status equals a fresh one.
func seconds(t time.Time) metav1.Time { return metav1.NewTime(t.Truncate(time.Second)) }

func qosClass(pod *corev1.Pod) corev1.PodQOSClass {
	asks, guaranteed := false, true
	for c := range Containers(pod) {
		for _, name := range []corev1.ResourceName{corev1.ResourceCPU, corev1.ResourceMemory} {
			request, limit := c.Resources.Requests[name], c.Resources.Limits[name]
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

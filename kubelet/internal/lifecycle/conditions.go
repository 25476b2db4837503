package lifecycle

import (
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
)

// conditions returns the kubelet's conditions for status.
func conditions(pod *corev1.Pod, s State, status corev1.PodStatus, now time.Time) []corev1.PodCondition {
	_, hasSandbox := s.Sandbox()
	containers := containersReady(pod, status)
	all := []corev1.PodCondition{
		verdict{holds: hasSandbox}.condition(pod, corev1.PodReadyToStartContainers, now),
		initialized(pod, s, status).condition(pod, corev1.PodInitialized, now),
		gated(pod, containers).condition(pod, corev1.PodReady, now),
		containers.condition(pod, corev1.ContainersReady, now),
		verdict{holds: true}.condition(pod, corev1.PodScheduled, now),
	}
	if Round(pod, s) > 0 {
		all = append(all, restarting(pod, s).condition(pod, corev1.AllContainersRestarting, now))
	}
	return all
}

// kubelets reports whether a condition is one that Status gives.
func kubelets(c corev1.PodCondition) bool {
	return slices.Contains([]corev1.PodConditionType{
		corev1.PodReadyToStartContainers, corev1.PodInitialized, corev1.PodReady, corev1.ContainersReady, corev1.PodScheduled,
		corev1.AllContainersRestarting,
	}, c.Type) || c.Type == corev1.DisruptionTarget && c.Reason == corev1.PodReasonTerminationByKubelet
}

type verdict struct {
	holds bool
	Cause
}

func (v verdict) condition(pod *corev1.Pod, kind corev1.PodConditionType, now time.Time) corev1.PodCondition {
	c := corev1.PodCondition{
		Type: kind, Status: corev1.ConditionFalse, Reason: v.Reason, Message: v.Message,
		LastTransitionTime: seconds(now), ObservedGeneration: pod.Generation,
	}
	if v.holds {
		c.Status = corev1.ConditionTrue
	}
	if old := find(pod.Status.Conditions, kind); old.Status == c.Status {
		c.LastTransitionTime = old.LastTransitionTime
	}
	return c
}

func find(all []corev1.PodCondition, kind corev1.PodConditionType) corev1.PodCondition {
	i := slices.IndexFunc(all, func(c corev1.PodCondition) bool { return c.Type == kind })
	if i < 0 {
		return corev1.PodCondition{}
	}
	return all[i]
}

// initialized stays true once it has been, though a new sandbox runs the init containers again.
func initialized(pod *corev1.Pod, s State, status corev1.PodStatus) verdict {
	if status.Phase == corev1.PodSucceeded {
		return verdict{true, Cause{Reason: "PodCompleted"}}
	}
	var incomplete []string
	for _, c := range pod.Spec.InitContainers[initPassed(pod, s):] {
		incomplete = append(incomplete, c.Name)
	}
	old := find(pod.Status.Conditions, corev1.PodInitialized)
	if len(incomplete) == 0 || old.Status == corev1.ConditionTrue || s.anyRan(pod.Spec.Containers) {
		return verdict{holds: true}
	}
	return verdict{Cause: Cause{"ContainersNotInitialized", fmt.Sprintf("containers with incomplete status: %s", incomplete)}}
}

// restarting holds until the runs of an earlier round have stopped.
func restarting(pod *corev1.Pod, s State) verdict {
	for c := range Containers(pod) {
		if run := s.Last(c.Name); run.running() && Superseded(pod, s, run) {
			return verdict{true, Cause{"RestartAllContainersStarted", "a container's exit code matched a RestartAllContainers rule"}}
		}
	}
	return verdict{}
}

func containersReady(pod *corev1.Pod, status corev1.PodStatus) verdict {
	var unready []string
	for i, cs := range status.InitContainerStatuses {
		if podspec.IsSidecar(&pod.Spec.InitContainers[i]) && !cs.Ready {
			unready = append(unready, cs.Name)
		}
	}
	for _, cs := range status.ContainerStatuses {
		if !cs.Ready {
			unready = append(unready, cs.Name)
		}
	}
	switch {
	case status.Phase == corev1.PodSucceeded:
		return verdict{Cause: Cause{Reason: "PodCompleted"}}
	case status.Phase == corev1.PodFailed:
		return verdict{Cause: Cause{Reason: "PodFailed"}}
	case len(unready) > 0:
		return verdict{Cause: Cause{"ContainersNotReady", fmt.Sprintf("containers with unready status: %s", unready)}}
	}
	return verdict{holds: true}
}

// gated adds the pod's readiness gates to its containers' readiness.
func gated(pod *corev1.Pod, containers verdict) verdict {
	var closed []string
	for _, gate := range pod.Spec.ReadinessGates {
		if c := find(pod.Status.Conditions, gate.ConditionType); c.Status != corev1.ConditionTrue {
			closed = append(closed, fmt.Sprintf("readiness gate %q is not True", gate.ConditionType))
		}
	}
	if !containers.holds || len(closed) == 0 {
		return containers
	}
	return verdict{Cause: Cause{"ReadinessGatesNotReady", strings.Join(closed, ", ")}}
}

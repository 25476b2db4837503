package lifecycle_test

import (
	"slices"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/kubelet/internal/lifecycle"
)

func TestADisruptedPodHasOneDisruptionTarget(t *testing.T) {
	preempted := corev1.PodCondition{Type: corev1.DisruptionTarget, Status: corev1.ConditionTrue, Reason: corev1.PodReasonPreemptionByScheduler}
	for _, c := range []struct {
		disrupted bool
		stored    []corev1.PodCondition
		want      []string
	}{
		{false, nil, nil},
		{true, nil, []string{corev1.PodReasonTerminationByKubelet}},
		{true, []corev1.PodCondition{preempted}, []string{preempted.Reason}},
	} {
		pod := &corev1.Pod{Status: corev1.PodStatus{Conditions: c.stored}}
		for range 2 {
			pod.Status = lifecycle.Status(pod, lifecycle.State{}, lifecycle.Progress{Disrupted: c.disrupted}, time.Now())
		}
		var got []string
		for _, condition := range pod.Status.Conditions {
			if condition.Type == corev1.DisruptionTarget {
				got = append(got, condition.Reason)
			}
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%+v: the reasons are %v", c, got)
		}
	}
}

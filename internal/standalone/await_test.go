package standalone

import (
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/standalone/store"
)

func TestAWorkloadIsReadyOnceAllItsOwnPodsAre(t *testing.T) {
	web, other := one[*appsv1.Deployment](t, workloadText("Deployment", "web", 2)), one[*corev1.Pod](t, podText("other"))
	pods, objects := PodsOf(web), store.NewObjects(web, other)
	objects.Put(pods[0], pods[1])
	for ready, pod := range append(pods, other) {
		waiting, reached, err := survey(objects, []manifest.Key{manifest.KeyOf(web), keyOf("Pod", "deleted")}, Ready)
		if reached != (ready == 2) || !reached && len(waiting) != 2 || err != nil {
			t.Errorf("with %d pods ready, the goal is reached: %t, and it waits for %d (%v)", ready, reached, len(waiting), err)
		}
		pod.Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
	}

	other.Status = corev1.PodStatus{Phase: corev1.PodFailed, ContainerStatuses: []corev1.ContainerStatus{
		{Name: "main", State: corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{ExitCode: 3}}},
	}}
	_, _, err := survey(objects, []manifest.Key{manifest.KeyOf(other)}, Ready)
	wantError(t, err, "pod other failed: container main exited with 3")
}

func TestWaitingEndsOnlyForAPodThatNeedsHelp(t *testing.T) {
	for reason, want := range map[string]struct{ hopeless, obstacle bool }{
		"ContainerCreating": {false, false}, "CrashLoopBackOff": {false, false},
		"WaitingForDevices": {false, true}, "ErrImagePull": {true, true}, "ErrImageNeverPull": {true, true},
	} {
		pod := &corev1.Pod{Status: corev1.PodStatus{ContainerStatuses: []corev1.ContainerStatus{
			{State: corev1.ContainerState{Waiting: &corev1.ContainerStateWaiting{Reason: reason}}},
		}}}
		if hopeless, obstacle := obstacleOf([]*corev1.Pod{pod}); hopeless != want.hopeless || (obstacle != nil) != want.obstacle {
			t.Errorf("%s is hopeless: %t, with the obstacle %v", reason, hopeless, obstacle)
		}
	}
}

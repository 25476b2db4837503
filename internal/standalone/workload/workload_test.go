package workload_test

import (
	"strings"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/standalone/workload"
)

// world keeps one workload's pods between plans.
type world struct {
	t      *testing.T
	object manifest.Object
	plan   workload.Plan
	now    time.Time
}

// expect plans once, and compares the pods' names. A new pod's has a plus.
func (w *world) expect(want string) {
	w.t.Helper()
	w.plan = workload.Next(w.object, w.plan.Pods, w.now)
	var names []string
	for _, pod := range w.plan.Pods {
		if names = append(names, pod.Name); pod.UID == "" {
			pod.UID, names[len(names)-1] = "made", "+"+pod.Name
		}
	}
	if got := strings.Join(names, " "); got != want {
		w.t.Fatalf("got %q, want %q", got, want)
	}
}

func (w *world) ready(i int) {
	w.plan.Pods[i].Status.Conditions = []corev1.PodCondition{{Type: corev1.PodReady, Status: corev1.ConditionTrue}}
}

func (w *world) end(i int, phase corev1.PodPhase) {
	end := corev1.ContainerState{Terminated: &corev1.ContainerStateTerminated{FinishedAt: metav1.NewTime(w.now)}}
	w.plan.Pods[i].Status = corev1.PodStatus{Phase: phase, ContainerStatuses: []corev1.ContainerStatus{{State: end}}}
}

func (w *world) finished(reason string) {
	w.t.Helper()
	if w.plan.Job == nil {
		w.t.Fatal("the job goes on")
	}
	if condition, _ := workload.Finished(w.plan.Job); condition.Reason != reason {
		w.t.Errorf("the job ended with %v, want %s", condition, reason)
	}
	w.object = w.plan.Job
}

func TestAStatefulSetStartsUpwardAndUpdatesDownward(t *testing.T) {
	set := &appsv1.StatefulSet{ObjectMeta: metav1.ObjectMeta{Name: "db"}, Spec: appsv1.StatefulSetSpec{
		Replicas: new(int32(2)), Ordinals: &appsv1.StatefulSetOrdinals{Start: 1},
		VolumeClaimTemplates: []corev1.PersistentVolumeClaim{{ObjectMeta: metav1.ObjectMeta{Name: "data"}}},
	}}
	w := world{t: t, object: set}
	w.expect("+db-1")
	w.expect("db-1")
	w.ready(0)
	w.expect("db-1 +db-2")
	if claims := w.plan.Claims; len(claims) != 2 || claims[1].Name != "data-db-2" || claims[1].OwnerReferences != nil {
		t.Errorf("the claims are %v", claims)
	}
	w.ready(1)

	set.Spec.Template.Spec.HostIPC = true
	w.expect("db-1 +db-2")
	w.expect("db-1 db-2")
	// A fix for a template that never became ready goes through.
	set.Spec.Template.Spec.HostNetwork = true
	w.expect("db-1 +db-2")
	w.ready(1)
	set.Spec.UpdateStrategy.RollingUpdate = &appsv1.RollingUpdateStatefulSetStrategy{Partition: new(int32(1))}
	w.expect("db-1 db-2")
	set.Spec.UpdateStrategy.RollingUpdate = nil
	w.expect("+db-1 db-2")
}

func TestAnEvictedPodIsReplacedAfterAPause(t *testing.T) {
	meta := metav1.ObjectMeta{Name: "w"}
	for _, object := range []manifest.Object{&appsv1.Deployment{ObjectMeta: meta}, &appsv1.DaemonSet{ObjectMeta: meta}, &appsv1.StatefulSet{ObjectMeta: meta}} {
		w := world{t: t, now: time.Unix(1000, 0), object: object}
		w.expect("+w-0")
		w.end(0, corev1.PodFailed)
		w.plan.Pods[0].Status.Reason = "Evicted"
		w.expect("w-0")
		if pause := w.plan.Recheck.Sub(w.now); pause != 10*time.Second {
			t.Errorf("the pause is %v", pause)
		}
		w.now = w.plan.Recheck
		w.expect("+w-0")
	}
}

func TestAJobRetriesAfterAPauseUpToItsLimit(t *testing.T) {
	w := world{t: t, now: time.Unix(1000, 0), object: &batchv1.Job{ObjectMeta: metav1.ObjectMeta{Name: "j"}, Spec: batchv1.JobSpec{BackoffLimit: new(int32(1))}}}
	w.expect("+j-0")
	w.end(0, corev1.PodFailed)
	w.expect("j-0")
	if pause := w.plan.Recheck.Sub(w.now); pause != 10*time.Second {
		t.Errorf("the pause is %v", pause)
	}
	w.now = w.plan.Recheck
	w.expect("j-0 +j-1")
	w.end(1, corev1.PodFailed)
	w.expect("j-0 j-1")
	w.finished(batchv1.JobReasonBackoffLimitExceeded)
	w.plan.Pods = nil
	w.expect("")
}

func TestAnIndexedJobRunsEachIndexUntilItSucceeds(t *testing.T) {
	w := world{t: t, now: time.Unix(1000, 0), object: &batchv1.Job{ObjectMeta: metav1.ObjectMeta{Name: "j"}, Spec: batchv1.JobSpec{
		Completions: new(int32(2)), Parallelism: new(int32(5)), CompletionMode: new(batchv1.IndexedCompletion),
	}}}
	w.expect("+j-0 +j-1")
	w.end(0, corev1.PodSucceeded)
	w.end(1, corev1.PodFailed)
	w.now = w.now.Add(time.Minute)
	w.expect("j-0 j-1 +j-2")
	if index := w.plan.Pods[2].Annotations[batchv1.JobCompletionIndexAnnotation]; index != "1" {
		t.Errorf("the retry has index %s", index)
	}
	w.end(2, corev1.PodSucceeded)
	w.expect("j-0 j-1 j-2")
	w.finished(batchv1.JobReasonCompletionsReached)
}

func TestAJobPastItsDeadlineLosesItsPods(t *testing.T) {
	start := time.Unix(1000, 0)
	w := world{t: t, now: start, object: &batchv1.Job{
		ObjectMeta: metav1.ObjectMeta{Name: "j", CreationTimestamp: metav1.NewTime(start)}, Spec: batchv1.JobSpec{ActiveDeadlineSeconds: new(int64(5))},
	}}
	w.expect("+j-0")
	w.now = w.plan.Recheck
	w.expect("")
	w.finished(batchv1.JobReasonDeadlineExceeded)
}

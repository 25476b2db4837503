package workload

import (
	"fmt"
	"slices"
	"strconv"
	"time"

	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model/podspec"
)

// The pause before a failed pod's successor doubles from the first to the last.
const (
	firstPause = 10 * time.Second
	lastPause  = 10 * time.Minute
)

// Finished returns the condition, Complete or Failed, of a Job that has ended.
func Finished(job *batchv1.Job) (batchv1.JobCondition, bool) {
	if len(job.Status.Conditions) == 0 {
		return batchv1.JobCondition{}, false
	}
	return job.Status.Conditions[0], true
}

// tally is what a Job's pods have done so far.
type tally struct {
	active, succeeded, failed int32
	// restarts counts the containers that active pods have restarted.
	restarts    int32
	lastFailure time.Time
	// taken holds the completion indexes that are done or being worked on.
	taken map[string]bool
}

func count(pods []*corev1.Pod) tally {
	t := tally{taken: map[string]bool{}}
	for _, pod := range pods {
		switch pod.Status.Phase {
		case corev1.PodFailed:
			t.failed++
			if end := lastExit(pod); end.After(t.lastFailure) {
				t.lastFailure = end
			}
			continue
		case corev1.PodSucceeded:
			t.succeeded++
		default:
			t.active++
			for _, s := range podspec.ContainerStatuses(pod) {
				t.restarts += s.RestartCount
			}
		}
		t.taken[pod.Annotations[batchv1.JobCompletionIndexAnnotation]] = true
	}
	return t
}

// job keeps the pods that have ended, for their logs and as its count.
func job(job *batchv1.Job, pods []*corev1.Pod, now time.Time) Plan {
	ended := slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool { return !podspec.Ended(pod) })
	if _, finished := Finished(job); finished || ptr.Deref(job.Spec.Suspend, false) {
		return Plan{Pods: ended}
	}
	t, plan := count(pods), Plan{Pods: slices.Clone(pods)}
	if seconds := job.Spec.ActiveDeadlineSeconds; seconds != nil && !job.CreationTimestamp.IsZero() {
		plan.Recheck = job.CreationTimestamp.Add(time.Duration(min(*seconds, 1<<31)) * time.Second)
	}
	if condition, ok := verdict(job, t, !plan.Recheck.IsZero() && !now.Before(plan.Recheck)); ok {
		condition.Status, condition.LastTransitionTime = corev1.ConditionTrue, metav1.NewTime(now)
		done := *job
		done.Status = batchv1.JobStatus{Succeeded: t.succeeded, Failed: t.failed, Conditions: []batchv1.JobCondition{condition}}
		return Plan{Pods: ended, Job: &done}
	}
	if t.failed > 0 {
		if due := t.lastFailure.Add(min(firstPause<<min(t.failed-1, 10), lastPause)); now.Before(due) {
			if plan.Recheck.IsZero() || due.Before(plan.Recheck) {
				plan.Recheck = due
			}
			return plan
		}
	}
	for range wanted(job, t) - t.active {
		plan.Pods = append(plan.Pods, jobPod(job, plan.Pods, t.taken))
	}
	return plan
}

func verdict(job *batchv1.Job, t tally, late bool) (batchv1.JobCondition, bool) {
	limit := ptr.Deref(job.Spec.BackoffLimit, 6)
	switch {
	case t.active == 0 && t.succeeded >= ptr.Deref(job.Spec.Completions, 1):
		return batchv1.JobCondition{Type: batchv1.JobComplete, Reason: batchv1.JobReasonCompletionsReached}, true
	case t.failed > limit || t.restarts > limit:
		message := fmt.Sprintf("it failed more often than its backoffLimit of %d", limit)
		return batchv1.JobCondition{Type: batchv1.JobFailed, Reason: batchv1.JobReasonBackoffLimitExceeded, Message: message}, true
	case late:
		return batchv1.JobCondition{Type: batchv1.JobFailed, Reason: batchv1.JobReasonDeadlineExceeded, Message: "it outlasted its activeDeadlineSeconds"}, true
	}
	return batchv1.JobCondition{}, false
}

// wanted is how many pods should be active. With no completions, the first
// success means that the work has run out.
func wanted(job *batchv1.Job, t tally) int32 {
	parallelism := ptr.Deref(job.Spec.Parallelism, 1)
	switch {
	case job.Spec.Completions != nil:
		return min(parallelism, *job.Spec.Completions-t.succeeded)
	case t.succeeded > 0:
		return 0
	}
	return parallelism
}

// jobPod makes a pod with the first free number, and takes the first free index for it.
func jobPod(job *batchv1.Job, siblings []*corev1.Pod, taken map[string]bool) *corev1.Pod {
	pod := newPod(job, &job.Spec.Template, len(siblings))
	for number := len(siblings) + 1; keep(siblings, pod, true) != pod; number++ {
		pod = newPod(job, &job.Spec.Template, number)
	}
	pod.Labels[batchv1.JobNameLabel], pod.Labels["job-name"] = job.Name, job.Name
	if ptr.Deref(job.Spec.CompletionMode, "") != batchv1.IndexedCompletion {
		return pod
	}
	index := "0"
	for i := 1; taken[index]; i++ {
		index = strconv.Itoa(i)
	}
	taken[index] = true
	metav1.SetMetaDataAnnotation(&pod.ObjectMeta, batchv1.JobCompletionIndexAnnotation, index)
	pod.Labels[batchv1.JobCompletionIndexAnnotation], pod.Spec.Hostname = index, job.Name+"-"+index
	for c := range podspec.Containers(&pod.Spec, nil) {
		c.Env = slices.Insert(c.Env, 0, corev1.EnvVar{Name: "JOB_COMPLETION_INDEX", Value: index})
	}
	return pod
}

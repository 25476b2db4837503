// Package workload says which pods and claims a Deployment, ReplicaSet,
// StatefulSet, DaemonSet or Job should have on one machine. It does no I/O.
package workload

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/podspec"
)

// revisionLabel tells which template a pod was made from.
const revisionLabel = appsv1.ControllerRevisionHashLabelKey

// Plan is what a workload should have now.
type Plan struct {
	// Pods holds those of its present pods that stay, and new ones, with no UID.
	Pods []*corev1.Pod
	// Claims are to be made unless they exist. None is ever to be deleted.
	Claims []*corev1.PersistentVolumeClaim
	// Job, if set, is the workload with a new status.
	Job *batchv1.Job
	// Recheck, if set, is when the plan will change by itself.
	Recheck time.Time
}

// Kinds returns the kinds of the objects that run as pods.
func Kinds() []string { return []string{"Deployment", "ReplicaSet", "StatefulSet", "DaemonSet", "Job"} }

// Is reports whether objects of that kind run as pods.
func Is(kind string) bool { return slices.Contains(Kinds(), kind) }

// Names reports whether a workload can have a pod of the same name as other, which
// is a pod or a workload of its namespace.
func Names(owner, other manifest.Key) bool {
	number, prefixed := strings.CutPrefix(other.Name, owner.Name+"-")
	_, err := strconv.ParseUint(number, 10, 31)
	return Is(owner.Kind) && (Is(other.Kind) && other.Name == owner.Name || other.Kind == "Pod" && prefixed && err == nil)
}

// Size returns the most pods that an object runs at once.
func Size(object manifest.Object) int32 {
	switch o := object.(type) {
	case *appsv1.Deployment:
		return ptr.Deref(o.Spec.Replicas, 1)
	case *appsv1.ReplicaSet:
		return ptr.Deref(o.Spec.Replicas, 1)
	case *appsv1.StatefulSet:
		return ptr.Deref(o.Spec.Replicas, 1)
	case *batchv1.Job:
		return wanted(o, tally{})
	}
	return 1
}

// Next returns the plan for an object that has these pods. It is empty for one
// that is no workload. A pod that was evicted is replaced after a pause.
func Next(object manifest.Object, pods []*corev1.Pod, now time.Time) Plan {
	if o, ok := object.(*batchv1.Job); ok {
		return job(o, pods, now)
	}
	var recheck time.Time
	pods = slices.DeleteFunc(slices.Clone(pods), func(pod *corev1.Pod) bool {
		if !podspec.Evicted(pod) {
			return false
		}
		due := lastExit(pod).Add(firstPause)
		if now.Before(due) && (recheck.IsZero() || due.Before(recheck)) {
			recheck = due
		}
		return !now.Before(due)
	})
	plan := lasting(object, pods)
	plan.Recheck = recheck
	return plan
}

// lastExit returns when the last of the pod's containers ended.
func lastExit(pod *corev1.Pod) (last time.Time) {
	for _, s := range podspec.ContainerStatuses(pod) {
		if end := s.State.Terminated; end != nil && end.FinishedAt.After(last) {
			last = end.FinishedAt.Time
		}
	}
	return last
}

// lasting plans for the workloads whose pods are meant never to end.
func lasting(object manifest.Object, pods []*corev1.Pod) Plan {
	switch o := object.(type) {
	case *appsv1.Deployment:
		return replicas(o, &o.Spec.Template, pods, o.Spec.Paused)
	case *appsv1.ReplicaSet:
		return replicas(o, &o.Spec.Template, pods, true)
	case *appsv1.DaemonSet:
		return replicas(o, &o.Spec.Template, pods, o.Spec.UpdateStrategy.Type == appsv1.OnDeleteDaemonSetStrategyType)
	case *appsv1.StatefulSet:
		return statefulSet(o, pods, false)
	}
	return Plan{}
}

// Full returns all that a new workload will have at once.
func Full(object manifest.Object) Plan {
	if set, ok := object.(*appsv1.StatefulSet); ok {
		return statefulSet(set, nil, true)
	}
	return Next(object, nil, time.Time{})
}

// replicas keeps a pod's name when it replaces the pod, so the kubelet stops the
// old one first, and two never share a claim.
func replicas(owner manifest.Object, template *corev1.PodTemplateSpec, pods []*corev1.Pod, keepOutdated bool) (plan Plan) {
	for i := range Size(owner) {
		plan.Pods = append(plan.Pods, keep(pods, newPod(owner, template, int(i)), keepOutdated))
	}
	return plan
}

// keep returns the present pod that can stand for fresh, or else fresh.
func keep(pods []*corev1.Pod, fresh *corev1.Pod, evenOutdated bool) *corev1.Pod {
	for _, pod := range pods {
		if pod.Name == fresh.Name && (evenOutdated || pod.Labels[revisionLabel] == fresh.Labels[revisionLabel]) {
			return pod
		}
	}
	return fresh
}

func newPod(owner manifest.Object, template *corev1.PodTemplateSpec, number int) *corev1.Pod {
	encoded, _ := json.Marshal(template) // A template always encodes.
	pod := &corev1.Pod{
		TypeMeta: metav1.TypeMeta{APIVersion: "v1", Kind: "Pod"},
		ObjectMeta: metav1.ObjectMeta{
			Name: fmt.Sprintf("%s-%d", owner.GetName(), number), Namespace: owner.GetNamespace(),
			Labels: map[string]string{}, Annotations: maps.Clone(template.Annotations),
			OwnerReferences: []metav1.OwnerReference{*metav1.NewControllerRef(owner, owner.GetObjectKind().GroupVersionKind())},
		},
		Spec: *template.Spec.DeepCopy(),
	}
	maps.Copy(pod.Labels, template.Labels)
	pod.Labels[revisionLabel] = fmt.Sprintf("%.5x", sha256.Sum256(encoded))
	podspec.Default(pod)
	return pod
}

// EphemeralClaims returns the claims that live and die with a pod.
func EphemeralClaims(pod *corev1.Pod) (claims []*corev1.PersistentVolumeClaim) {
	for _, volume := range pod.Spec.Volumes {
		if source := volume.Ephemeral; source != nil && source.VolumeClaimTemplate != nil {
			claim := newClaim(pod.Namespace, pod.Name+"-"+volume.Name, source.VolumeClaimTemplate.ObjectMeta, source.VolumeClaimTemplate.Spec)
			claim.OwnerReferences = []metav1.OwnerReference{*metav1.NewControllerRef(pod, corev1.SchemeGroupVersion.WithKind("Pod"))}
			claims = append(claims, claim)
		}
	}
	return claims
}

func newClaim(namespace, name string, meta metav1.ObjectMeta, spec corev1.PersistentVolumeClaimSpec) *corev1.PersistentVolumeClaim {
	claim := &corev1.PersistentVolumeClaim{
		TypeMeta:   metav1.TypeMeta{APIVersion: "v1", Kind: "PersistentVolumeClaim"},
		ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name, Labels: maps.Clone(meta.Labels), Annotations: maps.Clone(meta.Annotations)},
		Spec:       *spec.DeepCopy(),
	}
	podspec.DefaultClaim(&claim.Spec)
	return claim
}

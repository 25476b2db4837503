package workload

import (
	"slices"
	"strconv"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"

	"berth.io/berth/internal/model/manifest"
	"berth.io/berth/internal/model/podspec"
)

// statefulSet starts pods from the lowest ordinal, each once those before it are
// ready, and replaces outdated ones from the highest, one at a time.
func statefulSet(set *appsv1.StatefulSet, pods []*corev1.Pod, atOnce bool) (plan Plan) {
	atOnce = atOnce || set.Spec.PodManagementPolicy == appsv1.ParallelPodManagement
	// settled is whether every pod so far is ready, or outdated: a broken template
	// must not block its own fix.
	settled, allReady := true, true
	outdated := -1
	var replacement *corev1.Pod
	for i := range int(ptr.Deref(set.Spec.Replicas, 1)) {
		fresh, claims := statefulPod(set, firstOrdinal(set)+i)
		pod := keep(pods, fresh, true)
		if pod == fresh && !atOnce && !allReady {
			continue
		}
		stale := Outdated(set, pod)
		if stale {
			outdated, replacement = len(plan.Pods), fresh
		}
		allReady = allReady && podspec.Ready(pod)
		settled = settled && (stale || podspec.Ready(pod))
		plan.Pods, plan.Claims = append(plan.Pods, pod), append(plan.Claims, claims...)
	}
	if outdated >= 0 && (settled || !podspec.Ready(plan.Pods[outdated])) {
		plan.Pods[outdated] = replacement
	}
	return plan
}

// rolls reports whether the set replaces its i'th pod when the template changes.
func rolls(set *appsv1.StatefulSet, i int) bool {
	strategy := set.Spec.UpdateStrategy
	return strategy.Type != appsv1.OnDeleteStatefulSetStrategyType &&
		(strategy.RollingUpdate == nil || i >= int(ptr.Deref(strategy.RollingUpdate.Partition, 0)))
}

func statefulPod(set *appsv1.StatefulSet, ordinal int) (*corev1.Pod, []*corev1.PersistentVolumeClaim) {
	pod := newPod(set, &set.Spec.Template, ordinal)
	pod.Labels[appsv1.StatefulSetPodNameLabel] = pod.Name
	pod.Labels[appsv1.PodIndexLabel] = strconv.Itoa(ordinal)
	pod.Spec.Hostname, pod.Spec.Subdomain = pod.Name, set.Spec.ServiceName
	var claims []*corev1.PersistentVolumeClaim
	for _, template := range set.Spec.VolumeClaimTemplates {
		claim := newClaim(set.Namespace, template.Name+"-"+pod.Name, template.ObjectMeta, template.Spec)
		claims = append(claims, claim)
		pod.Spec.Volumes = slices.DeleteFunc(pod.Spec.Volumes, func(v corev1.Volume) bool { return v.Name == template.Name })
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{
			Name:         template.Name,
			VolumeSource: corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim.Name}},
		})
	}
	return pod, claims
}

// Outdated reports whether a workload has yet to replace one of its pods. Only a
// StatefulSet takes its time over that.
func Outdated(object manifest.Object, pod *corev1.Pod) bool {
	set, ok := object.(*appsv1.StatefulSet)
	if !ok {
		return false
	}
	ordinal, _ := strconv.Atoi(pod.Labels[appsv1.PodIndexLabel])
	fresh, _ := statefulPod(set, ordinal)
	return pod.Labels[revisionLabel] != fresh.Labels[revisionLabel] && rolls(set, ordinal-firstOrdinal(set))
}

func firstOrdinal(set *appsv1.StatefulSet) int {
	return int(ptr.Deref(set.Spec.Ordinals, appsv1.StatefulSetOrdinals{}).Start)
}

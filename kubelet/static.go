package kubelet

import (
	"context"
	"slices"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/kubelet/internal/member"
)

// staticPods is the SyncHandler that passes Options.Updates on to a Member, which
// gives them to the kubelet together with the cluster's.
type staticPods struct {
	member *member.Member
	pods   []*corev1.Pod
	// given is called after the first SET, and periodically from then on.
	given func()
}

func (s *staticPods) replace(old, next []*corev1.Pod) {
	s.pods = append(slices.DeleteFunc(s.pods, func(pod *corev1.Pod) bool {
		return slices.ContainsFunc(old, func(other *corev1.Pod) bool { return other.UID == pod.UID })
	}), next...)
	s.member.SetStatic(s.pods)
}

func (s *staticPods) HandlePodAdditions(pods []*corev1.Pod) { s.replace(nil, pods) }
func (s *staticPods) HandlePodUpdates(pods []*corev1.Pod)   { s.replace(pods, pods) }
func (s *staticPods) HandlePodRemoves(pods []*corev1.Pod)   { s.replace(pods, nil) }
func (s *staticPods) HandlePodReconcile([]*corev1.Pod)      {}
func (s *staticPods) HandlePodSyncs([]*corev1.Pod)          {}

func (s *staticPods) HandlePodCleanups(context.Context) error {
	s.given()
	return nil
}

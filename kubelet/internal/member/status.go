package member

import (
	"cmp"
	"context"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/lifecycle"
)

// UpdatePodStatus implements kubelet.Cluster. It does not wait for the server. It
// copies what a restart could not find out again: an end, and when a deadline began.
func (m *Member) UpdatePodStatus(_ context.Context, pod *corev1.Pod) error {
	m.mu.Lock()
	e := m.entries[pod.UID]
	first := e != nil && e.status == nil
	if e != nil {
		e.status = &pod.Status
	}
	m.mu.Unlock()
	switch {
	case e == nil && podspec.Ended(pod) && m.MayWant(pod):
		m.copies.warn(put(m.copies, podReference(pod), "", pod))
	case podspec.Ended(pod) || first && pod.Spec.ActiveDeadlineSeconds != nil:
		m.save(pod.UID)
	}
	m.statusWork.Add(kube.Key(pod))
	return nil
}

// PodRemoved implements kubelet.Cluster.
func (m *Member) PodRemoved(pod *corev1.Pod) {
	m.mu.Lock()
	switch e := m.entries[pod.UID]; {
	case e == nil:
	case pod.DeletionTimestamp != nil:
		e.removed = true
	case isStatic(e.pod):
		e.returned = true
		m.podsChanged()
	}
	m.mu.Unlock()
	m.statusWork.Add(kube.Key(pod))
}

func (m *Member) syncPod(ctx context.Context, key string) error {
	stored := m.pods.Get(key)
	if settled, err := m.syncMirror(ctx, key, stored); err != nil || !settled || stored == nil {
		return err
	}
	return m.reportPod(ctx, stored)
}

// reportPod brings the server's pod up to date, and finishes its deletion.
func (m *Member) reportPod(ctx context.Context, stored *corev1.Pod) error {
	var e entry
	m.mu.Lock()
	if known := m.entries[cmp.Or(types.UID(stored.Annotations[corev1.MirrorPodAnnotationKey]), stored.UID)]; known != nil {
		e = *known
	}
	m.mu.Unlock()
	if e.status != nil && (!podspec.Ended(stored) || e.status.Phase == stored.Status.Phase) {
		next := *stored
		next.Status = lifecycle.WithOthers(*e.status, stored.Status)
		next.Status.StartTime = cmp.Or(stored.Status.StartTime, next.Status.StartTime)
		next.Status.QOSClass = cmp.Or(stored.Status.QOSClass, next.Status.QOSClass)
		if !equality.Semantic.DeepEqual(next.Status, stored.Status) {
			// A status that the server will never take must not keep a pod that has gone.
			if _, err := m.Client.Pods.UpdateStatus(ctx, &next); err != nil && (!e.removed || !apierrors.IsInvalid(err)) {
				return kube.IgnoreNotFound(err)
			}
		}
	}
	if e.removed && needsLastDelete(stored) {
		return m.Client.Pods.ForceDelete(ctx, stored)
	}
	return nil
}

// needsLastDelete says whether only its node keeps a deleted pod. One with no grace
// left waits for its finalizers, or else the server was interrupted while deleting it.
func needsLastDelete(pod *corev1.Pod) bool {
	grace := pod.DeletionGracePeriodSeconds
	return grace != nil && (*grace > 0 || len(pod.Finalizers) == 0)
}

// RecordEvent implements kubelet.Cluster.
func (m *Member) RecordEvent(pod *corev1.Pod, kind, reason, message string) {
	if kind == corev1.EventTypeWarning {
		m.Log.Warn(message, "pod", kube.Key(pod), "reason", reason)
	}
	if pod.Name != "" {
		m.events.Event(pod, kind, eventReason(reason), message)
	}
}

// eventReason returns the reason under which Kubernetes files why a container waits.
func eventReason(reason string) string {
	switch reason {
	case "CreateContainerConfigError", "CreateContainerError", "RunContainerError", "ErrImagePull":
		return "Failed"
	case "CrashLoopBackOff", "ImagePullBackOff":
		return "BackOff"
	case "ImageInspectError":
		return "InspectFailed"
	}
	return reason
}

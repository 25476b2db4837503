package member

import (
	"context"
	"fmt"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/lru"

	"berth.io/berth/internal/kube"
)

const (
	// eventBacklog is how many events wait for the server before more are dropped.
	eventBacklog = 1024
	// recentEvents is how many events are remembered, to count their repeats.
	recentEvents = 256
)

// RecordEvent implements kubelet.Cluster.
func (m *Member) RecordEvent(pod *corev1.Pod, kind, reason, message string) {
	if kind == corev1.EventTypeWarning {
		m.Log.Warn(message, "pod", kube.Key(pod), "reason", reason)
	}
	if pod.Name == "" {
		return
	}
	about := corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: pod.Namespace, Name: pod.Name, UID: pod.UID}
	now := metav1.Now()
	select {
	case m.events <- &corev1.Event{
		ObjectMeta:     metav1.ObjectMeta{Namespace: pod.Namespace, Name: fmt.Sprintf("%.200s%x", pod.Name+".", now.UnixNano())},
		InvolvedObject: about, Type: kind, Reason: eventReason(reason), Message: message, Count: 1, FirstTimestamp: now, LastTimestamp: now,
		Source: corev1.EventSource{Component: "kubelet", Host: m.Name}, ReportingController: "kubelet", ReportingInstance: m.Name,
	}:
	default:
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

func (m *Member) sendEvents(ctx context.Context) {
	type likeness struct {
		pod             types.UID
		reason, message string
	}
	recent := lru.New(recentEvents)
	for {
		select {
		case <-ctx.Done():
			return
		case event := <-m.events:
			key := likeness{event.InvolvedObject.UID, event.Reason, event.Message}
			seen, _ := recent.Get(key)
			earlier, _ := seen.(*corev1.Event)
			if sent := m.sendEvent(ctx, event, earlier); sent != nil {
				sent.ManagedFields = nil
				recent.Add(key, sent)
			}
		}
	}
}

// sendEvent waits for a server that is away, and returns nil if it refuses.
func (m *Member) sendEvent(ctx context.Context, event, earlier *corev1.Event) *corev1.Event {
	if earlier != nil {
		earlier.Count, earlier.LastTimestamp = earlier.Count+1, event.LastTimestamp
		if sent, err := m.Client.Events.Update(ctx, earlier); err == nil {
			return sent
		}
	}
	for pause := time.Second; ; pause = min(2*pause, heartbeat) {
		sent, err := m.Client.Events.Create(ctx, event)
		if err == nil || apierrors.ReasonForError(err) != metav1.StatusReasonUnknown || kube.Sleep(ctx, pause) != nil {
			return sent
		}
	}
}

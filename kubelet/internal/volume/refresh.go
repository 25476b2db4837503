package volume

import (
	"context"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"

	"berth.io/berth/api/v1alpha1"
)

// Refresh publishes the pod's mounted volumes again where their drivers ask for that, and
// finishes the expansion of its claims. It is meant to follow each SetUp, and may run beside
// any other call. Failures become events, since the volumes stay usable. It returns at once
// if the pod's last Refresh has not.
func (m *Manager) Refresh(ctx context.Context, pod *corev1.Pod) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if _, running := m.refreshes.LoadOrStore(pod.UID, cancel); running {
		return
	}
	defer m.refreshes.Delete(pod.UID)
	seen := map[string]bool{"": true}
	for i := range pod.Spec.Volumes {
		v := &pod.Spec.Volumes[i]
		claim := claimName(pod, v)
		if seen[claim] {
			continue
		}
		seen[claim] = true
		if p, _ := m.publicationOf(pod.UID, claim); p != nil { // SetUp reports what cannot be read.
			m.warn(ctx, pod, v, "FailedMount", m.republish(ctx, pod, v, *p))
			m.warn(ctx, pod, v, resizeFailed, m.expandOnline(ctx, pod, v, *p))
		}
	}
}

// stopRefresh keeps a driver that hangs in a Refresh from holding up the pod's end.
func (m *Manager) stopRefresh(uid types.UID) {
	if cancel, running := m.refreshes.Load(uid); running {
		cancel.(context.CancelFunc)()
	}
}

// warn records a failure that the pod runs on with, once for as long as it stays the same.
func (m *Manager) warn(ctx context.Context, pod *corev1.Pod, v *corev1.Volume, reason string, failure error) {
	message := ""
	if failure != nil {
		message = fmt.Sprintf("volume %q: %v", v.Name, failure)
	}
	if ctx.Err() == nil && m.noteStale(podVolume{pod.UID, v.Name + "/" + reason}, message) && failure != nil {
		m.config.Event(pod, corev1.EventTypeWarning, reason, message)
	}
}

// whilePublished calls do with the volume's lock and its present record, unless the pod no longer has it.
func (m *Manager) whilePublished(ctx context.Context, p publication, do func(publication) error) error {
	unlock, err := m.volumes.Lock(ctx, p.volumeID)
	if err != nil {
		return err
	}
	defer unlock()
	now, err := m.publicationOf(p.pod, p.Claim)
	if now == nil || now.volumeID != p.volumeID {
		return err
	}
	if published, err := m.published(*now); !published {
		return err
	}
	return do(*now)
}

func (m *Manager) republish(ctx context.Context, pod *corev1.Pod, v *corev1.Volume, p publication) error {
	if p.builtin() || p.Driver == v1alpha1.CSIDriverName {
		return nil
	}
	if driver, err := m.csiDriver(ctx, p.Driver); driver == nil || !ptr.Deref(driver.Spec.RequiresRepublish, false) {
		return err
	}
	next, err := m.plan(ctx, pod, v, p.Claim)
	if err != nil || next.volumeID != p.volumeID {
		return err
	}
	return m.whilePublished(ctx, p, func(p publication) error {
		return next.driver.Publish(ctx, next.publish, p.target(), p.ReadOnly)
	})
}

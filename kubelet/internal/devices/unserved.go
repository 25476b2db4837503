package devices

import (
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
)

// registrationTime is how long running plugins get to find a kubelet that has just started.
const registrationTime = 10 * time.Second

// maySkip reports whether the pod can go without a resource that no plugin serves. A static pod
// cannot, since no scheduler counts for it, and berth's own resources always stand for devices.
func (m *Manager) maySkip(pod *corev1.Pod, resource string) bool {
	domain, _, _ := strings.Cut(resource, "/")
	return m.config.SkipUnserved && pod.ResourceVersion != "" && !strings.HasSuffix("."+domain, ".berth.io")
}

// servedDemands is demandsOf, without those that are skipped. A plugin that is only away is waited for.
func (m *Manager) servedDemands(pod *corev1.Pod) []demand {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.DeleteFunc(demandsOf(pod), func(d demand) bool {
		return m.maySkip(pod, d.resource) && !m.served.Has(d.resource) && time.Since(m.began) > registrationTime
	})
}

// noteServed makes sure that later kubelets do not skip the resource.
func (m *Manager) noteServed(resource string) {
	if !m.config.SkipUnserved {
		return
	}
	m.mu.Lock()
	known := m.served.Has(resource)
	m.served.Insert(resource)
	m.mu.Unlock()
	if known {
		return
	}
	if err := m.record("", nil); err != nil {
		m.config.Log.Warn("cannot record a device plugin's resource until the next allocation", "resource", resource, "error", err)
	}
}

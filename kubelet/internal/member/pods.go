package member

import (
	"context"
	"maps"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/internal/base/async"
	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/lifecycle"
)

// entry is a pod that the kubelet has been given. Member.mu guards it.
type entry struct {
	pod        *corev1.Pod
	references references
	// status is the kubelet's last, if it has reported.
	status *corev1.PodStatus
	// removed says that the node holds nothing more of the pod.
	removed bool
	// returned says that a static pod came back while it was stopping, when the kubelet ignored it.
	returned bool
}

func (m *Member) podsChanged() { async.Wake(m.changed) }

// feed gives the kubelet the server's pods, or the copies until they are listed.
func (m *Member) feed(ctx context.Context, listed <-chan struct{}) {
	source := m.awaitPods(ctx, listed)
	for first := true; ctx.Err() == nil; first = false {
		select {
		case <-listed:
			source, listed = m.pods.List, nil
		default:
		}
		pods := slices.DeleteFunc(slices.Clone(source()), isMirror)
		given, changed, gone := m.take(pods)
		for _, pod := range changed {
			m.save(pod.UID)
		}
		if listed == nil {
			m.onCopies.Store(false)
		}
		m.kubelet.SetPods(given)
		if gone || first {
			m.forget()
		}
		select {
		case <-ctx.Done():
		case <-listed:
		case <-m.changed:
		}
	}
}

// MayWant says whether a pod that the kubelet has not been given is about to be, or could still be the server's.
func (m *Member) MayWant(pod *corev1.Pod) bool {
	// feed makes the server's entries before it clears onCopies, so that is read first.
	if m.onCopies.Load() && !isStatic(pod) {
		return true
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	e := m.entries[pod.UID]
	return e != nil && !e.removed
}

// awaitPods never settles for copies that cannot be read.
func (m *Member) awaitPods(ctx context.Context, listed <-chan struct{}) func() []*corev1.Pod {
	wait := 2 * serverTimeout
	if m.away() {
		wait = 0
	}
	for timeout := time.After(wait); ; {
		select {
		case <-ctx.Done():
			return nil
		case <-listed:
			return m.pods.List
		case <-timeout:
			pods, err := m.copiedPods()
			if err == nil {
				m.Log.Warn("the API server is away; running the pods that this node had", "pods", len(pods))
				m.onCopies.Store(true)
				return func() []*corev1.Pod { return pods }
			}
			m.Log.Warn("waiting for the API server, since the copies of this node's pods cannot be read", "error", err)
		}
	}
}

func (m *Member) copiedPods() (pods []*corev1.Pod, err error) {
	paths, err := m.copies.files(podKind)
	if err != nil {
		return nil, err
	}
	for _, path := range slices.DeleteFunc(paths, halfWritten) {
		pod, err := files.ReadJSON[corev1.Pod](path)
		if err != nil {
			return nil, err
		}
		pods = append(pods, &pod)
	}
	return pods, nil
}

// take makes these, with the static pods, all the entries. It returns them as the
// kubelet is to have them, those of the server's that have changed, and whether any has gone.
func (m *Member) take(pods []*corev1.Pod) (given, changed []*corev1.Pod, gone bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	entries := make(map[types.UID]*entry, len(pods))
	for i, pod := range slices.Concat(pods, m.static) {
		e := m.entries[pod.UID]
		if e == nil {
			e = m.newEntry(pod)
		}
		if e.returned {
			m.podsChanged() // Left out this once, it is new to the kubelet the next time.
			continue
		}
		if e.pod == nil || matters(e.pod, pod) {
			e.pod, e.references = pod, referencesOf(pod)
			if e.status != nil && !podspec.Ended(pod) {
				ended := *pod
				ended.Status = lifecycle.WithOthers(*e.status, pod.Status)
				e.pod = &ended
			}
			if i < len(pods) {
				changed = append(changed, pod)
			}
		}
		entries[pod.UID], given = e, append(given, e.pod)
	}
	for uid := range m.entries {
		gone = gone || entries[uid] == nil
	}
	m.entries = entries
	return given, changed, gone
}

// newEntry remembers an end that the server never heard of, so that the pod does not run twice.
func (m *Member) newEntry(pod *corev1.Pod) *entry {
	if last, err := get[corev1.Pod](m.copies, podReference(pod)); err == nil && podspec.Ended(&last) {
		m.statusWork.Add(pod.Namespace + "/" + pod.Name)
		return &entry{status: &last.Status}
	}
	return new(entry)
}

// matters reports whether a pod has changed by more than the kubelet's own report.
func matters(old, pod *corev1.Pod) bool {
	return old != pod && (old.Generation != pod.Generation || !old.DeletionTimestamp.Equal(pod.DeletionTimestamp) ||
		!maps.Equal(old.Labels, pod.Labels) || !maps.Equal(old.Annotations, pod.Annotations) ||
		!equality.Semantic.DeepEqual(lifecycle.WithOthers(corev1.PodStatus{}, old.Status), lifecycle.WithOthers(corev1.PodStatus{}, pod.Status)))
}

// save copies a pod with its last status.
func (m *Member) save(uid types.UID) {
	m.saving.Lock()
	defer m.saving.Unlock()
	m.mu.Lock()
	e := m.entries[uid]
	if e == nil || isStatic(e.pod) {
		m.mu.Unlock()
		return
	}
	pod := *e.pod
	if e.status != nil {
		pod.Status = lifecycle.WithOthers(*e.status, pod.Status)
	}
	m.mu.Unlock()
	m.copies.warn(put(m.copies, podReference(&pod), "", &pod))
}

// forget drops the watches and copies that no pod needs.
func (m *Member) forget() {
	m.saving.Lock()
	defer m.saving.Unlock()
	needed := references{}
	m.mu.Lock()
	for _, e := range m.entries {
		maps.Copy(needed, e.references)
	}
	for r, w := range m.watches {
		if !needed[r] {
			w.stop()
			delete(m.watches, r)
		}
	}
	m.mu.Unlock()
	for _, r := range slices.Collect(maps.Keys(needed)) {
		if r.kind == claimKind {
			needed.addBound(m.copies, r)
		}
	}
	m.copies.warn(m.copies.sweep(needed))
}

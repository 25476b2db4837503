package member

import (
	"context"
	"fmt"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/internal/kube"
	"berth.io/berth/internal/model/podspec"
)

// The annotations by which kubeadm and others know a static pod.
const (
	hashAnnotation   = "kubernetes.io/config.hash"
	sourceAnnotation = "kubernetes.io/config.source"
)

func isMirror(pod *corev1.Pod) bool {
	_, mirror := pod.Annotations[corev1.MirrorPodAnnotationKey]
	return mirror
}

// isStatic cannot be fooled by a pod of the server's, whose UID nobody knows beforehand.
func isStatic(pod *corev1.Pod) bool {
	return pod.ResourceVersion == "" && pod.Annotations[hashAnnotation] == string(pod.UID)
}

// SetStatic gives all the pods that the node runs on its own account. Each gets a
// mirror pod.
func (m *Member) SetStatic(pods []*corev1.Pod) {
	var static []*corev1.Pod
	for _, given := range pods {
		pod := *given
		pod.Annotations = map[string]string{}
		maps.Copy(pod.Annotations, given.Annotations)
		pod.Annotations[hashAnnotation], pod.Annotations[sourceAnnotation] = string(pod.UID), "file"
		pod.ResourceVersion, pod.Spec.NodeName = "", m.Name
		static = append(static, &pod)
	}
	m.mu.Lock()
	touched := slices.Concat(m.static, static)
	m.static = static
	m.mu.Unlock()
	for _, pod := range touched {
		m.statusWork.Add(kube.Key(pod))
	}
	m.podsChanged()
}

// mirrors reports whether a mirror pod can stand for static, which may be nil. One
// that has ended takes no more statuses, so a pod that runs again needs another.
func mirrors(mirror, static *corev1.Pod, runs bool) bool {
	return static != nil && mirror.DeletionTimestamp == nil && mirror.Annotations[corev1.MirrorPodAnnotationKey] == string(static.UID) &&
		(!runs || !podspec.Ended(mirror))
}

// syncMirror makes or deletes the mirror pod of that key, and reports whether there was no need.
func (m *Member) syncMirror(ctx context.Context, key string, stored *corev1.Pod) (settled bool, err error) {
	var static *corev1.Pod
	runs := false
	m.mu.Lock()
	if i := slices.IndexFunc(m.static, func(pod *corev1.Pod) bool { return kube.Key(pod) == key }); i >= 0 {
		static = m.static[i]
		e := m.entries[static.UID]
		runs = e != nil && e.status != nil && e.status.Phase != corev1.PodSucceeded && e.status.Phase != corev1.PodFailed
	}
	m.mu.Unlock()
	switch {
	case stored != nil && isMirror(stored) && !mirrors(stored, static, runs):
		return false, m.Client.Pods.ForceDelete(ctx, stored)
	case stored != nil || static == nil:
		return true, nil
	}
	node := m.nodes.Get(m.Name)
	if node == nil {
		return false, errNodeDeleted
	}
	mirror := &corev1.Pod{Spec: static.Spec, ObjectMeta: metav1.ObjectMeta{
		Namespace: static.Namespace, Name: static.Name, Labels: static.Labels, Annotations: maps.Clone(static.Annotations), OwnerReferences: kube.OwnedBy(node),
	}}
	mirror.Annotations[corev1.MirrorPodAnnotationKey] = string(static.UID)
	if _, err := m.Client.Pods.Create(ctx, mirror); err != nil && !apierrors.IsAlreadyExists(err) {
		return false, fmt.Errorf("make the mirror pod: %w", err)
	}
	return false, nil
}

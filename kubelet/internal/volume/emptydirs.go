package volume

import corev1 "k8s.io/api/core/v1"

// EmptyDirs returns the paths of the pod's emptyDirs of one medium, by volume. They need not exist.
func (m *Manager) EmptyDirs(pod *corev1.Pod, medium corev1.StorageMedium) map[string]string {
	paths := map[string]string{}
	for i := range pod.Spec.Volumes {
		if v := &pod.Spec.Volumes[i]; v.EmptyDir != nil && v.EmptyDir.Medium == medium {
			if dir, err := m.localDir(pod, v); err == nil {
				paths[v.Name] = dir.path
			}
		}
	}
	return paths
}

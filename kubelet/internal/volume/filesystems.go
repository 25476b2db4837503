package volume

import corev1 "k8s.io/api/core/v1"

// Filesystem is a claim that is mounted for a pod.
type Filesystem struct{ Volume, Claim, Path string }

// Filesystems lists the pod's claims that are mounted now.
func (m *Manager) Filesystems(pod *corev1.Pod) (mounted []Filesystem) {
	all, _ := m.publications(pod.UID) // What cannot be read is not listed.
	for _, p := range all {
		if present, _ := p.present(); !present || p.Block || p.damage != nil {
			continue
		}
		for i := range pod.Spec.Volumes {
			if v := &pod.Spec.Volumes[i]; claimName(pod, v) == p.Claim && v.CSI == nil {
				mounted = append(mounted, Filesystem{v.Name, p.Claim, p.target()})
			}
		}
	}
	return mounted
}

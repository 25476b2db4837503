package volume

import "k8s.io/apimachinery/pkg/types"

// ClaimPaths returns, by the claim's name, the mount point or device node of each that the pod has now.
func (m *Manager) ClaimPaths(pod types.UID) map[string]string {
	paths := map[string]string{}
	all, _ := m.publications(pod) // What cannot be read is not listed.
	for _, p := range all {
		if present, _ := p.present(); present && p.damage == nil {
			paths[p.Claim] = p.target()
		}
	}
	return paths
}

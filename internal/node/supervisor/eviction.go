package supervisor

import (
	"berth.io/berth/internal/storage"
	"berth.io/berth/kubelet"
)

// Eviction tells file pools what a node's own kubelet keeps free, and where.
func Eviction(root, kubeletDir string, threshold kubelet.Threshold) *storage.Eviction {
	return &storage.Eviction{Paths: []string{kubeletDir, RuntimeDir(root)}, Bytes: threshold.Bytes, Percent: threshold.Percent}
}

package supervisor

import (
	"berth.io/berth/internal/model"
	"berth.io/berth/kubelet"
)

// Eviction tells file pools what a node's own kubelet keeps free, and where.
func Eviction(root, kubeletDir string, threshold kubelet.Threshold) *model.Eviction {
	return &model.Eviction{Paths: []string{kubeletDir, RuntimeDir(root)}, Bytes: threshold.Bytes, Percent: threshold.Percent}
}

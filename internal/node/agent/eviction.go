package agent

import (
	"os"

	"berth.io/berth/internal/model"
)

// upstreamPercent is the default for imagefs.available. That for nodefs is 10,
// but most nodes have both on one filesystem, and then the greater counts.
const upstreamPercent = 15

// upstreamEviction is what upstream's kubelet keeps free by default, of its own directory and its runtime's.
func upstreamEviction(config Config) *model.Eviction {
	eviction := &model.Eviction{Paths: []string{config.KubeletDir}, Percent: upstreamPercent}
	for _, images := range []string{"/var/lib/containerd", "/var/lib/containers", "/var/lib/docker"} {
		if _, err := os.Stat(config.HostRoot + images); err == nil {
			eviction.Paths = append(eviction.Paths, config.HostRoot+images)
		}
	}
	return eviction
}

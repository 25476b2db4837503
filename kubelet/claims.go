package kubelet

import (
	"context"
	"path/filepath"

	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/kubelet/internal/cdi"
	"berth.io/berth/kubelet/internal/dra"
)

// openClaims readies the node for ResourceClaims and CDI devices. It needs the runtime.
func (k *Kubelet) openClaims(ctx context.Context) (err error) {
	dir := k.options.KubeletDir
	k.node.CDI = cdi.Resolver{Dirs: append(cdi.StandardDirs(), kubeletdir.Dir(dir).CDI()), RuntimeHasCDI: k.node.Runtime.HasCDI(ctx)}
	k.node.Claims, err = dra.New(dra.Config{Dir: filepath.Join(dir, "resource-claims"), Claims: k.options.Cluster, OnChange: k.wakeClaimants})
	return err
}

// wakeClaimants wakes the pods that have ResourceClaims, and those that are waiting.
func (k *Kubelet) wakeClaimants() {
	for _, w := range k.snapshot() {
		if w.Retry(); podspec.HasResourceClaims(w.Pod()) {
			w.Wake()
		}
	}
}

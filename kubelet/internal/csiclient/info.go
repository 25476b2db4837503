package csiclient

import (
	"context"
	"errors"
	"slices"

	"github.com/container-storage-interface/spec/lib/go/csi"
)

// Info is what a driver says of its node.
type Info struct {
	Name, NodeID string
	Topology     map[string]string
	// MaxVolumes is zero for no limit.
	MaxVolumes int64
}

// Infos asks every driver. It returns the answers of those that did not fail.
func (d *Drivers) Infos(ctx context.Context) (infos []Info, failure error) {
	d.mu.Lock()
	drivers := slices.Clone(d.registered)
	d.mu.Unlock()
	ctx, cancel := context.WithTimeout(ctx, registerTimeout)
	defer cancel()
	for _, driver := range slices.Backward(drivers) {
		if slices.ContainsFunc(infos, func(info Info) bool { return info.Name == driver.plugin.Name }) {
			continue
		}
		reply, err := driver.node.NodeGetInfo(ctx, &csi.NodeGetInfoRequest{})
		if failure = errors.Join(failure, driver.failed("NodeGetInfo", err)); err == nil {
			infos = append(infos, Info{driver.plugin.Name, reply.GetNodeId(), reply.GetAccessibleTopology().GetSegments(), reply.GetMaxVolumesPerNode()})
		}
	}
	return infos, failure
}

// Package disks puts a node's storage in the device plugin API's terms, so that
// the public block device plugin need name no internal type. It never decides
// who gets a disk.
package disks

import (
	"context"
	"fmt"
	"slices"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/report"
)

// Ledger implements deviceplugin.Ledger.
type Ledger struct{ *storage.Engine }

// ViaDevicePlugin says whether pods may ask for the Pool's disks by resource limit.
func ViaDevicePlugin(p v1alpha1.Pool) bool {
	return p.Spec.Whole != nil && slices.Contains(p.Spec.Whole.Via, v1alpha1.DoorDevicePlugin)
}

// Offers implements deviceplugin.Ledger.
func (l Ledger) Offers() (byPool map[string][]*pluginapi.Device, busy sets.Set[string]) {
	view := l.View()
	byPool, busy = map[string][]*pluginapi.Device{}, sets.New[string]()
	for _, p := range view.Pools() {
		if ViaDevicePlugin(p) {
			byPool[p.Name] = nil
		}
	}
	for _, offer := range view.Offers(v1alpha1.DoorDevicePlugin) {
		device := &pluginapi.Device{ID: offer.ID.Short(), Health: pluginapi.Healthy}
		if offer.NUMANode != model.NoNUMANode {
			device.Topology = &pluginapi.TopologyInfo{Nodes: []*pluginapi.NUMANode{{ID: int64(offer.NUMANode)}}}
		}
		if offer.Wiping || offer.Reading || offer.Owner.Named() {
			busy.Insert(device.ID)
		}
		byPool[offer.Pool] = append(byPool[offer.Pool], device)
	}
	return byPool, busy
}

// Reserve implements deviceplugin.Ledger.
func (l Ledger) Reserve(ctx context.Context, pool string, ids []string) ([]string, error) {
	disks, links, err := l.find(pool, ids)
	if err != nil {
		return nil, err
	}
	return links, l.Pods.Reserve(ctx, v1alpha1.DoorDevicePlugin, pool, disks)
}

// Bind implements deviceplugin.Ledger.
func (l Ledger) Bind(ctx context.Context, pod types.UID, pool string, ids []string) error {
	disks, _, err := l.find(pool, ids)
	if err != nil {
		return err
	}
	return l.Pods.Bind(ctx, pod, pool, disks)
}

func (l Ledger) find(pool string, ids []string) (disks []model.DiskID, links []string, err error) {
	offers := map[string]report.Offer{}
	for _, offer := range l.View().Offers(v1alpha1.DoorDevicePlugin) {
		offers[offer.ID.Short()] = offer
	}
	for _, id := range ids {
		offer := offers[id]
		if offer.Pool != pool {
			return nil, nil, fmt.Errorf("disk %s is %w from pool %q: a claim has taken it, or it has left the Pool", id, model.ErrUnavailable, pool)
		}
		disks, links = append(disks, offer.ID), append(links, offer.Link)
	}
	return disks, links, nil
}

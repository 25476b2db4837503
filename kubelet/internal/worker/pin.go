package worker

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"berth.io/berth/kubelet/internal/lifecycle"
	"berth.io/berth/kubelet/internal/mounts"
	"berth.io/berth/kubelet/internal/numa"
)

const (
	sysfs = "/sys"
	// affinityReason is upstream kubelet's.
	affinityReason = "TopologyAffinityError"
)

// pin gives the pod CPUs and memory near its claims, which cannot move, and then devices near those.
func (w *Worker) pin(ctx context.Context) error {
	if err := w.prepareClaims(ctx); err != nil {
		return err
	}
	if err := w.setUpVolumes(ctx); err != nil {
		return err
	}
	devices, err := w.node.Devices.Hardware(w.pod)
	if err != nil {
		return because("WaitingForDevices", err)
	}
	err = w.node.Cgroups.Pin(w.pod, append(w.claimedHardware(), devices...))
	switch _, unaligned := errors.AsType[numa.AffinityError](err); {
	case unaligned && w.Ran():
		w.warn(affinityReason, "the pod ran here before, so it runs without CPUs or memory of its own: "+err.Error())
	case unaligned:
		return w.node.RejectUnaligned(w, affinityReason, err)
	case err != nil:
		return err
	}
	if err := w.allocateDevices(ctx); err != nil {
		// The next try chooses afresh, by the devices that are free then.
		return errors.Join(err, w.node.Cgroups.Unpin(ctx, w.uid))
	}
	return nil
}

// claimedHardware says where the pod's mounted claims and prepared ResourceClaims are.
func (w *Worker) claimedHardware() (all []numa.Hardware) {
	add := func(name, path string) {
		name = fmt.Sprintf("the hardware of %s", name)
		h := numa.Hardware{Name: name, Count: 1, Places: [][]int{numa.Locate(sysfs, path)}}
		if !slices.ContainsFunc(all, func(old numa.Hardware) bool { return old.Name == name && slices.Equal(old.Places[0], h.Places[0]) }) {
			all = append(all, h)
		}
	}
	claims := w.node.Volumes.ClaimPaths(w.uid)
	for _, name := range slices.Sorted(maps.Keys(claims)) {
		add("claim "+name, claims[name])
	}
	for c := range lifecycle.Containers(w.pod) {
		for _, device := range w.node.Claims.CDIDevices(w.uid, c) {
			nodes, sources := w.node.CDI.HostPaths(device.Name)
			// A mere file or directory, such as a driver's library, says nothing of the device.
			sources = slices.DeleteFunc(sources, func(path string) bool { mounted, _ := mounts.IsMounted(path); return !mounted })
			for _, path := range append(nodes, sources...) {
				add("device "+device.Name, path)
			}
		}
	}
	return all
}

// Package resourceslice keeps a node's ResourceSlices equal to its devices, with as few
// writes as the API allows. It never touches another driver's or node's slices.
package resourceslice

import (
	"slices"

	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"berth.io/berth/api/v1alpha1"
)

// sliceSize is the limit of a slice that has a tainted device. Keeping to it
// everywhere means that a new taint never splits one.
const sliceSize = 64

// Plan returns the slices that list the devices: first the existing ones that
// stay, in order, and then new ones, which have no name. A slice that needs no
// write is returned as it was given. Those that it leaves out are to be deleted.
//
// A device stays in its slice, so one change rewrites one slice, unless the number
// of slices changes: every slice states that.
func Plan(node string, existing []*resourceapi.ResourceSlice, devices []resourceapi.Device) []*resourceapi.ResourceSlice {
	if len(devices) == 0 {
		return nil
	}
	contents := distribute(existing, devices)
	pool := resourceapi.ResourcePool{Name: node, ResourceSliceCount: int64(len(contents))}
	for _, slice := range existing {
		pool.Generation = max(pool.Generation, slice.Spec.Pool.Generation)
	}
	// A pool that is between two states must not pass for a whole one.
	if len(existing) != len(contents) || slices.ContainsFunc(existing, func(s *resourceapi.ResourceSlice) bool { return s.Spec.Pool != pool }) {
		pool.Generation++
	}
	var planned []*resourceapi.ResourceSlice
	for i, content := range contents {
		slice := &resourceapi.ResourceSlice{
			ObjectMeta: metav1.ObjectMeta{GenerateName: node + "-" + v1alpha1.DRADriverName + "-"},
			Spec:       resourceapi.ResourceSliceSpec{Driver: v1alpha1.DRADriverName, NodeName: &node, Pool: pool, Devices: content},
		}
		if i < len(existing) {
			if slice.ObjectMeta = existing[i].ObjectMeta; equality.Semantic.DeepEqual(slice.Spec, existing[i].Spec) {
				slice = existing[i]
			}
		}
		planned = append(planned, slice)
	}
	return planned
}

func distribute(existing []*resourceapi.ResourceSlice, devices []resourceapi.Device) [][]resourceapi.Device {
	unplaced := map[string]resourceapi.Device{}
	for _, device := range devices {
		unplaced[device.Name] = device
	}
	contents := make([][]resourceapi.Device, len(existing))
	for i, slice := range existing {
		for _, old := range slice.Spec.Devices {
			if device, stays := unplaced[old.Name]; stays && len(contents[i]) < sliceSize {
				contents[i] = append(contents[i], keepTaintTimes(device, old))
				delete(unplaced, old.Name)
			}
		}
	}
	open := 0
	for _, device := range devices {
		if _, waiting := unplaced[device.Name]; !waiting {
			continue
		}
		for open < len(contents) && len(contents[open]) == sliceSize {
			open++
		}
		if open == len(contents) {
			contents = append(contents, nil)
		}
		contents[open] = append(contents[open], device)
		delete(unplaced, device.Name)
	}
	return contents
}

// keepTaintTimes keeps the times that the server has added.
func keepTaintTimes(device, old resourceapi.Device) resourceapi.Device {
	if slices.EqualFunc(device.Taints, old.Taints, func(a, b resourceapi.DeviceTaint) bool { return a.Key == b.Key && a.Effect == b.Effect }) {
		device.Taints = old.Taints
	}
	return device
}

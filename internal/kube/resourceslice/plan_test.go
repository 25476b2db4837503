package resourceslice_test

import (
	"fmt"
	"maps"
	"slices"
	"testing"

	resourceapi "k8s.io/api/resource/v1"
	"pgregory.net/rapid"

	"berth.io/berth/internal/kube/resourceslice"
)

func TestSlicesStayValidAndOneChangeRewritesOneUnlessTheirNumberChanges(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		devices := map[string]resourceapi.Device{}
		for i := range rapid.IntRange(1, 200).Draw(t, "disks") {
			devices[fmt.Sprint("d", i)] = resourceapi.Device{Name: fmt.Sprint("d", i)}
		}
		stored := resourceslice.Plan("node", nil, slices.Collect(maps.Values(devices)))
		for range 10 {
			device := resourceapi.Device{Name: fmt.Sprint("d", rapid.IntRange(1, 260).Draw(t, "disk"))}
			if rapid.Bool().Draw(t, "failing") {
				device.Taints = []resourceapi.DeviceTaint{{Key: "failing"}}
			}
			if devices[device.Name] = device; rapid.Bool().Draw(t, "gone") {
				delete(devices, device.Name)
			}
			next := resourceslice.Plan("node", stored, slices.Collect(maps.Values(devices)))
			listed, writes := 0, 0
			for _, slice := range next {
				if len(slice.Spec.Devices) > 64 || slice.Spec.Pool != next[0].Spec.Pool || int(slice.Spec.Pool.ResourceSliceCount) != len(next) {
					t.Fatalf("a slice has %d devices and the pool %+v", len(slice.Spec.Devices), slice.Spec.Pool)
				}
				for _, d := range slice.Spec.Devices {
					if want, exists := devices[d.Name]; !exists || len(want.Taints) != len(d.Taints) {
						t.Fatalf("%+v is listed, want %+v", d, want)
					}
				}
				if listed += len(slice.Spec.Devices); !slices.Contains(stored, slice) {
					writes++
				}
			}
			grown := next[0].Spec.Pool.Generation > stored[0].Spec.Pool.Generation
			if listed != len(devices) || grown != (len(next) != len(stored)) || !grown && writes > 1 {
				t.Fatalf("%d of %d devices are listed in %d slices, from %d, with %d writes", listed, len(devices), len(next), len(stored), writes)
			}
			stored = next
		}
	})
}

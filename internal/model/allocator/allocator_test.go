package allocator_test

import (
	"errors"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/yaml"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/allocator"
	"berth.io/berth/internal/testbed"
)

func decode[T any](t *testing.T, text string) *T {
	object := new(T)
	text = strings.NewReplacer("DRIVER", v1alpha1.DRADriverName, "DISKS", "deviceClassName: "+v1alpha1.DiskClass+", allocationMode: ExactCount, count").Replace(text)
	testbed.Check(t, yaml.UnmarshalStrict([]byte(text), object))
	return object
}

// allocate has a node with two free disks, one that is held, one that is failing, and a device that is no disk.
func allocate(t *testing.T, specs ...string) (devices []string, _ error) {
	slice := decode[resourceapi.ResourceSlice](t, `spec: {driver: DRIVER, nodeName: node, pool: {name: node, resourceSliceCount: 1}, devices: [
		{name: tty, attributes: {kind: {string: device}}},
		{name: held, attributes: {kind: {string: disk}, numaNode: {int: 0}}},
		{name: failing, attributes: {kind: {string: disk}, numaNode: {int: 0}}, taints: [{key: failing, effect: NoSchedule}]},
		{name: a, attributes: {kind: {string: disk}, numaNode: {int: 0}}},
		{name: b, attributes: {kind: {string: disk}, numaNode: {int: 1}}}]}`)
	holder := decode[resourceapi.ResourceClaim](t, "status: {allocation: {devices: {results: [{driver: DRIVER, pool: node, device: held}]}}}")
	var claims []*resourceapi.ResourceClaim
	for _, spec := range specs {
		claims = append(claims, decode[resourceapi.ResourceClaim](t, "{metadata: {name: c}, spec: {devices: {"+spec+"}}}"))
	}
	a := allocator.New(allocator.BuiltInClasses(), []*resourceapi.ResourceSlice{slice}, []*resourceapi.ResourceClaim{holder})
	results, err := a.Allocate(t.Context(), &corev1.Node{ObjectMeta: metav1.ObjectMeta{Name: "node"}}, claims)
	for _, result := range results {
		for _, r := range result.Devices.Results {
			devices = append(devices, r.Request+"="+r.Device)
		}
	}
	return devices, err
}

func exactly(fields string) string { return "requests: [{name: r, exactly: {" + fields + "}}]" }

func TestClaimsGetOnlyDisksThatAreFreeAndSound(t *testing.T) {
	got, err := allocate(t, exactly("DISKS: 1"), "requests: [{name: r, firstAvailable: [{name: many, DISKS: 2}, {name: one, DISKS: 1}]}]")
	testbed.Check(t, err)
	testbed.WantEqual(t, "the devices", got, []string{"r=a", "r/one=b"})
}

func TestAShortageIsExplainedAndAllocatesNothing(t *testing.T) {
	for want, specs := range map[string][]string{
		`needs 3 of class "` + v1alpha1.DiskClass + `", and 2 that match are free; other claims have more`: {exactly("DISKS: 3")},

		"needs all the devices that match":  {exactly("allocationMode: All, deviceClassName: " + v1alpha1.DiskClass)},
		"has no alternative that fits":      {"requests: [{name: r, firstAvailable: [{name: many, DISKS: 3}]}]"},
		"compete for the same free devices": {"requests: [{name: r, exactly: {DISKS: 2}}, {name: s, exactly: {DISKS: 1}}]"},
		"too few free devices agree on":     {"constraints: [{matchAttribute: DRIVER/numaNode}], " + exactly("DISKS: 2")},
		"together: each alone would fit":    {exactly("DISKS: 2"), exactly("DISKS: 1")},
	} {
		got, err := allocate(t, specs...)
		if testbed.WantError(t, err, want); got != nil || !errors.Is(err, allocator.ErrNoFit) {
			t.Errorf("got %v, and an error that is final: %v", got, err)
		}
	}
}

func TestAFaultyClaimIsNotTakenForAShortage(t *testing.T) {
	for want, spec := range map[string]string{
		"adminAccess is refused":         exactly("adminAccess: true, DISKS: 1"),
		`there is no DeviceClass "typo"`: exactly("deviceClassName: typo, allocationMode: ExactCount, count: 1"),
		"no such key: colour":            exactly(`DISKS: 1, selectors: [{cel: {expression: 'device.attributes["DRIVER"].colour == "red"'}}]`),
	} {
		_, err := allocate(t, spec)
		if testbed.WantError(t, err, want); errors.Is(err, allocator.ErrNoFit) {
			t.Errorf("waiting cannot help with %v", err)
		}
	}
}

package parameters_test

import (
	"context"
	"errors"
	"path"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"
	"k8s.io/apimachinery/pkg/runtime"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model/parameters"
)

func raw(fields string) []byte {
	return []byte(`{"apiVersion": "berth.io/v1alpha1", "kind": "DeviceParameters", ` + fields + `}`)
}

func entry(source resourceapi.AllocationConfigSource, fields string, requests ...string) resourceapi.DeviceAllocationConfiguration {
	return resourceapi.DeviceAllocationConfiguration{Source: source, Requests: requests, DeviceConfiguration: resourceapi.DeviceConfiguration{
		Opaque: &resourceapi.OpaqueDeviceConfiguration{Driver: v1alpha1.DRADriverName, Parameters: runtime.RawExtension{Raw: raw(fields)}},
	}}
}

func TestAClaimOverridesItsClassWhateverTheirOrder(t *testing.T) {
	read := parameters.ConfigMaps(func(_ context.Context, namespace, name string) (*corev1.ConfigMap, error) {
		return &corev1.ConfigMap{Data: map[string]string{"mountPath": "/" + namespace + "/" + name, "fsType": "xfs"}}, nil
	})
	configs := []resourceapi.DeviceAllocationConfiguration{
		entry(resourceapi.AllocationConfigSourceClaim, `"devicePath": "/dev/xvda"`, "raw"),
		entry(resourceapi.AllocationConfigSourceClaim, `"configMap": {"name": "own"}, "fsType": "btrfs"`, "own"),
		entry(resourceapi.AllocationConfigSourceClass, `"configMap": {"name": "shared", "namespace": "system"}`),
	}
	for request, want := range map[string]string{"raw/small": "/dev/xvda", "own": "btrfs/tenant/own", "other": "xfs/system/shared"} {
		if p, err := read.Resolve(t.Context(), configs, "tenant", request); err != nil || p.DevicePath+p.FSType+p.MountPath != want {
			t.Errorf("request %s has %+v (%v), want %s", request, p, err, want)
		}
	}
}

var bad = []string{
	`"mountpath": "/a"`, `"mountPath": "/a", "mountPath": "/b"`, `"readOnly": "yes"`, `"fsType": "ntfs"`, `"devicePath": "/a", "fsType": "xfs"`,
	`"mountPath": "a"`, `"mountPath": "/"`, `"mountPath": "//"`, `"mountPath": "/a/.."`, `"mountPath": "/proc/1"`, `"mountPath": "/dev"`, `"devicePath": "/a\u0000"`,
	`"configMap": {"name": "../a"}`, `"configMap": {"name": "a", "namespace": "other"}`, `"mountPath": "/` + strings.Repeat("a", 1024) + `"`,
}

func TestBadParametersAreRefused(t *testing.T) {
	for _, fields := range bad {
		if _, err := parameters.Decode(raw(fields), "tenant"); !errors.Is(err, parameters.ErrInvalid) {
			t.Errorf("%.60s gives %v", fields, err)
		}
	}
}

func FuzzWhatIsDecodedStaysInItsContainerAndNamespace(f *testing.F) {
	for _, fields := range append(bad, `"mountPath": "/data/", "configMap": {"name": "a"}`) {
		f.Add(raw(fields))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		p, err := parameters.Decode(text, "tenant")
		target := p.MountPath + p.DevicePath
		if err == nil && (target != "" && path.Join("/root", target) != "/root"+strings.TrimSuffix(target, "/") || p.ConfigMap.Name != "" && p.ConfigMap.Namespace != "tenant") {
			t.Errorf("%+v was accepted", p)
		}
	})
}

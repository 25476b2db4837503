package fuse

import (
	"testing"
	"time"

	spec "github.com/container-storage-interface/spec/lib/go/csi"

	"berth.io/berth/internal/testbed"
)

func TestEachContainerHasItsOwnRateAndAnIdleOneIsForgotten(t *testing.T) {
	limits, now := rateLimits{}, time.Now()
	allowed := func(namespace string) (count int) {
		for limits.allow(namespace, now) {
			count++
		}
		return count
	}
	testbed.WantEqual(t, "the first burst", allowed("a"), requestBurst)
	testbed.WantEqual(t, "another container's", allowed("b"), requestBurst)
	now = now.Add(time.Second)
	testbed.WantEqual(t, "a second later", allowed("a"), requestRate)
	now = now.Add(time.Minute)
	limits.allow("c", now)
	testbed.WantEqual(t, "the containers that are remembered", len(limits), 1)
}

func TestAVolumeThatCouldNotWorkIsRefused(t *testing.T) {
	mount := func(fsType string) *spec.VolumeCapability {
		return &spec.VolumeCapability{AccessType: &spec.VolumeCapability_Mount{Mount: &spec.VolumeCapability_MountVolume{FsType: fsType}}}
	}
	testbed.Check(t, checkPublish(&spec.NodePublishVolumeRequest{VolumeCapability: mount(""), VolumeContext: map[string]string{"csi.storage.k8s.io/ephemeral": "true"}}))
	for want, request := range map[string]*spec.NodePublishVolumeRequest{
		"not a block device":   {},
		"has no fsType":        {VolumeCapability: mount("ext4")},
		"cannot be readOnly":   {VolumeCapability: mount(""), Readonly: true},
		"nodePublishSecretRef": {VolumeCapability: mount(""), Secrets: map[string]string{"a": "b"}},
		"remove bucket":        {VolumeCapability: mount(""), VolumeContext: map[string]string{"bucket": "b"}},
	} {
		testbed.WantError(t, checkPublish(request), want)
	}
}

package dra_test

import (
	"fmt"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

const (
	anyDisk   = "deviceclass.resource.kubernetes.io/disk.berth.io"
	diskClass = `{apiVersion: resource.k8s.io/v1, kind: DeviceClass, metadata: {name: scratch},
  spec: {extendedResourceName: example.com/scratch, selectors: [{cel: {expression: 'device.attributes["dra.berth.io"].kind == "disk"'}}]}}`
)

func TestALimitThatNamesADeviceClassGetsItsDeviceOrWaits(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	b := berthnode.New(t).Start()
	b.Apply(documents(pool("Wipe", disk), idlePod("first", "", "limits: {"+anyDisk+": 1}")))
	contains(t, b.Shell("first", "echo secret | tee /dev/berth/*; blockdev --getsize64 /dev/berth/*"), fmt.Sprint(diskBytes))
	b.AwaitPod("first", health(corev1.ResourceHealthStatusHealthy))

	b.MustWith(idlePod("second", "", "limits: {"+anyDisk+": 1}"), "apply", "-f", "-")
	b.AwaitPod("second", func(pod *corev1.Pod) bool { return pod.Status.Reason == corev1.PodReasonUnschedulable })
	b.Must("delete", "pod", "first")
	b.AwaitPod("second", running)
	contains(t, b.Shell("second", "grep -c secret /dev/berth/* || true"), "0")

	for limit, why := range map[string]string{"deviceclass.resource.kubernetes.io/none: 1": "DeviceClass", anyDisk + ": 500m": "whole numbers"} {
		contains(t, b.Run(idlePod("bad", "", "limits: {"+limit+"}"), "apply", "-f", "-").Stderr, why)
	}
}

func TestAnExtendedResourceGoesToTheContainersThatAskForIt(t *testing.T) {
	disks := pool("Wipe", testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes))
	b := berthnode.New(t).Start()
	b.Apply(documents(disks, diskClass, strings.ReplaceAll(`{apiVersion: v1, kind: Pod, metadata: {name: p},
  spec: {terminationGracePeriodSeconds: 0,
    initContainers: [{name: init, IMAGE, command: [sh, -c, 'for d in /dev/berth/*; do echo prepared > $d; done'], resources: {limits: {example.com/scratch: 2}}}],
    containers: [{name: a, IMAGE, command: [sleep, 1d], resources: {limits: {example.com/scratch: 1}}},
      {name: b, IMAGE, command: [sleep, 1d], resources: {limits: {example.com/scratch: 1}}}, {name: none, IMAGE, command: [sleep, 1d]}]}}`, "IMAGE", "image: "+berthnode.Image)))
	disksOf := func(container string) []string {
		return strings.Fields(b.Must("exec", "p", "-c", container, "--", "sh", "-c", "grep -ls prepared /dev/berth/*; true"))
	}
	wantOneEach := func() {
		t.Helper()
		if first, second, none := disksOf("a"), disksOf("b"), disksOf("none"); len(first) != 1 || len(second) != 1 || first[0] == second[0] || len(none) > 0 {
			t.Errorf("the containers have %q, %q and %q", first, second, none)
		}
	}
	wantOneEach()

	// The pod keeps its disks, whatever becomes of the name.
	b.Apply(strings.Replace(diskClass, "example.com/scratch", "example.com/other", 1))
	b.Stop()
	b.Start().AwaitPod("p", func(pod *corev1.Pod) bool {
		restarted := 0
		for _, status := range pod.Status.ContainerStatuses {
			if status.RestartCount > 0 && status.Ready {
				restarted++
			}
		}
		return restarted == len(pod.Spec.Containers)
	})
	wantOneEach()
}

package joined_test

import (
	"fmt"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

func anExtendedResourceOfADeviceClassIsGivenOrAwaited(s *scene) {
	s.wholePool(s.name+"-raw", 2)
	s.apply(`{apiVersion: resource.k8s.io/v1, kind: DeviceClass, metadata: {name: SCENE}, spec: {extendedResourceName: example.com/SCENE,
  selectors: [{cel: {expression: 'device.driver == "dra.berth.io" && device.attributes["dra.berth.io"].pool == "SCENE-raw"'}}]}}`)
	const byClass = "deviceclass.resource.kubernetes.io/SCENE"
	containers := func(resource string) string {
		return `containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE'], resources: {limits: {` + resource + `: 1}}}, {name: other, IMAGE, command: [sh, -c, 'IDLE']}]`
	}
	for name, resource := range map[string]string{"by-class": byClass, "by-name": "example.com/SCENE"} {
		s.apply(`{apiVersion: v1, kind: Pod, metadata: {name: ` + name + `}, spec: {` + containers(resource) + `}}`)
		s.awaitReady(name)
		s.want(s.shell(name, "blockdev --getsize64 /dev/berth/*"), fmt.Sprint(diskBytes))
		s.kubectl("exec", name, "--container=other", "--", "test", "!", "-e", "/dev/berth")
	}

	s.pod("unscheduled", s.a, containers(byClass))
	s.await("unscheduled", func(pod *corev1.Pod) bool {
		return pod.Status.Phase == corev1.PodPending && strings.Contains(pod.Status.Message, "no scheduler has allocated")
	})
}

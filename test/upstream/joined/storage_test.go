package joined_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
)

const diskBytes = 8 << 20

// wholePool shares new disks out between the nodes, in a Pool of that name behind every
// door, and makes a ResourceClaimTemplate "disk" for one of them.
func (s *scene) wholePool(name string, disks int) {
	s.Helper()
	for i := range disks {
		disk := testbed.NewDisk(s.root, diskBytes)
		s.check(os.Symlink(disk.Link(), filepath.Join(s.Nodes[i%2].Dir, fmt.Sprint(name, "-", i))))
	}
	s.apply(strings.ReplaceAll(`{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: NAME},
  spec: {disks: {paths: ['HERE/NAME-*']}, whole: {via: [CSI, DevicePlugin, DRA], afterUse: Wipe}}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: NAME}, provisioner: csi.berth.io, volumeBindingMode: WaitForFirstConsumer, parameters: {pool: NAME}}
---
{apiVersion: resource.k8s.io/v1, kind: ResourceClaimTemplate, metadata: {name: disk}, spec: {spec: {devices: {requests: [{name: disk,
  exactly: {deviceClassName: disk.berth.io, selectors: [{cel: {expression: 'device.attributes["dra.berth.io"].pool == "NAME"'}}]}}]}}}}`, "NAME", name))
}

func aStatefulSetHasVolumesFuseAndADiskAndIsDrained(s *scene) {
	s.filePool()
	s.wholePool(s.name+"-raw", 2)
	s.apply(`{apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db}, spec: {replicas: 2, podManagementPolicy: Parallel, selector: {matchLabels: {app: db}},
  volumeClaimTemplates: [{metadata: {name: data}, spec: {storageClassName: SCENE, accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}}],
  template: {metadata: {labels: {app: db}}, spec: {schedulerName: berth-scheduler, resourceClaims: [{name: disk, resourceClaimTemplateName: disk}],
    containers: [{name: c, IMAGE, volumeMounts: [{name: data, mountPath: /data}],
      resources: {limits: {berth.io/fuse: 1}, claims: [{name: disk}]}, securityContext: {capabilities: {add: [SYS_ADMIN]}, appArmorProfile: {type: Unconfined}},
      command: [sh, -ec, 'bindfs /data /mnt; hostname >> /mnt/index.html; httpd -p 80 -h /mnt; echo "up with $(blockdev --getsize64 $BERTH_DISKS_DISK)"; IDLE']}]}}}}`)
	first, second := s.awaitReady("db-0"), s.awaitReady("db-1")
	if first.Spec.NodeName == second.Spec.NodeName {
		s.Fatalf("both pods are on %s, which has one disk", first.Spec.NodeName)
	}
	for _, name := range []string{"db-0", "db-1"} {
		s.awaitOutput([]string{"logs", name}, fmt.Sprint("up with ", diskBytes))
		s.want(s.shell(name, "grep ' /mnt ' /proc/mounts; cat /data/index.html"), "fuse", name)
	}
	s.wantCopies("db-1")
	s.wantForwarded("db-1", "db-1")
	s.want(s.kubectl("get", "--raw=/api/v1/nodes/"+first.Spec.NodeName+"/proxy/stats/summary"), `"pvcRef":{"name":"data-db-0"`)

	s.kubectl("drain", first.Spec.NodeName, "--timeout=2m")
	s.await("db-0", func(pod *corev1.Pod) bool { return pod.UID != first.UID && pod.Spec.NodeName == "" })
	s.kubectl("uncordon", first.Spec.NodeName)
	s.await("db-0", func(pod *corev1.Pod) bool { return pod.Spec.NodeName == first.Spec.NodeName && podspec.Ready(pod) })
	s.awaitOutput([]string{"exec", "db-0", "--", "cat", "/data/index.html"}, "db-0\ndb-0")
	if after := s.awaitReady("db-1"); containerOf(after) != containerOf(second) {
		s.Error("draining one node restarted the other's pod")
	}
}

package joined_test

import (
	"berth.io/berth/internal/testbed/berthnode"
)

func aBackupRunsItsHooksAndRestoresOnTheOtherNode(s *scene) {
	s.apply(`{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: SCENE}, spec: {file: {directory: HERE/SCENE, size: 128Mi}}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: SCENE}, provisioner: csi.berth.io, volumeBindingMode: WaitForFirstConsumer, parameters: {pool: SCENE}}
---
{apiVersion: berth.io/v1alpha1, kind: BackupPolicy, metadata: {name: SCENE}, spec: {repository: ` + s.TempDir() + `, secretRef: {namespace: berth-system, name: berth-backup},
  claims: {namespaces: [SCENE]}, hooks: [{before: [sh, -c, "echo before >> /data/log"], after: [sh, -c, "echo after >> /data/log"]}]}}`)
	s.Apply(s, `{apiVersion: v1, kind: Secret, metadata: {name: berth-backup, namespace: berth-system}, stringData: {password: secret}}`)
	defer s.kubectl("delete", "backuppolicy", s.name)
	start := func(name, node, source string) {
		s.apply(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: ` + name + `}, spec: {` + source + `storageClassName: SCENE, accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}}}
---
{apiVersion: v1, kind: Pod, metadata: {name: ` + name + `}, spec: {schedulerName: berth-scheduler, nodeSelector: {kubernetes.io/hostname: ` + node + `}, terminationGracePeriodSeconds: 0,
  volumes: [{name: data, persistentVolumeClaim: {claimName: ` + name + `}}],
  containers: [{name: main, image: "` + berthnode.Image + `", command: [sleep, "9999"], volumeMounts: [{name: data, mountPath: /data}]}]}}`)
		s.awaitReady(name)
	}
	start("first", s.a.Name, "")
	s.apply(`{apiVersion: berth.io/v1alpha1, kind: Backup, metadata: {name: now}, spec: {claimName: first}}`)
	start("second", s.b.Name, "dataSourceRef: {apiGroup: berth.io, kind: Backup, name: now}, ")
	s.want(s.shell("first", "echo $(cat /data/log)."), "before after.")
	s.want(s.shell("second", "echo $(cat /data/log)."), "before.")
}

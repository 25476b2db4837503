package joined_test

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/test/upstream/controlplane"
)

// volume makes a PersistentVolume from the rest of its spec, and binds a claim of that name to it.
func (s *scene) volume(name, mode, spec string) {
	s.Helper()
	s.apply(strings.NewReplacer("NAME", name, "MODE", mode, "SPEC", spec).Replace(`{apiVersion: v1, kind: PersistentVolume, metadata: {name: SCENE-NAME},
  spec: {capacity: {storage: 8Mi}, accessModes: [ReadWriteOnce], volumeMode: MODE, storageClassName: SCENE, SPEC}}
---
{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: NAME},
  spec: {volumeName: SCENE-NAME, accessModes: [ReadWriteOnce], volumeMode: MODE, storageClassName: SCENE, resources: {requests: {storage: 8Mi}}}}`))
	s.awaitOutput([]string{"get", "pvc", name}, "Bound")
}

// using is the spec of a pod that mounts a claim at /data.
func using(claim string) string {
	return `volumes: [{name: v, persistentVolumeClaim: {claimName: ` + claim + `}}],
  containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE'], volumeMounts: [{name: v, mountPath: /data}]}]`
}

func (s *scene) awaitWaiting(pod, why string) {
	s.Helper()
	s.await(pod, func(pod *corev1.Pod) bool {
		return pod.Status.Phase == corev1.PodPending && strings.Contains(pod.Status.Message, why)
	})
}

// attachment waits for the controller to ask that a volume be attached to node-a, and returns the request's name.
func (d *driver) attachment(handle string) string {
	d.s.Helper()
	name := fmt.Sprintf("volumeattachment/csi-%x", sha256.Sum256([]byte(handle+d.name+d.s.a.Name)))
	d.s.awaitOutput([]string{"get", name})
	return name
}

// answer does an attacher's job.
func (s *scene) answer(attachment, status string) {
	s.Helper()
	s.kubectl("patch", attachment, "--subresource=status", "--type=merge", `--patch={"status": `+status+`}`)
}

func aVolumeIsAttachedBeforeItIsStagedAndDetachedAfter(s *scene) {
	d := s.serveDriver() // It has no CSIDriver.
	s.awaitOutput([]string{"get", "csinode", s.a.Name, "--output=jsonpath={.spec.drivers}"}, `"count":7`, `"machine-1"`, `["example.com/zone"]`)
	s.awaitOutput([]string{"get", "node", s.a.Name, "--output=jsonpath={.metadata}"}, `"example.com/zone":"one"`, `machine-1`)
	s.volume("data", "Filesystem", `csi: {driver: SCENE.example.com, volumeHandle: disk},
  nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: example.com/zone, operator: In, values: [one]}]}]}}`)
	s.pod("user", s.a, using("data"))
	attachment := d.attachment("disk")
	s.answer(attachment, `{"attached": false, "attachError": {"message": "no free slot"}}`)
	s.awaitWaiting("user", "no free slot")
	if d.count() > 0 {
		s.Fatal("the driver was called before its volume was attached")
	}
	s.answer(attachment, `{"attached": true, "attachError": null, "attachmentMetadata": {"lun": "lun-3"}}`)
	s.awaitReady("user")
	d.await(1, "NodeStageVolume", "lun-3")
	d.await(1, "NodePublishVolume", "lun-3")

	// The next berth knows what is in use by itself, and keeps it so while it cannot be unstaged.
	inUse := []string{"get", "node", s.a.Name, "--output=jsonpath=<{.status.volumesInUse[*]}>"}
	s.a.Kill()
	s.kubectl("patch", "node", s.a.Name, "--subresource=status", "--type=merge", `--patch={"status": {"volumesInUse": null}}`)
	s.a.Start()
	s.awaitOutput(inUse, d.uniqueName("disk"))
	d.stuck.Store(true)
	s.kubectl("delete", "pod", "user", "--force")
	d.await(4, "NodeUnstageVolume")
	s.want(s.kubectl(inUse...), d.uniqueName("disk"))
	s.kubectl("get", attachment)
	d.stuck.Store(false)
	s.awaitOutput(inUse, "<>")
	s.kubectl("wait", "--for=delete", attachment, "--timeout=2m")
}

// grow asks for a larger claim, and waits for its PersistentVolume to have that size.
func (s *scene) grow(claim, size string) {
	s.Helper()
	s.kubectl("patch", "pvc", claim, `--patch={"spec": {"resources": {"requests": {"storage": "`+size+`"}}}}`)
	s.awaitOutput([]string{"get", "pv", s.kubectl("get", "pvc", claim, "--output=jsonpath={.spec.volumeName}")}, size)
}

func claimStatus(claim string) []string {
	const fields = `<{.status.capacity.storage}{.status.allocatedResourceStatuses.storage}{.status.conditions[?(@.type!="Unused")].type}>`
	return []string{"get", "pvc", claim, "--output=jsonpath=" + fields}
}

// nudge has a pod synced without waiting for its minute, until check passes.
func (s *scene) nudge(pod string, check func() bool) {
	s.Helper()
	s.eventually(func() error {
		if check() {
			return nil
		}
		s.kubectl("annotate", "pod", pod, "--overwrite", fmt.Sprint("nudged=", time.Now().UnixNano()))
		return fmt.Errorf("syncing pod %s has not had its effect", pod)
	})
}

func aDriverGetsTokensAgainAndExpandsItsVolume(s *scene) {
	d := s.serveDriver()
	short := filepath.Join(s.root.TempDir(), "csi.sock")
	s.check(os.Symlink(d.socket, short))
	controlplane.Launch(s, "tools/csi-resizer", "--csi-address="+short, "--kubeconfig="+s.Kubeconfig, "--handle-volume-inuse-error=false")
	s.apply(`{apiVersion: storage.k8s.io/v1, kind: CSIDriver, metadata: {name: SCENE.example.com}, spec: {requiresRepublish: true, tokenRequests: [{audience: vault}]}}
---
{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: SCENE}, provisioner: SCENE.example.com, allowVolumeExpansion: true}
---
{apiVersion: v1, kind: Secret, metadata: {name: key}, stringData: {word: sesame}}`)
	s.volume("data", "Filesystem", `csi: {driver: SCENE.example.com, volumeHandle: disk,
  nodeStageSecretRef: &key {namespace: SCENE, name: key}, nodePublishSecretRef: *key, nodeExpandSecretRef: *key}`)
	s.grow("data", "16Mi")
	s.awaitOutput(claimStatus("data"), "8MiNodeResizePending")

	s.pod("user", s.a, using("data"))
	s.answer(d.attachment("disk"), `{"attached": true, "attachmentMetadata": {"lun": "lun-3"}}`)
	s.awaitReady("user")
	d.await(1, "NodeStageVolume", "sesame")
	d.await(1, "NodeExpandVolume", "sesame", fmt.Sprint(16<<20), "globalmount")
	s.awaitOutput(claimStatus("data"), "<16Mi>")

	s.grow("data", "32Mi")
	s.nudge("user", func() bool { return s.kubectl(claimStatus("data")...) == "<32Mi>" })
	d.await(1, "NodeExpandVolume", fmt.Sprint(32<<20))

	s.kubectl("patch", "secret", "key", `--patch={"stringData": {"word": "rotated"}}`)
	s.nudge("user", func() bool {
		return d.count("NodePublishVolume", "rotated", "lun-3", "csi.storage.k8s.io/serviceAccount.tokens", "vault", "eyJ", "expirationTimestamp") > 0
	})
	if stages := d.count("NodeStageVolume"); stages != 1 {
		s.Errorf("the volume was staged %d times", stages)
	}
	s.kubectl("delete", "pod", "user")
}

// berthsOwnVolumeGrows has ext4, which without CAP_SYS_RESOURCE grows only at its next mount.
func berthsOwnVolumeGrows(s *scene) {
	s.filePool()
	s.kubectl("patch", "storageclass", s.name, `--patch={"allowVolumeExpansion": true}`)
	s.apply(`{apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {storageClassName: SCENE, accessModes: [ReadWriteOnce], resources: {requests: {storage: 32Mi}}}}`)
	pod := `{apiVersion: v1, kind: Pod, metadata: {name: user}, spec: {` + using("data") + `}}`
	s.apply(pod)
	s.awaitReady("user")
	s.shell("user", "echo kept > /data/rows")
	s.grow("data", "64Mi")
	s.nudge("user", func() bool {
		status := s.kubectl(claimStatus("data")...)
		return status == "<64Mi>" || hasAll(status, "<32Mi", "FileSystemResizePending", "NodeResizeError")
	})
	s.kubectl("delete", "pod", "user")
	s.apply(pod)
	s.awaitReady("user")
	s.awaitOutput(claimStatus("data"), "<64Mi>")
	s.want(s.shell("user", "head -c 40000000 /dev/zero > /data/more; cat /data/rows"), "kept")
}

func localVolumesKeepOffBerthsDisks(s *scene) {
	on := func(node string) string {
		return `, nodeAffinity: {required: {nodeSelectorTerms: [{matchExpressions: [{key: kubernetes.io/hostname, operator: In, values: [` + node + `]}]}]}}`
	}
	s.wholePool(s.name+"-raw", 1)
	s.awaitOutput([]string{"get", "nodestorage", s.a.Name, "--output=yaml"}, s.name+"-raw")
	dir, blank, raw := s.root.TempDir(), testbed.NewDisk(s.root, diskBytes), testbed.NewDisk(s.root, diskBytes)
	s.volume("pooled", "Filesystem", `local: {path: `+filepath.Join(s.a.Dir, s.name+"-raw-0")+`}`+on("node-a"))
	s.volume("far", "Filesystem", `local: {path: `+dir+`}`+on("node-b"))
	s.volume("disk", "Filesystem", `mountOptions: [noexec], local: {path: `+blank.Link()+`}`+on("node-a"))
	s.volume("raw", "Block", `local: {path: `+raw.Link()+`}`+on("node-a"))
	s.volume("host", "Filesystem", `hostPath: {path: `+dir+`}`)
	s.pod("pooled", s.a, using("pooled"))
	s.pod("far", s.a, using("far"))
	s.pod("user", s.a, `securityContext: {fsGroup: 7}, containers: [{name: c, IMAGE, command: [sh, -c, 'IDLE'],
  volumeMounts: [{name: disk, mountPath: /disk}, {name: host, mountPath: /host}], volumeDevices: [{name: raw, devicePath: /dev/raw}]}],
  volumes: [{name: disk, persistentVolumeClaim: {claimName: disk}}, {name: host, persistentVolumeClaim: {claimName: host}}, {name: raw, persistentVolumeClaim: {claimName: raw}}]`)
	s.awaitWaiting("pooled", "a Pool selects it")
	s.awaitWaiting("far", "does not match node node-a")
	s.awaitReady("user")
	s.want(s.shell("user", "echo kept > /host/rows; grep ' /disk ' /proc/mounts; stat -c group=%g /disk; blockdev --getsize64 /dev/raw"),
		"ext4", "noexec", "group=7", fmt.Sprint(diskBytes))
	s.kubectl("delete", "pod", "user")
	s.want(string(must(os.ReadFile(filepath.Join(dir, "rows")))), "kept")
}

package node_test

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestVolumes(t *testing.T) {
	node := berthnode.New(t).Start()
	shared(t, node, "files follow their objects", testProjected)
	shared(t, node, "a subPath cannot leave its volume", testSubPath)
	shared(t, node, "XFS and raw block claims have their size", testKinds)
	shared(t, node, "only deleting a claim by name erases it", testErasure)
	shared(t, node, "a retained volume returns to its claim", testRetain)
	shared(t, node, "an ephemeral volume goes with its pod", testEphemeral)
	shared(t, node, "a pod gets all its claims or none", testAllOrNone)
}

func volumeOf(b *berthnode.Berth, claim string) (model.Volume, bool) {
	volumes := berthnode.Items[model.Volume](b, "volumes")
	if i := slices.IndexFunc(volumes, func(v model.Volume) bool { return v.ClaimName == claim }); i >= 0 {
		return volumes[i], true
	}
	return model.Volume{}, false
}

func hasVolume(b *berthnode.Berth, claim string) bool { _, has := volumeOf(b, claim); return has }

func class(name, pool, fields string) string {
	return "---\n{apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: " + name + "}, provisioner: csi.berth.io, " +
		fields + ", parameters: {pool: " + pool + "}}\n"
}

func testProjected(t *testing.T, b *berthnode.Berth) {
	settings := func(value string) string {
		return "---\n{apiVersion: v1, kind: ConfigMap, metadata: {name: files}, data: {setting: " + value + "}}\n"
	}
	b.Apply(settings("old") + "---\n{apiVersion: v1, kind: Secret, metadata: {name: files}, stringData: {key: hush}}\n" + pod("files", `volumes: [
{name: all, projected: {sources: [{configMap: {name: files}}, {secret: {name: files}}, {downwardAPI: {items: [{path: name, fieldRef: {fieldPath: metadata.name}}]}}]}},
{name: secret, secret: {secretName: files, defaultMode: 0400}}]`,
		only(idle, "volumeMounts: [{name: all, mountPath: /all}, {name: secret, mountPath: /key, subPath: key}]")))
	equal(t, "the files", b.Shell("files", "cat /all/setting /all/key /all/name; stat -c ' %a' /key"), "oldhushfiles 400")
	contains(t, b.Apply(settings("new")), "ConfigMap default/files configured")
	eventuallyPrints(t, b, []string{"exec", "files", "--", "cat", "/all/setting"}, "new")
}

func testSubPath(t *testing.T, b *berthnode.Berth) {
	b.MustWith(pod("escape", "volumes: [{name: e}]",
		"initContainers: ["+container("plant", "ln -s / /e/out", "volumeMounts: [{name: e, mountPath: /e}]")+"]",
		only("true", "volumeMounts: [{name: e, mountPath: /host, subPath: out/etc}]")), "apply", "-f", "-")
	contains(t, status(b.AwaitPod("escape", waitingFor("CreateContainerConfigError"))).State.Waiting.Message, "out")
	fails(t, b.Run(pod("dots", "volumes: [{name: e}]", only("true", "volumeMounts: [{name: e, mountPath: /e, subPath: ../x}]")), "apply", "-f", "-"), 2, "subPath")
}

func testKinds(t *testing.T, b *berthnode.Berth) {
	b.Apply(class("xfs", "default, csi.storage.k8s.io/fstype: xfs", "mountOptions: [noatime]") +
		claim("xfs", "300Mi", "storageClassName: xfs") + claim("raw", "8Mi", "volumeMode: Block") +
		pod("kinds", "securityContext: {runAsUser: 7, runAsGroup: 7, fsGroup: 8}",
			"volumes: [{name: x, persistentVolumeClaim: {claimName: xfs}}, {name: r, persistentVolumeClaim: {claimName: raw}}]",
			only(idle, "volumeMounts: [{name: x, mountPath: /x, subPath: sub}], volumeDevices: [{name: r, devicePath: /dev/raw}]")))
	contains(t, b.Shell("kinds", "grep ' /x ' /proc/mounts; touch /x/f; stat -c 'group %g' /x/f; wc -c < /dev/raw"), " xfs ", "noatime", "group 8", "8388608")
	contains(t, b.Shell("kinds", "dd if=/dev/zero of=/x/f bs=1M count=301 2>&1 || true"), "No space left")
}

func testErasure(t *testing.T, b *berthnode.Berth) {
	manifest := claim("kept", "16Mi") + usingClaim("keeper", "kept", idle)
	b.Apply(manifest)
	b.Shell("keeper", "echo precious > /data/f")
	fails(t, b.Run("", "delete", "pvc", "kept", "--yes"), 1, "pod keeper uses claim kept")
	contains(t, b.MustWith(manifest, "delete", "-f", "-", "--yes"), "Pod default/keeper deleted", "default/kept kept")
	fails(t, b.Run("", "delete", "pvc", "kept"), 2, "default/kept", "16Mi", "--yes")
	volume, _ := volumeOf(b, "kept")
	fails(t, b.Run("", "delete", "volume", volume.Name, "--yes"), 1, "belongs to a claim")
	fails(t, b.Run(claim("kept", "8Mi"), "apply", "-f", "-"), 2, "cannot shrink")

	contains(t, b.Apply(manifest), "default/kept unchanged")
	equal(t, "the data", b.Shell("keeper", "cat /data/f"), "precious")
	b.Must("delete", "pod", "keeper")
	contains(t, b.Must("delete", "pvc", "kept", "--yes"), "erased")
	equal(t, "the volume exists", hasVolume(b, "kept"), false)
	b.Apply(manifest)
	equal(t, "the next tenant's files", b.Shell("keeper", "ls /data"), "lost+found")
}

func testRetain(t *testing.T, b *berthnode.Berth) {
	manifest := class("retain", "default", "reclaimPolicy: Retain") + claim("retained", "16Mi", "storageClassName: retain") + usingClaim("retainer", "retained", idle)
	for _, want := range []string{"1", "2"} {
		b.Apply(manifest)
		equal(t, "the lines", b.Shell("retainer", "echo >> /data/f; wc -l < /data/f"), want)
		b.Must("delete", "pod", "retainer")
		contains(t, b.Must("delete", "pvc", "retained", "--yes"), "volume retained")
	}
	volume, _ := volumeOf(b, "retained")
	b.Must("delete", "volume", volume.Name, "--yes")
	equal(t, "the volume exists", hasVolume(b, "retained"), false)
}

func testEphemeral(t *testing.T, b *berthnode.Berth) {
	manifest := func(version string) string {
		return pod("scratch", "volumes: [{name: s, ephemeral: {volumeClaimTemplate: {spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}}}}}]",
			only(idle, "volumeMounts: [{name: s, mountPath: /s}], workingDir: /"+version))
	}
	for _, version := range []string{"bin", "tmp"} {
		b.Apply(manifest(version))
		equal(t, "a new pod's files", b.Shell("scratch", "ls /s; touch /s/f"), "lost+found")
	}
	b.Must("delete", "pod", "scratch")
	equal(t, "the volume exists", hasVolume(b, "scratch-s"), false)
}

func testAllOrNone(t *testing.T, b *berthnode.Berth) {
	dir := filepath.Join(filepath.Dir(b.Root), "small")
	pool := func(size string) string {
		return "---\n{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: small}, spec: {file: {directory: " + dir + ", size: " + size + "}}}\n"
	}
	result := b.Run(pool("24Mi")+class("small", "small", "volumeBindingMode: Immediate")+claim("one", "16Mi", "storageClassName: small")+claim("two", "16Mi", "storageClassName: small")+
		pod("greedy", "volumes: [{name: a, persistentVolumeClaim: {claimName: one}}, {name: b, persistentVolumeClaim: {claimName: two}}]", only(idle)), "apply", "-f", "-")
	fails(t, result, 0, "pod greedy is pending", "8Mi (8388608 bytes) missing")
	b.AwaitPod("greedy", waitingFor(corev1.PodReasonUnschedulable))
	equal(t, "a volume was made", hasVolume(b, "one") || hasVolume(b, "two"), false)
	b.Apply(pool("32Mi"))
	b.AwaitPod("greedy", podspec.Ready)
}

func TestALostStoreLosesNoData(t *testing.T) {
	b := berthnode.New(t)
	b.Must(run(t, example("quickstart.yaml"))...)
	store := filepath.Join(b.Root, "objects.db")
	write(t, store, string(make([]byte, 1<<16)))
	fails(t, b.Run("", run(t, example("quickstart.yaml"))...), 1, store)
	check(t, os.Remove(store))
	contains(t, b.Must(run(t, example("quickstart.yaml"))...), "run 2 at")
}

func TestALostRootLosesNoDataOfAPoolElsewhere(t *testing.T) {
	pool := "{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: default}, spec: {file: {directory: " + t.TempDir() + "/p, size: 24Mi}}}\n"
	manifests := pool + claim("data", "16Mi") + usingClaim("db", "data", "echo row >> /data/rows; wc -l /data/rows", once)
	for _, want := range []string{"1 /data/rows", "2 /data/rows"} {
		b := berthnode.New(t)
		contains(t, b.MustWith(manifests, run(t, "-")...), want)
		check(t, os.RemoveAll(b.Root))
	}
}

func TestAClaimFollowsTheMountOptionsOfItsClassAndKeepsItsRestrictions(t *testing.T) {
	b := berthnode.New(t).Start()
	with := func(options string) string { return class("c", "default", "mountOptions: ["+options+"]") }
	fails(t, b.Run(with("bind"), "run", "--dry-run", "-"), 2, "mountOptions", `"bind" is not supported`)
	fails(t, b.Run(with("bind"), "apply", "-f", "-"), 2, "mountOptions", `"bind" is not supported`)
	user := usingClaim("p", "data", idle)
	b.MustWith(with("noatme, noexec, nosuid")+claim("data", "16Mi", "storageClassName: c")+user, "apply", "-f", "-")
	eventuallyPrints(t, b, []string{"why", "p"}, "InvalidArgument", "noatme", "the kernel refused", "mountOptions", "dmesg")
	b.Apply(with("noatime, suid") + user)
	mounted := b.Shell("p", "grep ' /data ' /proc/mounts")
	contains(t, mounted, "noatime", "noexec")
	equal(t, "nosuid in "+mounted, strings.Contains(mounted, "nosuid"), false)
}

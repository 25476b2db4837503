package lifecycle_test

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func TestLifeCycle(t *testing.T) {
	node := berthnode.New(t).Start()
	for name, test := range map[string]func(*testing.T, *berthnode.Berth){
		"editing a claim grows it under its pod":          testGrowth,
		"a snapshot and a clone have their moment's data": testCopies,
		"a retained snapshot can be taken up again":       testRetained,
		"a group is restored read-only":                   testGroup,
		"what cannot be done is refused":                  testRefusals,
		"limits that cannot be enforced are reported":     testLimits,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, node.For(t))
		})
	}
}

func testGrowth(t *testing.T, b *berthnode.Berth) {
	const xfs, uses = "pool: default, csi.storage.k8s.io/fstype: xfs", "storageClassName: xfs"
	b.Apply(class("xfs", xfs, "allowVolumeExpansion: false") + claim("grown", "300Mi", uses) + user("grown"))
	b.Shell("grown", "echo precious > /data/f")
	refused(t, b, claim("grown", "600Mi", uses), "allowVolumeExpansion: true")
	b.Apply(class("xfs", xfs, "allowVolumeExpansion: true") + claim("grown", "600Mi", uses))
	says(t, b.Shell("grown", "fallocate -l 400M /data/large; cat /data/f"), "precious")
	if pod := b.AwaitPod("grown", podspec.Ready); pod.Status.ContainerStatuses[0].RestartCount != 0 {
		t.Error("the container was restarted")
	}
}

func testCopies(t *testing.T, b *berthnode.Berth) {
	b.Apply(claim("db", "16Mi") + user("db"))
	b.Shell("db", "echo monday > /data/f")
	b.Apply(snapshot("nightly", of("db")))
	b.Shell("db", "echo tuesday > /data/f")
	says(t, b.Apply(snapshot("nightly", of("db"))), "unchanged")
	says(t, b.Must("volumes"), "ext4-snapshot")
	copies := claim("restored", "32Mi", fromSnapshot("nightly")) + user("restored") +
		claim("clone", "16Mi", "dataSource: {kind: PersistentVolumeClaim, name: db}") + user("clone")
	b.Apply(copies)
	says(t, b.Shell("restored", "fallocate -l 20M /data/large; cat /data/f"), "monday")
	says(t, b.Shell("clone", "cat /data/f"), "tuesday")

	says(t, b.MustWith(snapshot("nightly", of("db")), "delete", "-f", "-", "--yes"), "kept")
	says(t, b.Run("", "delete", "volumesnapshot", "nightly").Stderr, "Snapshot default/nightly is volume snapshot-")
	says(t, b.Run("", "delete", "volume", volumeOf(b, "nightly").Name, "--yes").Stderr, "berth delete volumesnapshot nightly")
	says(t, b.Must("delete", "volumesnapshot", "nightly", "--yes"), "erased")
	if left := volumeOf(b, "nightly"); left.Name != "" {
		t.Errorf("it left %+v", left)
	}
	b.Apply(copies)
	says(t, b.Shell("restored", "cat /data/f"), "monday")
}

func testRetained(t *testing.T, b *berthnode.Berth) {
	b.Apply(claim("old", "16Mi") + user("old"))
	b.Shell("old", "echo precious > /data/f")
	b.Apply(object("snapshot.storage.k8s.io/v1", "VolumeSnapshotClass", "keep", "driver: csi.berth.io, deletionPolicy: Retain") +
		snapshot("kept", of("old")+", volumeSnapshotClassName: keep"))
	b.Must("delete", "volumesnapshotclass", "keep")
	says(t, b.Must("delete", "volumesnapshot", "kept", "--yes"), "retained")

	// A claim's volume is no snapshot, and deleting this must not erase it.
	mistake := snapshot("mistake", "source: {volumeSnapshotContentName: "+volumeOf(b, "old").Name+"}")
	says(t, b.Run(mistake, "apply", "-f", "-").Stderr, "has no snapshot")
	b.Must("delete", "pod", "old")
	b.Must("delete", "volumesnapshot", "mistake", "--yes")
	says(t, b.Must("volumes"), "default/old")

	b.Must("delete", "pvc", "old", "--yes")
	b.Apply(snapshot("found", "source: {volumeSnapshotContentName: "+volumeOf(b, "kept").Name+"}") +
		claim("old", "16Mi", fromSnapshot("found")) + user("old"))
	says(t, b.Shell("old", "cat /data/f"), "precious")
}

func snapshotClass(name, parameters string) string {
	return object("snapshot.storage.k8s.io/v1", "VolumeSnapshotClass", name, "driver: csi.berth.io, deletionPolicy: Delete, parameters: {"+parameters+"}")
}

// heldBy returns the blocks of a snapshot in a directory of the root, in whole MiB.
func heldBy(t *testing.T, b *berthnode.Berth, directory, name string) int64 {
	var stat unix.Stat_t
	testbed.Check(t, unix.Stat(filepath.Join(b.Root, directory, volumeOf(b, name).Name+".img"), &stat))
	return (stat.Blocks*512 + units.Mi - 1) / units.Mi * units.Mi
}

func testRefusals(t *testing.T, b *berthnode.Berth) {
	const uses = "storageClassName: small"
	b.Apply(object("berth.io/v1alpha1", "Pool", "small", "spec: {file: {size: 80Mi, directory: "+filepath.Join(b.Root, "small")+"}}") +
		class("small", "pool: small", "allowVolumeExpansion: true") + claim("full", "32Mi", uses))
	b.Apply(snapshot("first", of("full")))
	b.Apply(claim("filler", fmt.Sprint(48*units.Mi-heldBy(t, b, "small", "first")), uses))
	refused(t, b, claim("full", "16Mi", uses), "cannot shrink")
	refused(t, b, claim("full", "64Mi", uses), "32Mi (33554432 bytes) missing")
	refused(t, b, snapshot("second", of("full")), "missing")
	refused(t, b, snapshotClass("odd", "size: 1Gi"), "only the parameter pool")
	b.Apply(snapshotClass("roomy", "pool: default") + snapshot("elsewhere", of("full")+", volumeSnapshotClassName: roomy"))
	testbed.WantEqual(t, "the pool of a snapshot whose class names one", volumeOf(b, "elsewhere").Pool, "default")
	refused(t, b, snapshot("second", of("nothing")), "does not exist")
	refused(t, b, snapshot("first", of("other")), "taken once")
	refused(t, b, claim("tight", "16Mi", fromSnapshot("first")), "less than the 32Mi")
	refused(t, b, claim("tight", "32Mi", fromSnapshot("first"), "volumeMode: Block"), "its source has ext4")
	refused(t, b, claim("tight", "32Mi", fromSnapshot("none")), "does not exist")
	says(t, b.Apply(claim("full", "32Mi", uses)), "unchanged")
	if size := volumeOf(b, "full").SizeBytes; size != 32*units.Mi || volumeOf(b, "second").Name+volumeOf(b, "tight").Name != "" {
		t.Errorf("the volumes changed:\n%s", b.Must("volumes"))
	}
}

// berth's own kubelet puts pods in no cgroup, and the test bed's cgroups are read-only.
func testLimits(t *testing.T, b *berthnode.Berth) {
	b.Apply(class("slow", `pool: default, writeIOPS: "100"`, "reclaimPolicy: Delete") + claim("slow", "16Mi", "storageClassName: slow") + user("slow"))
	says(t, volumeOf(b, "slow").Reason, "I/O limits are not enforced")
	says(t, b.Run("", "check").Stdout, "I/O limits are not enforced")
	b.Must("delete", "pod", "slow")
}

func TestAnEncryptedClaimsPodWaitsForItsKey(t *testing.T) {
	b := berthnode.New(t).Start()
	b.MustWith(encrypted+claim("locked", "32Mi", "storageClassName: encrypted")+user("locked")+
		object("v1", "Secret", "locked-key", "stringData: {password: misnamed}"), "apply", "-f", "-")
	b.AwaitPod("locked", func(*corev1.Pod) bool { return strings.Contains(b.Log(), "node-stage Secret has no") })
}

var encrypted = class("encrypted", `pool: default, encrypted: "true", csi.storage.k8s.io/node-stage-secret-name: "${pvc.name}-key",
csi.storage.k8s.io/node-stage-secret-namespace: "${pvc.namespace}"`, "allowVolumeExpansion: true")

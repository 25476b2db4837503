package lifecycle_test

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model/podspec"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func fromClaim(name string) string {
	return "dataSource: {kind: PersistentVolumeClaim, name: " + name + "}"
}

// failed expects a status of 1, with that on either stream.
func failed(t *testing.T, result berthnode.Result, part string) {
	t.Helper()
	if says(t, result.Stdout+result.Stderr, part); result.Status != 1 {
		t.Errorf("exit status %d, want 1", result.Status)
	}
}

func holds(t *testing.T, b *berthnode.Berth, pod, want string) {
	t.Helper()
	if got := b.Shell(pod, "cat /data/f 2>/dev/null || true"); got != want {
		t.Errorf("%s holds %q, want %q", pod, got, want)
	}
}

func absent(t *testing.T, b *berthnode.Berth, names ...string) {
	t.Helper()
	for _, name := range names {
		if v := volumeOf(b, name); v.Name != "" {
			t.Errorf("%s has the volume %+v", name, v)
		}
	}
}

func loseStore(t *testing.T, b *berthnode.Berth) {
	t.Helper()
	b.Stop()
	if err := os.Remove(filepath.Join(b.Root, "objects.db")); err != nil {
		t.Fatal(err)
	}
}

// withDevice returns a pod that has the claim of its own name as a raw device.
func withDevice(name string) string {
	return strings.Replace(user(name), "volumeMounts: [{name: data, mountPath: /data}]", "volumeDevices: [{name: data, devicePath: /dev/xvda}]", 1)
}

// withoutReflinks returns a Pool and a class, both called plain, that cannot copy a raw volume in use.
func withoutReflinks(t *testing.T) string {
	disk, dir := testbed.NewDisk(t, 512<<20), t.TempDir()
	testbed.Command(t, "mkfs.ext4", "-q", disk.Path)
	testbed.Command(t, "mount", disk.Path, dir)
	t.Cleanup(func() { testbed.Command(t, "umount", dir) })
	return object("berth.io/v1alpha1", "Pool", "plain", "spec: {file: {directory: "+dir+"/pool}}") + class("plain", "pool: plain", "reclaimPolicy: Delete")
}

const rawAndPlain = "volumeMode: Block, storageClassName: plain"

func TestACopyIsMadeWhenItIsApplied(t *testing.T) {
	b := berthnode.New(t).Start()
	b.Apply(claim("db", "16Mi") + user("db"))
	b.Shell("db", "echo good > /data/f")
	// Its second pod never starts, since the first is never ready.
	set := object("apps/v1", "StatefulSet", "set", `spec: {replicas: 2, selector: {matchLabels: {a: b}}, template: {metadata: {labels: {a: b}},
spec: {nodeSelector: {far: away}, containers: [{name: main, image: none}]}},
volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}, `+fromClaim("db")+`}}]}`)
	b.MustWith(claim("restored", "16Mi", fromSnapshot("s"))+snapshot("s", of("db"))+claim("clone", "16Mi", fromClaim("db"))+
		set, "apply", "-f", "-")
	b.Shell("db", "echo ruined > /data/f")
	b.Must("delete", "pod", "db")
	b.Must("delete", "pvc", "db", "--yes")

	waiting := object("v1", "Pod", "waiting", `spec: {nodeSelector: {far: away}, containers: [{name: main, image: none}], volumes: [{name: e,
ephemeral: {volumeClaimTemplate: {spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 16Mi}}, `+fromSnapshot("s")+`}}}}]}`)
	b.MustWith(waiting, "apply", "-f", "-")
	failed(t, b.Run("", "delete", "volumesnapshot", "s", "--yes"), "has yet to make a volume")
	b.Must("delete", "pod", "waiting")
	b.Must("delete", "volumesnapshot", "s", "--yes")

	b.Apply(user("clone") + user("restored") + user("data-set-1"))
	for _, pod := range []string{"clone", "restored", "data-set-1"} {
		holds(t, b, pod, "good")
	}
	refused(t, b, claim("huge", "500Ti", fromClaim("clone")), "missing")
}

func TestARefusedCopyIsNeverMadeLater(t *testing.T) {
	pool := withoutReflinks(t)
	b := berthnode.New(t).Start()
	b.Apply(pool + claim("raw", "16Mi", rawAndPlain) + withDevice("raw"))
	before := b.AwaitPod("raw", podspec.Ready)
	upgrade := strings.Replace(withDevice("raw"), "9999", "8888", 1)
	failed(t, b.Run(upgrade+snapshot("s", of("raw")), "apply", "-f", "-"), "stop its pod first")
	failed(t, b.Run(claim("clone", "16Mi", rawAndPlain, fromClaim("raw")), "apply", "-f", "-"), "stop its pod first")
	if b.AwaitPod("raw", podspec.Ready).UID != before.UID {
		t.Error("the pod was replaced without its snapshot")
	}

	b.Must("delete", "pod", "raw")
	b.Stop()
	b.Start()
	says(t, b.Run(withDevice("clone"), "apply", "-f", "-").Stderr, "was not made")
	absent(t, b, "s", "clone")
	failed(t, b.Run("", "check"), "snapshot default/s")
	failed(t, b.Run("", "check"), "claim default/clone")
	b.Must("delete", "volumesnapshot", "s", "--yes")
	b.Apply(claim("clone", "16Mi", rawAndPlain, fromClaim("raw")) + withDevice("clone"))
}

func TestADirectoryNeverAsksAgainForARefusedSnapshot(t *testing.T) {
	pool, dir := withoutReflinks(t), t.TempDir()
	b := berthnode.New(t).Start("--manifests", dir)
	b.Apply(pool + claim("raw", "16Mi", rawAndPlain) + withDevice("raw"))
	add := func(name, manifest, logged string) {
		if err := os.WriteFile(filepath.Join(dir, name+".yaml"), []byte(manifest), 0o600); err != nil {
			t.Fatal(err)
		}
		b.AwaitLog(logged)
	}
	add("s", snapshot("s", of("raw")), "stop its pod first")
	b.Must("delete", "pod", "raw")
	b.Stop()
	b.Start("--manifests", dir)
	add("mark", object("v1", "ConfigMap", "mark", "data: {}"), "mark created")
	absent(t, b, "s")
	b.Must("delete", "volumesnapshot", "s", "--yes")
	add("more", object("v1", "ConfigMap", "more", "data: {}"), "more created")
	says(t, volumeOf(b, "s").Name, "snapshot-")
}

func TestACopyThatACrashInterruptsIsWholeOrFailed(t *testing.T) {
	b := berthnode.New(t).Start()
	b.Apply(claim("db", "16Mi") + user("db"))
	b.Shell("db", "echo good > /data/f")
	crash := func(point failpoint.Point, manifest string) {
		b.Detach()
		b.Env = []string{failpoint.Variable + "=" + string(point)}
		b.Start()
		b.Env = nil
		b.Run(manifest, "apply", "-f", "-")
		b.Kill()
		b.Start().Apply(claim("db", "16Mi"))
	}
	crash(failpoint.CreateMade, claim("whole", "16Mi", fromClaim("db")))
	crash(failpoint.CreateReserved, snapshot("s", of("db"))+claim("clone", "16Mi", fromClaim("db")))
	b.Shell("db", "echo ruined > /data/f")
	b.Apply(user("whole"))
	holds(t, b, "whole", "good")
	absent(t, b, "s", "clone")
	failed(t, b.Run("", "check"), "it was not made")
	b.Must("delete", "volumesnapshot", "s", "--yes")
	b.Must("delete", "pvc", "clone", "--yes")
}

func TestCopiesReturnByNameAfterALostStore(t *testing.T) {
	b := berthnode.New(t).Start()
	keep := object("snapshot.storage.k8s.io/v1", "VolumeSnapshotClass", "keep", "driver: csi.berth.io, deletionPolicy: Retain")
	nightly := keep + snapshot("nightly", of("db")+", volumeSnapshotClassName: keep")
	b.Apply(claim("db", "16Mi") + user("db") + nightly)
	b.Must("delete", "volumesnapshot", "nightly", "--yes")
	b.Shell("db", "echo good > /data/f")
	manifests := claim("db", "16Mi") + user("db") + nightly +
		claim("clone", "16Mi", fromClaim("db")) + user("clone") + claim("restored", "16Mi", fromSnapshot("nightly")) + user("restored")
	b.Apply(manifests)
	holds(t, b, "restored", "good")
	for _, pod := range []string{"db", "clone", "restored"} {
		b.Shell(pod, "echo "+pod+" > /data/f")
	}

	loseStore(t, b)
	says(t, b.Start().Apply(manifests), "default/nightly found again")
	b.Apply(claim("again", "16Mi", fromSnapshot("nightly")) + user("again"))
	holds(t, b, "again", "good")
	for _, pod := range []string{"db", "clone", "restored"} {
		holds(t, b, pod, pod)
	}

	// A name that was deleted means today's data, though two earlier snapshots had it.
	b.Must("delete", "volumesnapshot", "nightly", "--yes")
	b.Apply(nightly + claim("today", "16Mi", fromSnapshot("nightly")) + user("today"))
	holds(t, b, "today", "db")
}

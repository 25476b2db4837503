package lifecycle_test

import (
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

// saved returns a claim as kubectl get -o yaml prints a bound one.
func saved(name, size, volume string, spec ...string) string {
	return claim(name+`, uid: 5c2d, annotations: {pv.kubernetes.io/bound-by-controller: "yes"}`, size, append(spec, "volumeName: "+volume)...)
}

const retains = "storageClassName: retain"

func retaining() string { return class("retain", "pool: default", "reclaimPolicy: Retain") }

// handOver passes the volume of the claim first to the claim second, which writes to it.
// It saves a file under the root as it was before, and returns a function that restores it.
func handOver(t *testing.T, b *berthnode.Berth, file string) (volume string, restore func()) {
	b.Start().Apply(retaining() + claim("first", "16Mi", retains) + user("first"))
	b.Shell("first", "echo first > /data/f")
	volume = volumeOf(b, "first").Name
	b.Must("delete", "pod", "first")
	refused(t, b, saved("second", "16Mi", volume), "belongs to claim default/first")
	backup := filepath.Join(t.TempDir(), "backup")
	testbed.Command(t, "cp", filepath.Join(b.Root, file), backup)
	b.Must("delete", "pvc", "first", "--yes")
	b.Apply(saved("second", "16Mi", volume) + user("second"))
	holds(t, b, "second", "first")
	b.Shell("second", "echo second > /data/f")
	return volume, func() { testbed.Command(t, "cp", backup, filepath.Join(b.Root, file)) }
}

func TestAClaimGetsTheVolumeThatItNamesOrIsRefused(t *testing.T) {
	b := berthnode.New(t).Start()
	refused(t, b, saved("data", "16Mi", "pvc-5c2d"), `no volume "pvc-5c2d"`)
	b.Apply(retaining() + claim("old", "16Mi", retains) + claim("other", "16Mi", retains) + snapshot("s", of("old")))
	volume := volumeOf(b, "old").Name
	b.Must("delete", "pvc", "old", "--yes")
	refused(t, b, saved("data", "32Mi", volume), "ask for that")
	refused(t, b, saved("data", "16Mi", volume, "volumeMode: Block"), "volumeMode")
	refused(t, b, saved("data", "16Mi", volumeOf(b, "s").Name), "is a snapshot")
	refused(t, b, saved("data", "16Mi", volume)+saved("twin", "16Mi", volume), "belongs to claim")
	refused(t, b, saved("other", "16Mi", volume), "cannot change")
	refused(t, b, claim("old", "16Mi", fromSnapshot("s")), "is kept for a claim of that name")
	absent(t, b, "data")
	b.Apply(saved("data", "16Mi", volume))
	says(t, b.Apply(saved("data", "16Mi", volume)), "unchanged")
	says(t, volumeOf(b, "data").Name, volume)
}

func TestAVolumeThatChangedHandsNeverReturnsToItsFirstClaim(t *testing.T) {
	b := berthnode.New(t)
	handOver(t, b, "objects.db")
	b.Apply(object("snapshot.storage.k8s.io/v1", "VolumeSnapshotClass", "keep", "driver: csi.berth.io, deletionPolicy: Retain") +
		snapshot("old", of("second")+", volumeSnapshotClassName: keep"))
	content := volumeOf(b, "old").Name
	b.Must("delete", "volumesnapshot", "old", "--yes")
	b.Apply(snapshot("new", "source: {volumeSnapshotContentName: "+content+"}"))

	loseStore(t, b)
	if err := os.Remove(filepath.Join(b.Root, "storage", "ledger.db")); err != nil {
		t.Fatal(err)
	}
	b.Must("check", "--repair")
	absent(t, b, "first", "old")
	says(t, volumeOf(b, "new").Name, content)
	b.Start().Apply(retaining() + claim("first", "16Mi", retains) + user("first") + claim("second", "16Mi") + user("second"))
	holds(t, b, "first", "")
	holds(t, b, "second", "second")
}

func TestAnOlderStoreNeitherReadsNorErasesAVolumeThatChangedHands(t *testing.T) {
	b := berthnode.New(t)
	volume, restore := handOver(t, b, "objects.db")
	b.Stop()
	restore()
	failed(t, b.Run("", "check", "--repair"), "is recorded for claim default/second")
	says(t, b.Start().Run(user("first"), "apply", "-f", "-").Stderr, "is recorded for claim default/second")
	refused(t, b, snapshot("peek", of("first")), "another's data")
	b.Must("delete", "pod", "first")
	says(t, b.Must("delete", "pvc", "first", "--yes"), "retained")
	b.Apply(saved("second", "16Mi", volume) + user("second"))
	holds(t, b, "second", "second")
}

func TestRepairBringsAnOlderLedgerInLineWithTheLabelAndTheStore(t *testing.T) {
	b := berthnode.New(t)
	_, restore := handOver(t, b, "storage/ledger.db")
	b.Stop()
	restore()
	failed(t, b.Run("", "check"), "default/first")
	b.Must("check", "--repair")
	b.Start().Apply(user("second"))
	holds(t, b, "second", "second")
	absent(t, b, "first")
}

// Without CAP_SYS_RESOURCE, ext4 grows only when it is next mounted.
func TestEachGrowthOfExt4EndsWithTheClaimsSize(t *testing.T) {
	b := berthnode.New(t).Start()
	b.Apply(claim("db", "32Mi") + user("db"))
	b.Shell("db", "echo precious > /data/f")
	for _, sizes := range [][]int64{{48, 64}, {128}} {
		var mebibytes int64
		for _, mebibytes = range sizes {
			b.Apply(claim("db", strconv.FormatInt(mebibytes, 10)+"Mi"))
		}
		b.Must("delete", "pod", "db")
		b.Apply(user("db"))
		b.Shell("db", "fallocate -l "+strconv.FormatInt(mebibytes*2/3, 10)+"M /data/large; rm /data/large")
		holds(t, b, "db", "precious")
		again := b.Run(claim("db", strconv.FormatInt(mebibytes, 10)+"Mi"), "apply", "-f", "-")
		if size := volumeOf(b, "db").SizeBytes; size != mebibytes*units.Mi || again.Status != 0 || strings.Contains(again.Stderr, "claim db") {
			t.Errorf("it has %d bytes, and applying it again gave %+v", size, again)
		}
	}
}

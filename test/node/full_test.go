package node_test

import (
	"os"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

const smallRootBytes = 400 << 20

// smallRoot returns a berth whose root has a filesystem of its own, and a function that fills that.
func smallRoot(t *testing.T) (b *berthnode.Berth, fill func()) {
	disk, dir := testbed.NewDisk(t, smallRootBytes), t.TempDir()
	testbed.Command(t, "mkfs.ext4", "-q", "-m", "0", disk.Path)
	testbed.Command(t, "mount", disk.Path, dir)
	t.Cleanup(func() { testbed.Command(t, "umount", dir) })
	b = berthnode.New(t)
	b.Root = filepath.Join(dir, "root")
	return b, func() {
		ballast, err := os.CreateTemp(dir, "")
		check(t, err)
		for range 2 { // Syncing frees what was only set aside.
			testbed.Command(t, "sync", "--file-system", dir)
			testbed.Fill(t, ballast, smallRootBytes)
		}
		check(t, ballast.Close())
	}
}

func hoarder() string {
	return pod("hoarder", "volumes: [{name: e}]", only(idle, "volumeMounts: [{name: e, mountPath: /e}]"))
}

func TestSpaceCanBeFreedOnARootThatFillsUnderItsNode(t *testing.T) {
	b, fill := smallRoot(t)
	b.Start().Apply(claim("big", "64Mi") + usingClaim("db", "big", idle) + hoarder() +
		"---\n{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: s}, spec: {source: {persistentVolumeClaimName: big}}}\n")
	for _, args := range [][]string{{"pod", "hoarder"}, {"volumesnapshot", "s", "--yes"}, {"pod", "db"}, {"pvc", "big", "--yes"}} {
		fill()
		b.Must(append([]string{"delete"}, args...)...)
	}
	b.Apply(hoarder())
	testbed.Eventually(t, func() error {
		_, err := os.Stat(filepath.Join(b.Root, "reserve", "0"))
		return err
	})
}

func TestANodeStartsAndIsRepairedOnAFullRoot(t *testing.T) {
	b, fill := smallRoot(t)
	manifests := claim("big", "64Mi") + usingClaim("db", "big", idle)
	b.Start().Apply(manifests)
	b.Shell("db", "echo rows > /data/f")
	b.Stop()
	write(t, filepath.Join(b.Root, "objects.db"), "garbled")
	fill()
	b.Must("check", "--repair")
	fill()
	b.Start().Apply(manifests)
	equal(t, "the data", b.Shell("db", "cat /data/f"), "rows")
	b.Must("delete", "pod", "db")
	b.Must("delete", "pvc", "big", "--yes")
}

func TestSpaceCanBeFreedOnAFullRootThatHasNoReserve(t *testing.T) {
	b, fill := smallRoot(t)
	b.Start().Apply(claim("big", "64Mi") + usingClaim("db", "big", idle) + hoarder() + pod("steady", only(idle)))
	b.Shell("hoarder", "fallocate -l 32M /e/f")
	b.Must("delete", "pod", "db")
	for _, args := range [][]string{{"pvc", "big", "--yes"}, {"pod", "hoarder"}} {
		b.Stop()
		check(t, os.RemoveAll(filepath.Join(b.Root, "reserve")))
		write(t, filepath.Join(b.Root, "containerd", "containerd.log"), "")
		fill()
		b.Start().Must(append([]string{"delete"}, args...)...)
		b.Apply(pod("steady", only(idle)))
	}
}

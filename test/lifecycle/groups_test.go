package lifecycle_test

import (
	"strings"
	"testing"

	"berth.io/berth/internal/testbed/berthnode"
)

func testGroup(t *testing.T, b *berthnode.Berth) {
	for _, name := range []string{"rows", "wal"} {
		b.Apply(claim(name+", labels: {app: pair}", "16Mi") + user(name))
		b.Shell(name, "echo monday > /data/f")
	}
	group := object("groupsnapshot.storage.k8s.io/v1", "VolumeGroupSnapshot", "pair", "spec: {source: {selector: {matchLabels: {app: pair}}}}")
	says(t, b.Apply(group), "pair-wal created")
	b.Shell("wal", "echo tuesday > /data/f")
	if rows, wal := volumeOf(b, "pair-rows"), volumeOf(b, "pair-wal"); !rows.IsSnapshot() || !rows.SnapshotTime.Equal(wal.SnapshotTime) {
		t.Errorf("the group's snapshots are %+v and %+v", rows, wal)
	}

	// The pod asks for a writable mount, and for a group that its files do not have.
	readOnly := strings.NewReplacer("ReadWriteOnce", "ReadOnlyMany", "spec: {volumes", "spec: {securityContext: {fsGroup: 7}, volumes")
	b.Apply(readOnly.Replace(claim("reader", "16Mi", fromSnapshot("pair-wal")) + user("reader")))
	says(t, b.Shell("reader", "cat /data/f"), "monday")
	says(t, b.Shell("reader", "(echo > /data/f) 2>&1 || true"), "Read-only file system")

	says(t, b.Run("", "delete", "volumegroupsnapshot", "pair").Stderr, "Snapshot default/pair-wal is volume snapshot-")
	says(t, b.Must("delete", "volumegroupsnapshot", "pair", "--yes"), "snapshot pair-rows erased")
	if left := volumeOf(b, "pair-wal"); left.Name != "" {
		t.Errorf("it left %+v", left)
	}
}

package node_test

import (
	"bytes"
	"os"
	"strings"
	"testing"

	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/berthnode"
)

func stateOf(b *berthnode.Berth, d *testbed.Disk) model.DiskState {
	return berthnode.Items[model.Disk](b, "disks", d.Path)[0].State
}

func TestAWholeDiskIsDrainedOntoAnother(t *testing.T) {
	small, large := testbed.NewDisk(t, 16<<20), testbed.NewDisk(t, 32<<20)
	b := berthnode.New(t).Start()
	b.Apply("---\n{apiVersion: berth.io/v1alpha1, kind: Pool, metadata: {name: raw}, spec: {disks: {paths: [" + small.Link() + ", " + large.Link() +
		"]}, whole: {via: [CSI, DevicePlugin], afterUse: Wipe}}}\n" + class("raw", "raw", "reclaimPolicy: Delete") + claim("db", "16Mi", "storageClassName: raw") + counter("db"))
	b.Apply(pod("tenant", only(idle, "resources: {limits: {disk.berth.io/raw: 1}}")))
	fails(t, b.Run("", "disk", "drain", large.Path), 1, "cannot be drained", "held by pod")
	fails(t, b.Run("", "disk", "drain", small.Path), 1, "cannot be drained", "1 disk missing")
	fails(t, b.Run("", "disk", "drain", small.Path, "--pool", "none"), 2, `no pool "none"`)
	equal(t, "after a refusal", stateOf(b, small), model.DiskHeld)
	b.Must("delete", "pod", "tenant")
	eventuallyPrints(t, b, []string{"disks", large.Path}, "Pooled")

	contains(t, b.Must("disk", "drain", large.Path), "can be pulled")
	fails(t, b.Run("", "disk", "drain", small.Path), 1, "1 disk missing")
	fails(t, b.Run("", "disk", "drain", large.Path, "--cancel"), 2, "berth disk wipe")
	b.Must("disk", "wipe", large.Path, "--yes")

	slowly := []string{"disk", "drain", small.Path, "--bandwidth", "1Ki"}
	abandon(t, b, "copying claim", slowly...)
	equal(t, "while it drains", stateOf(b, small), model.DiskDraining)
	fails(t, b.Run("", "volume", "move", "db", "--cancel"), 1, "for a drain")
	contains(t, b.Must("disk", "drain", small.Path, "--cancel"), "takes volumes again")
	equal(t, "after --cancel", string(stateOf(b, small))+" "+copiesOf(b, "db"), "Held raw")
	eventuallyPrints(t, b, []string{"disks", large.Path}, "Pooled")

	abandon(t, b, "copying claim", slowly...)
	b.Kill()
	b.Start()
	equal(t, "after a crash", stateOf(b, small), model.DiskDraining)
	jobOf(t, b, model.JobMove, "default/db")
	contains(t, b.Must("disk", "drain", small.Path, "--bandwidth", "1Gi"), "claim default/db moved to pool raw", "drained: it can be pulled")
	content, err := os.ReadFile(small.Path)
	check(t, err)
	equal(t, "the bytes left on the disk", len(bytes.Trim(content, "\x00")), 0)
	stillCounts(t, b, "db")
	b.Shell("db", "head -c 18000000 /dev/zero > /data/more")

	b.Detach()
	b.Start()
	equal(t, "the disks", string(stateOf(b, small))+" "+string(stateOf(b, large)), "Drained Held")
	fails(t, b.Run(claim("new", "16Mi", "storageClassName: raw"), "run", "--dry-run", "-"), 2, "1 disk missing")
}

func TestAFilePoolIsDrainedIntoAnother(t *testing.T) {
	disk, mount := testbed.NewDisk(t, 128<<20), t.TempDir()
	testbed.Command(t, "mkfs.ext4", "-q", disk.Path)
	testbed.Command(t, "mount", disk.Path, mount)
	t.Cleanup(func() { testbed.Command(t, "umount", mount) })
	b := berthnode.New(t).Start()
	b.Apply(filePool("old", mount+"/volumes", "64Mi") + filePool("small", b.Root+"/small", "16Mi") + filePool("new", b.Root+"/new", "64Mi") +
		class("old", "old", "reclaimPolicy: Delete") + claim("db", "16Mi", "storageClassName: old") + counter("db"))
	b.Apply(snapshotOf("monday", "db"))
	fails(t, b.Run("", "disk", "drain", disk.Path), 2, "give --pool: default, new")
	fails(t, b.Run("", "disk", "drain", disk.Path, "--pool", "small"), 1, `pool "small"`, "missing")
	fails(t, b.Run("", "disk", "drain", disk.Path, "--pool", "old"), 1, "on that disk too")
	another := func() berthnode.Result {
		return b.Run(claim("another", "16Mi", "storageClassName: old"), "run", "--dry-run", "-")
	}
	fails(t, another(), 0)

	slowly := []string{"disk", "drain", disk.Path, "--pool", "new", "--bandwidth", "1Ki"}
	abandon(t, b, "copying", slowly...)
	fails(t, another(), 2, "being drained")
	b.Must("jobs", "cancel", jobOf(t, b, model.JobDrain, "disk"))
	equal(t, "after a cancel", copiesOf(b, "db")+" "+copiesOf(b, "monday"), "old old")
	fails(t, another(), 0)

	abandon(t, b, "copying", slowly...)
	b.Kill()
	check(t, os.Remove(b.Root+"/storage/ledger.db"))
	b.Start()
	drained := b.Run("", "disk", "drain", disk.Path, "--bandwidth", "1Gi")
	fails(t, drained, 0, "what is left to do: pool old takes no new volume", "berth has not wiped it")
	contains(t, drained.Stdout, "claim default/db moved to pool new", "snapshot default/monday moved to pool new", "drained: it holds no volume")
	stillCounts(t, b, "db")
	equal(t, "the copies", copiesOf(b, "db")+" "+copiesOf(b, "monday"), "new new")
	equal(t, "the images left", strings.Contains(testbed.Command(t, "ls", mount+"/volumes"), ".img"), false)
	fails(t, another(), 2, "being drained")
}

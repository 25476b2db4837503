package main

import (
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/host/kubeletdir"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/testbed/bench"
	"berth.io/berth/internal/testbed/berthnode"
	"berth.io/berth/internal/testbed/stubkubelet"
	"berth.io/berth/internal/testbed/sysfstree"
)

const starts = 3

// startUp returns the median time from an agent's start until it has advertised so
// many disks. A thousand loop devices would stay on the machine, so these are a
// sysfs tree that covers /sys in the test bed's own mount namespace. They cannot be
// opened, so the ledger has them as kept disks, which are offered without a probe.
func startUp(t *testing.T, count int) float64 {
	tree := sysfstree.New(t)
	for i := range count {
		tree.Virtio(sysfstree.Disk{Name: "berthbench" + strconv.Itoa(i) + "x", Serial: "S" + strconv.Itoa(i), Slot: i % 200})
	}
	snapshot, err := inventory.New(inventory.Options{Sys: tree.Sys, Dev: tree.Dev, Proc: tree.Proc}).Scan()
	must(t, err)
	owners := ledger.Owners{Version: ledger.Version}
	for _, d := range snapshot.Disks {
		owners.Disks = append(owners.Disks, ledger.Disk{ID: d.ID, Pool: "raw", SizeBytes: d.SizeBytes, Content: ledger.Used})
	}
	b, pools := berthnode.New(t), poolFile(t, "/dev/berthbench*")
	must(t, os.Mkdir(b.Root, 0o750))
	must(t, ledger.FileMirror(filepath.Join(b.Root, "owners.json")).Save(t.Context(), owners))

	must(t, unix.Mount(tree.Sys, "/sys", "", unix.MS_BIND, ""))
	defer func() {
		must(t, unix.Unmount("/sys", 0))
		must(t, os.RemoveAll(b.Root)) // Its disks have gone, which berth check would report.
	}()
	var times []time.Duration
	for range starts {
		dir := t.TempDir()
		kubelet, start := stubkubelet.Start(t, kubeletdir.Dir(dir).DevicePlugins()), time.Now()
		b.Launch("agent", "--kubelet-dir", dir, "--fuse", "0", "--pools", pools)
		await(t, kubelet, diskResource, count)
		times = append(times, time.Since(start))
		b.Stop()
	}
	return bench.Milliseconds(bench.Percentile(times, 50))
}

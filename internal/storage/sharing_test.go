//go:build root

package storage_test

import (
	"slices"
	"strings"
	"testing"

	"k8s.io/apimachinery/pkg/util/sets"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/testbed"
)

const rival = "a Pool selects it on node b too"

func newClusteredNode(t *testing.T) *node {
	n := newNode(t)
	n.close()
	n.config.Clustered = true
	n.open()
	return n
}

func (n *node) contest(d *testbed.Disk) {
	n.Disks.Arbitrate(nil, map[model.DiskID]string{ids(d)[0]: rival})
}

func TestLVMTakesNoDiskUntilTheClusterClearsIt(t *testing.T) {
	disks := lvmDisks(t, 32)
	n := newClusteredNode(t)
	n.setPools(lvmPool("", disks...))
	if problem := n.capacity().Problem; !strings.Contains(problem, "yet to confirm") {
		t.Errorf("the pool says %q", problem)
	}
	n.contest(disks[0])
	n.setPools(lvmPool("", disks...))
	n.await(disks[0], model.DiskSetAside)
	wantZeros(t, disks[0].Path)

	n.run()
	n.Disks.Arbitrate(sets.New(ids(disks[0])...), nil)
	n.awaitCapacity(32)
}

func TestNoDoorGivesAWholeDiskUntilTheClusterClearsIt(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	n := newClusteredNode(t)
	n.setPools(wholePool("p", "Wipe", disk))
	demand := placement.Demand{Name: "v", Pool: "p", Bytes: units.Mi, FSType: "ext4"}
	_, err := n.Volumes.Create(t.Context(), demand)
	wantMessage(t, err, "yet to confirm")
	if offers := n.View().Offers(plugin); len(offers) > 0 {
		t.Errorf("the device plugin offers %v", offers)
	}
	wantZeros(t, disk.Path)
	n.Disks.Arbitrate(sets.New(ids(disk)...), nil)
	must(n.Volumes.Create(t.Context(), demand))
}

func TestADiskThatAnotherNodeSelectsIsNotWiped(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	writeAt(t, disk.Path, 0)
	n := newClusteredNode(t)
	n.setPools(wholePool("p", "Wipe", disk))
	n.contest(disk)
	wantMessage(t, n.Disks.Wipes.Request(t.Context(), disk.Path, func(_, _ int64) {}), rival)
	wantData(t, disk.Path)
}

func TestLVMBorrowsNoGroupUntilTheClusterClearsItsDisks(t *testing.T) {
	disks := lvmDisks(t, 32)
	check(t, toolOn(disks).CreateGroup(t.Context(), "shared", disks[0].Path, []string{"theirs"}))
	n := newClusteredNode(t)
	wantReported := func(why string) {
		t.Helper()
		n.setPools(lvmPool("volumeGroup: shared"))
		_, err := n.Volumes.Create(t.Context(), rawDemand("v", 8))
		wantMessage(t, err, why)
		if known := n.View().Known(); !slices.ContainsFunc(known, func(d model.Disk) bool { return d.Path == disks[0].Path && d.Pool == "p" }) {
			t.Errorf("the node does not report that it wants the disk: %+v", known)
		}
	}
	wantReported("yet to confirm")
	n.contest(disks[0])
	wantReported(rival)

	n.run()
	n.Disks.Arbitrate(sets.New(ids(disks[0])...), nil)
	n.awaitCapacity(32)
}

package scheduler

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
)

// reportHeld reports the free disks of node a, and one held by limit for each holder.
func (c cluster) reportHeld(free int, holders ...types.UID) {
	report := storageOf("a", nil, rawPool(free))
	for _, holder := range holders {
		report.Status.Disks = append(report.Status.Disks, v1alpha1.DiskStatus{Pool: "raw", Door: v1alpha1.DoorDevicePlugin, HolderUID: holder})
	}
	c.Observe(report)
}

func TestDisksByLimitAreCountedOnceFromReserveToTheirGrant(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", rawPool(3))
	oneIsLeft := func() {
		t.Helper()
		c.filters(c.needsOf(podByLimit("one", "", 1)), "a", "")
		c.filters(c.needsOf(podByLimit("two", "", 2)), "a", `needs 2 disks of pool "raw", which has 1 free`)
	}
	needs := c.needsOf(podByLimit("db", "", 2))
	c.mustReserve(needs, "a")
	c.Unreserve(needs, "a")
	c.filters(c.needsOf(podByLimit("all", "", 3)), "a", "")
	c.mustReserve(needs, "a")
	oneIsLeft()
	c.Observe(podByLimit("db", "a", 2))
	c.Unreserve(needs, "a")
	oneIsLeft()
	c.reportHeld(1, "", "")
	oneIsLeft()
	c.reportHeld(1, "db", "db")
	oneIsLeft()
}

func TestOnlyOneDoorHasUnsettledDisksOnANode(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", rawPool(4), filePool("fast", 100))
	byClaim, byLimit := c.pod("claimant", claimOf("disk", "raw", 5)), c.needsOf(podByLimit("tenant", "", 1))
	c.mustReserve(byClaim, "a")
	c.filters(byLimit, "a", "claims were promised")
	c.filters(c.pod("second", claimOf("second", "raw", 5)), "a", "")
	c.Observe(storageOf("a", []string{"pvc-disk"}, rawPool(3), filePool("fast", 100)))

	c.mustReserve(byLimit, "a")
	c.filters(c.pod("second", claimOf("second", "raw", 5)), "a", "promised by limit")
	c.filters(c.pod("file", claimOf("file", "fast", 5)), "a", "")
	c.Forget(claimOf("disk", "raw", 5))
	c.reportHeld(2, "")
	c.filters(c.pod("second", claimOf("second", "raw", 5)), "a", "")
}

func TestAStaticPodsDiskIsSettledUnderTheKubeletsUID(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", rawPool(2))
	mirror := podByLimit("static", "a", 1)
	mirror.Annotations = map[string]string{corev1.MirrorPodAnnotationKey: "hash"}
	c.Observe(mirror)
	c.reportHeld(1, "hash")
	c.filters(c.pod("db", claimOf("disk", "raw", 5)), "a", "")
}

func TestADiskOnItsWayBackServesALimitButNoClaim(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", rawPool(0))
	holder := podByLimit("holder", "a", 1)
	c.Observe(holder)
	c.reportHeld(0, "holder")
	next := c.needsOf(podByLimit("next", "", 1))
	c.filters(next, "a", "1 disk missing")
	c.filters(Needs{Unbound: next.Unbound.freeing(holder, 1)}, "a", "")
	c.filters(Needs{Unbound: next.Unbound.freeing(holder, 1).freeing(holder, -1)}, "a", "1 disk missing")

	c.Forget(holder)
	c.filters(next, "a", "")
	wiping := storageOf("a", nil, rawPool(0))
	wiping.Status.Disks = []v1alpha1.DiskStatus{{Pool: "raw", State: string(model.DiskWiping)}}
	c.Observe(wiping)
	c.filters(c.pod("db", claimOf("disk", "raw", 5)), "a", "1 disk missing")
	if score := c.score(next, nodeOf("a"), packing); score != 0 {
		t.Fatalf("a node where the pod would wait scored %d", score)
	}
	c.mustReserve(next, "a")
	c.filters(c.needsOf(podByLimit("third", "", 1)), "a", "1 disk missing")
}

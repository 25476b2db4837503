package scheduler

import (
	"testing"

	corev1 "k8s.io/api/core/v1"
	resourceapi "k8s.io/api/resource/v1"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
)

func threeDoors(free int) placement.Pool {
	pool := rawPool(free)
	pool.Via = []v1alpha1.Door{v1alpha1.DoorCSI, v1alpha1.DoorDevicePlugin, v1alpha1.DoorDRA}
	return pool
}

// claimantOf returns the needs of a pod with a new ResourceClaim of the same name.
func (c cluster) claimantOf(name string) Needs {
	c.Observe(&resourceapi.ResourceClaim{ObjectMeta: named(name)})
	pod := podOf(name)
	pod.Spec.ResourceClaims = []corev1.PodResourceClaim{{Name: "it", ResourceClaimName: &name}}
	return c.needsOf(pod)
}

// allocatedClaim has a device of node a.
func allocatedClaim(name, driver, disk string) *resourceapi.ResourceClaim {
	claim := &resourceapi.ResourceClaim{ObjectMeta: named(name)}
	claim.Status.Allocation = new(resourceapi.AllocationResult)
	claim.Status.Allocation.Devices.Results = []resourceapi.DeviceRequestAllocationResult{{Driver: driver, Pool: "a", Device: model.DiskID(disk).Short()}}
	return claim
}

func TestOtherDoorsWaitFromAResourceClaimsReserveUntilItsDiskIsWithdrawn(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", threeDoors(3), filePool("fast", 100))
	others := func(reason string) {
		t.Helper()
		c.filters(c.pod("claim", claimOf("disk", "raw", 5)), "a", reason)
		c.filters(c.needsOf(podByLimit("limit", "", 1)), "a", reason)
		c.filters(c.pod("file", claimOf("file", "fast", 5)), "a", "")
		c.filters(c.claimantOf("another"), "a", "")
	}
	const waits = "ResourceClaims were promised"
	needs := c.claimantOf("chooser")
	c.mustReserve(needs, "a")
	others(waits)
	c.Unreserve(needs, "a")
	others("")
	c.mustReserve(needs, "a")
	c.Observe(allocatedClaim("chooser", v1alpha1.DRADriverName, threeDoors(3).Disks[2].ID))
	others(waits)
	c.Observe(storageOf("a", nil, threeDoors(2), filePool("fast", 100)))
	others("")

	c.mustReserve(c.claimantOf("trainer"), "a")
	c.Observe(allocatedClaim("trainer", "gpu.example.com", "gpu"))
	others("")
}

func TestAResourceClaimWaitsOnlyWhereItSharesDisksWithAnUnsettledDoor(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", threeDoors(3))
	c.addNode("b", rawPool(3))
	c.Observe(nodeOf("no-agent"))
	c.mustReserve(c.pod("on-b", claimOf("on-b", "raw", 5)), "b")
	c.filters(c.claimantOf("chooser"), "b", "")
	c.filters(c.claimantOf("chooser"), "no-agent", "")
	byLimit := c.needsOf(podByLimit("limit", "", 1))
	c.mustReserve(byLimit, "a")
	c.filters(c.claimantOf("chooser"), "a", "promised by limit")
	c.Unreserve(byLimit, "a")
	c.mustReserve(c.pod("on-a", claimOf("on-a", "raw", 5)), "a")
	c.filters(c.claimantOf("chooser"), "a", "claims were promised")
}

func TestADiskThatIsAllocatedWhileItIsWipedGoesToNoLimit(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", threeDoors(0))
	report := storageOf("a", nil, threeDoors(0))
	report.Status.Disks = []v1alpha1.DiskStatus{{ID: "wiped", Pool: "raw", State: string(model.DiskWiping)}}
	c.Observe(report)
	byLimit := func(reason string) { t.Helper(); c.filters(c.needsOf(podByLimit("limit", "", 1)), "a", reason) }
	byLimit("")
	c.Observe(allocatedClaim("chooser", v1alpha1.DRADriverName, "wiped"))
	byLimit("ResourceClaims were promised")
	report = report.DeepCopy()
	report.Spec.Allocated = []string{model.DiskID("wiped").Short()}
	c.Observe(report)
	byLimit("1 disk missing")
}

func TestAnAllocationFromAStaleSliceIsRefused(t *testing.T) {
	c := newCluster(t)
	c.addNode("a", threeDoors(1))
	report := storageOf("a", nil, threeDoors(1))
	report.Status.Disks = []v1alpha1.DiskStatus{
		{ID: "claimed", Pool: "raw", Door: v1alpha1.DoorCSI},
		{ID: "limited", Pool: "raw", Door: v1alpha1.DoorDevicePlugin, HolderUID: "pod"},
		{ID: "shared", Pool: "raw", Door: v1alpha1.DoorDRA},
		{ID: "free", Pool: "raw"},
	}
	c.Observe(report)
	for disk, refused := range map[string]bool{"claimed": true, "limited": true, "shared": false, "free": false} {
		if err := c.checkAllocation(allocatedClaim("c", v1alpha1.DRADriverName, disk).Status.Allocation); (err != nil) != refused {
			t.Errorf("disk %s: got %v", disk, err)
		}
	}
}

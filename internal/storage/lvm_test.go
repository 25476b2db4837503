//go:build root

package storage_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"sigs.k8s.io/yaml"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/guest/wire"
)

// These run the real lvm in either lane. Outside the guest, its volumes have no devices.

// lvmDisks returns disks that have that many MiB for volumes.
func lvmDisks(t *testing.T, sizes ...int64) (disks []*testbed.Disk) {
	for _, size := range sizes {
		disks = append(disks, testbed.NewDisk(t, size*units.Mi+lvm2.HeaderBytes))
	}
	t.Cleanup(func() { testbed.Deactivate(t, disks...) })
	return disks
}

func toolOn(disks []*testbed.Disk) lvm2.Tool {
	tool := lvm2.Tool{NoDriver: !wire.InGuest()}
	for _, d := range disks {
		if d.Path != "" {
			tool.Devices = append(tool.Devices, d.Path)
		}
	}
	return tool
}

func lvmPool(spec string, disks ...*testbed.Disk) v1alpha1.Pool {
	p := wholePool("p", "", disks...)
	if p.Spec.Whole = nil; len(disks) == 0 {
		p.Spec.Disks = nil
	}
	must(0, yaml.UnmarshalStrict([]byte("{"+spec+"}"), &p.Spec.LVM))
	return p
}

func (n *node) allocate(name string, mebibytes int64) model.Volume {
	n.t.Helper()
	v, err := n.Volumes.Create(n.t.Context(), rawDemand(name, mebibytes))
	check(n.t, err)
	return v
}

func (n *node) capacity() placement.Pool {
	capacity, _ := n.Capacity().Pool("p")
	return capacity
}

func (n *node) awaitCapacity(mebibytes int64) {
	n.t.Helper()
	testbed.Eventually(n.t, func() error {
		if capacity := n.capacity(); capacity.FreeBytes() != mebibytes*units.Mi {
			return fmt.Errorf("the space is %+v, want %d MiB free", capacity, mebibytes)
		}
		return nil
	})
}

func wantMessage(t *testing.T, err error, part string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), part) {
		t.Errorf("got %v, want an error with %q", err, part)
	}
}

func TestLVMHasExactlyTheSpaceThatPlacementPromises(t *testing.T) {
	for _, spec := range []string{"", "span: true", "stripes: 2"} {
		t.Run(spec, func(t *testing.T) {
			disks := lvmDisks(t, 64, 96, 40)
			n, random := newNode(t, lvmPool(spec, disks...)), rand.New(rand.NewPCG(1, 2))
			for i := 0; n.capacity().LargestBytes() > 0; i++ {
				d := rawDemand(fmt.Sprint("v", i), 0)
				d.Bytes = n.capacity().LargestBytes() + 1
				_, err := n.Volumes.Create(t.Context(), d)
				wantMisfit(t, err)

				d.Bytes = min(d.Bytes-1, 1+random.Int64N(110*units.Mi))
				plan := must(placement.Fit(n.Capacity(), placement.Request{Claims: []placement.Demand{d}}))
				if v := must(n.Volumes.Create(t.Context(), d)); v.SizeBytes != plan.Volumes[0].SizeBytes {
					t.Errorf("%d bytes became %d, and placement said %d", d.Bytes, v.SizeBytes, plan.Volumes[0].SizeBytes)
				}
				for _, pv := range must(toolOn(disks).Report(t.Context()))[0].Disks {
					id := ids(disks[slices.IndexFunc(disks, func(d *testbed.Disk) bool { return d.Path == pv.Path })])[0]
					if want := (placement.Disk{ID: string(id), Bytes: pv.FreeBytes}); !slices.Contains(plan.Left.Pools[0].Disks, want) || !slices.Contains(n.capacity().Disks, want) {
						t.Fatalf("lvm has %v; placement said %v, and the pool says %v", want, plan.Left.Pools[0].Disks, n.capacity().Disks)
					}
				}
			}
		})
	}
}

func TestLVMPoolGrowsWhenAMatchingDiskAppears(t *testing.T) {
	disks := lvmDisks(t, 32, 64, 32)
	testbed.Command(t, "mkfs.ext4", "-q", disks[2].Path)
	disks[1].Unplug(t)
	n := newNode(t)
	preview := must(n.View().Preview(t.Context(), []v1alpha1.Pool{lvmPool("", disks...)}))
	if capacity := preview.Capacity().Pools[0]; capacity.FreeBytes() != 32*units.Mi {
		t.Errorf("the preview has the space %+v", capacity)
	}
	wantZeros(t, disks[0].Path)
	n.setPools(lvmPool("", disks...))
	n.run()
	n.awaitCapacity(32)
	disks[1].Attach(t)
	n.setPools(lvmPool("", disks...)) // The link came after the uevent.
	n.awaitCapacity(96)
	testbed.Command(t, "e2fsck", "-fn", disks[2].Path)
	wantError(t, n.Disks.Wipes.Request(t.Context(), disks[0].Path, func(_, _ int64) {}), model.ErrInUse)
}

func TestLVMKeepsSpreadClaimsOnDifferentDisks(t *testing.T) {
	disks := lvmDisks(t, 200, 16)
	n := newNode(t, lvmPool("", disks...))
	data, wal, third := rawDemand("data", 8), rawDemand("wal", 8), rawDemand("third", 8)
	data.Spread, wal.Spread, third.Spread = "db", "db", "db"
	if both := must(n.Volumes.Reserve(t.Context(), []placement.Demand{data, wal})); both[0].Disk == both[1].Disk {
		t.Errorf("both are on %s", both[0].Disk)
	}
	must(n.Volumes.Create(t.Context(), data))
	must(n.Volumes.Create(t.Context(), wal))
	_, err := n.Volumes.Create(t.Context(), third)
	wantMessage(t, err, v1alpha1.SpreadAnnotation)
	wantMessage(t, n.Drains.Start(t.Context(), disks[1].Path), "no space for ns/wal")
}

func TestLVMVolumesReturnFromTheirTagsWhenTheRootIsLost(t *testing.T) {
	disks := lvmDisks(t, 32, 32)
	n := newNode(t, lvmPool("", disks...))
	d := rawDemand("v_tmeta.--x", 5)
	d.ClaimName, d.Class, d.Spread, d.Limits.ReadIOPS = "--yes, @é#41 /x", "fast", "db", 7
	want := must(n.Volumes.Create(t.Context(), d))
	n.close()
	check(t, os.RemoveAll(n.config.Root))

	n.config.NodeID = "another"
	n.open()
	n.setPools(lvmPool("", disks...))
	n.await(disks[0], model.DiskForeign)
	n.close()
	n.config.NodeID = ""
	n.open()
	got := must(n.Volumes.Get(d.Name))
	if want.Rebuilt, want.FillDue = true, true; got != want {
		t.Errorf("found %+v, want %+v", got, want)
	}
	n.awaitCapacity(56)
}

func TestLVMLosesOnlyTheVolumesOfADeadDisk(t *testing.T) {
	disks := lvmDisks(t, 64, 32)
	n := newNode(t, lvmPool("", disks...))
	n.allocate("a", 48)
	n.allocate("b", 16)
	restart := func(change func(testing.TB)) {
		n.close()
		testbed.Deactivate(t, disks...)
		change(t)
		n.open()
	}
	wantStates := func(want ...model.VolumeState) {
		t.Helper()
		for i, v := range must(n.View().Volumes()) {
			if v.State != want[i] {
				t.Errorf("volume %s is %s (%s), want %s", v.Name, v.State, v.Reason, want[i])
			}
		}
	}
	dead := string(ids(disks[1])[0])
	restart(disks[1].Unplug)
	wantStates(model.VolumeReady, model.VolumeMissing)
	_, err := n.Volumes.Create(t.Context(), rawDemand("c", 4))
	wantMessage(t, err, dead+" is missing")
	wantMessage(t, n.Drains.Start(t.Context(), dead), "holds ns/b")

	restart(disks[1].Attach)
	wantStates(model.VolumeReady, model.VolumeReady)

	restart(disks[1].Unplug)
	check(t, n.Volumes.Delete(t.Context(), "b"))
	check(t, n.Drains.Start(t.Context(), dead))
	check(t, n.Drains.Follow(t.Context(), dead, func(model.Disk) {}))
	n.allocate("c", 16)
	disks[1].Attach(t)
	check(t, n.Drains.Start(t.Context(), dead))
	n.await(disks[1], model.DiskDrained)
	wantZeros(t, disks[1].Path)
}

func TestLVMFinishesNoDeletionOnANewVolumeOfTheSameName(t *testing.T) {
	disks := lvmDisks(t, 64)
	n := newNode(t, lvmPool("", disks...))
	n.allocate("a", 8)
	n.allocate("b", 8)
	n.close()
	testbed.Deactivate(t, disks...)
	disks[0].Unplug(t)
	n.open()
	check(t, errors.Join(n.Volumes.Delete(t.Context(), "a"), n.Volumes.Delete(t.Context(), "b")))

	// The group returns, and its deletions wait at the first.
	held, release, done := make(chan struct{}), make(chan struct{}), make(chan error)
	go n.Volumes.IfIdle("a", func(ledger.Volume) { close(held); <-release })
	<-held
	disks[0].Attach(t)
	go func() { done <- n.SetPools(t.Context(), []v1alpha1.Pool{lvmPool("", disks...)}) }()
	n.awaitCapacity(48)
	time.Sleep(time.Second)
	check(t, n.Volumes.Delete(t.Context(), "b"))
	n.allocate("b", 8)
	close(release)
	check(t, <-done)
	if left := n.View().VolumeNames(); !slices.Equal(left, []string{"b"}) {
		t.Errorf("the volumes are %v, want only the new b", left)
	}
}

func TestLVMSetsAsideADiskThatWasForgottenAndReturns(t *testing.T) {
	disks := lvmDisks(t, 32, 16)
	n := newNode(t, lvmPool("", disks...))
	dead := n.allocate("v", 32).Disk
	testbed.Deactivate(t, disks...)
	writeAt(t, disks[0].Path, 20*units.Mi)
	disks[0].Unplug(t)
	check(t, n.Volumes.Disown(t.Context(), "v"))
	check(t, n.Drains.Start(t.Context(), dead))
	n.awaitCapacity(16)
	check(t, n.Drains.Follow(t.Context(), dead, func(model.Disk) {}))
	disks[0].Attach(t)
	n.setPools(lvmPool("", disks...))
	n.await(disks[0], model.DiskSetAside)
	wantData(t, disks[0].Path)
	disks[0].Unplug(t)
}

func TestLVMKeepsAForgottenVolumeThroughARefusedDrain(t *testing.T) {
	disks := lvmDisks(t, 32, 16)
	n := newNode(t, lvmPool("", disks...))
	dead := n.allocate("forgotten", 32).Disk
	n.allocate("wanted", 16)
	n.close()
	testbed.Deactivate(t, disks...)
	writeAt(t, disks[0].Path, 20*units.Mi)
	for _, d := range disks {
		d.Unplug(t)
	}
	n.open()
	check(t, n.Volumes.Disown(t.Context(), "forgotten"))
	wantError(t, n.Drains.Start(t.Context(), dead), model.ErrRefused)
	for _, d := range disks {
		d.Attach(t)
	}
	n.setPools(lvmPool("", disks...))
	if lvs := must(toolOn(disks).Report(t.Context()))[0].Volumes; len(lvs) != 2 || len(n.View().VolumeNames()) != 2 {
		t.Errorf("lvm has %v, and the ledger %v", lvs, n.View().VolumeNames())
	}
	wantData(t, disks[0].Path)
}

func TestLVMRefusesWhatItHasNoSpaceFor(t *testing.T) {
	disks := lvmDisks(t, 32, 32)
	n := newNode(t, lvmPool("", disks...))
	first := n.allocate("a", 20)
	n.allocate("b", 20)
	before := n.capacity()
	err := n.Drains.Start(t.Context(), first.Disk)
	wantError(t, err, model.ErrRefused)
	wantMessage(t, err, "no space for ns/a: that needs 20Mi")
	_, err = n.Volumes.Expand(t.Context(), "a", 36*units.Mi, 0)
	wantError(t, err, model.ErrOutOfRange)
	_, err = n.Volumes.Create(t.Context(), placement.Demand{Name: "c", Pool: "p", Bytes: 5 * units.Mi, LimitBytes: 6 * units.Mi})
	wantMessage(t, err, "up to 8Mi")
	if now := n.capacity(); !slices.Equal(now.Disks, before.Disks) {
		t.Errorf("the space went from %v to %v", before.Disks, now.Disks)
	}
	if v := must(n.Volumes.Expand(t.Context(), "a", 29*units.Mi, 0)); v.SizeBytes != 32*units.Mi || v.Disk != first.Disk {
		t.Errorf("it grew to %+v", v)
	}
}

func TestLVMFinishesAKilledJoinOrDismissal(t *testing.T) {
	for _, point := range []failpoint.Point{failpoint.JoinRecorded, failpoint.JoinMade} {
		t.Run(string(point), func(t *testing.T) {
			disks := lvmDisks(t, 32, 32)
			n := newNode(t)
			n.crash(point, "pool", string(must(yaml.Marshal(lvmPool("", disks...)))))
			n.open()
			n.run()
			n.awaitCapacity(64)
		})
	}
	for _, point := range []failpoint.Point{failpoint.DrainRecorded, failpoint.DrainEmptied, failpoint.DrainReleased, failpoint.WipeAdvanced} {
		t.Run(string(point), func(t *testing.T) {
			disks := lvmDisks(t, 32)
			n := newNode(t, lvmPool("", disks...))
			n.crash(point, "drain", disks[0].Path)
			n.open()
			n.run()
			n.await(disks[0], model.DiskDrained)
			wantZeros(t, disks[0].Path)
			if point == failpoint.WipeAdvanced {
				check(t, n.Disks.Wipes.Request(t.Context(), disks[0].Path, func(_, _ int64) {}))
				n.awaitCapacity(32)
			}
		})
	}
}

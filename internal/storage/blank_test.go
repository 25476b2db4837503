//go:build root

package storage_test

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"testing"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/grants"
	"berth.io/berth/internal/testbed"
)

// unsampled is an offset that only a full read reaches.
const unsampled = 9*units.Mi + 500*units.Ki

func everyDoor(afterUse v1alpha1.AfterUse, disks ...*testbed.Disk) v1alpha1.Pool {
	p := wholePool("p", afterUse, disks...)
	p.Spec.Whole.Via = append(p.Spec.Whole.Via, v1alpha1.DoorDRA)
	return p
}

func (n *node) grant(d *testbed.Disk, fsType string) error {
	return n.Claims.Grant(n.t.Context(), grants.ResourceClaim{UID: "claim", Name: "claim", Disks: map[model.DiskID]string{ids(d)[0]: fsType}})
}

// rawDoors ask for a disk of pool p raw, each in its own way.
func rawDoors() map[string]func(*node, *testbed.Disk) error {
	return map[string]func(*node, *testbed.Disk) error{
		"claim": func(n *node, _ *testbed.Disk) error {
			_, err := n.Volumes.Create(n.t.Context(), placement.Demand{Name: "raw", Pool: "p"})
			return err
		},
		"limit": func(n *node, d *testbed.Disk) error {
			check(n.t, os.MkdirAll(n.podDir("pod"), 0o700))
			return n.Pods.Bind(n.t.Context(), "pod", "p", ids(d))
		},
		"ResourceClaim": func(n *node, d *testbed.Disk) error { return n.grant(d, "") },
	}
}

func (n *node) wantFinding(text string) {
	n.t.Helper()
	if findings := fmt.Sprint(n.findings()); !strings.Contains(findings, text) {
		n.t.Errorf("check finds %s, want %q", findings, text)
	}
}

func (n *node) wipe(d *testbed.Disk) {
	n.t.Helper()
	check(n.t, n.Disks.Wipes.Request(n.t.Context(), d.Path, func(_, _ int64) {}))
}

func TestASampleOfTheWholeDiskRefusesOneWithData(t *testing.T) {
	disk := testbed.NewDisk(t, 64*units.Gi)
	writeAt(t, disk.Path, 48*units.Gi)
	n := newNode(t, wholePool("p", v1alpha1.AfterUseWipe, disk))
	_, err := n.Volumes.Create(t.Context(), demand("v"))
	if wantMisfit(t, err); n.disk(disk).State != model.DiskForeign {
		t.Errorf("the disk is %+v", n.disk(disk))
	}
}

func TestOneByteAnywhereKeepsADiskFromRawUse(t *testing.T) {
	for door, take := range rawDoors() {
		t.Run(door, func(t *testing.T) {
			disk := testbed.NewDisk(t, diskBytes)
			writeAt(t, disk.Path, unsampled)
			n := newNode(t, everyDoor(v1alpha1.AfterUseWipe, disk))
			if err := take(n, disk); err == nil {
				t.Fatal("the disk was handed over")
			}
			// What was found is not forgotten, or a filesystem could be made over it.
			n.close()
			disk.Unplug(t)
			disk.Attach(t)
			n.open()
			n.run()
			n.await(disk, model.DiskSetAside)
			_, err := n.Volumes.Create(t.Context(), demand("v"))
			wantMisfit(t, err)
			n.wantFinding(fmt.Sprint("data at byte ", unsampled))
			wantData(t, disk.Path)

			n.wipe(disk)
			check(t, take(n, disk))
		})
	}
}

func TestADamagedRecordOfReadsLetsNoFilesystemOverwriteWhatTheyFound(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	writeAt(t, disk.Path, unsampled)
	n := newNode(t, wholePool("p", v1alpha1.AfterUseWipe, disk))
	wantMisfit(t, rawDoors()["claim"](n, disk))
	n.close()
	check(t, os.Truncate(n.config.Root+"/storage/blank.json", 40))
	n.wantFinding("blank.json")
	n.open()
	_, err := n.Volumes.Create(t.Context(), demand("v"))
	wantMisfit(t, err)
	wantData(t, disk.Path)
	n.wipe(disk)
}

func TestAWriteAfterTheFullReadStartsItAgain(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	n := newNode(t, wholePool("p", v1alpha1.AfterUseWipe, disk))
	take := rawDoors()["claim"]
	check(t, take(n, disk))
	check(t, n.Volumes.Delete(t.Context(), "raw"))
	n.await(disk, model.DiskPooled)
	writeAt(t, disk.Path, unsampled)
	wantMisfit(t, take(n, disk))
	wantData(t, disk.Path)
	n.wipe(disk)
}

func TestANewDiskIsReadInTheBackground(t *testing.T) {
	disk := testbed.NewDisk(t, 160*units.Mi)
	writeAt(t, disk.Path, 140*units.Mi+unsampled)
	n := newNode(t, wholePool("p", v1alpha1.AfterUseWipe, disk))
	n.run()
	n.await(disk, model.DiskSetAside)

	// Whoever put the data there may also take it away.
	f := must(os.OpenFile(disk.Path, os.O_WRONLY|os.O_SYNC, 0))
	must(f.WriteAt(make([]byte, units.Ki), 140*units.Mi+unsampled))
	check(t, f.Close())
	n.setPools(wholePool("p", v1alpha1.AfterUseWipe, disk))
	n.await(disk, model.DiskPooled)
	n.close()
}

func TestALongReadHoldsUpRawVolumesAlone(t *testing.T) {
	small, large := testbed.NewDisk(t, 2*units.Gi), testbed.NewDisk(t, units.Ti)
	n := newNode(t, wholePool("p", v1alpha1.AfterUseWipe, small, large))
	must(n.Volumes.Create(t.Context(), demand("filesystem")))
	_, err := n.Volumes.Create(t.Context(), placement.Demand{Name: "raw", Pool: "p"})
	if !strings.Contains(fmt.Sprint(err), "being read in full") || len(n.View().Records()) != 1 {
		t.Errorf("got %v, and the volumes %+v", err, n.View().Records())
	}
}

func TestARawDiskThatReturnsWithANewIDIsNotFormatted(t *testing.T) {
	disk, renamed := testbed.NewDisk(t, diskBytes), testbed.NewDisk(t, diskBytes)
	n := newNode(t, wholePool("p", v1alpha1.AfterUseWipe, disk))
	check(t, rawDoors()["claim"](n, disk))
	n.pull(disk)
	writeAt(t, renamed.Path, unsampled)
	n.open()
	n.setPools(wholePool("p", v1alpha1.AfterUseWipe, disk, renamed))
	_, err := n.Volumes.Create(t.Context(), demand("v"))
	wantMisfit(t, err)
	wantData(t, renamed.Path)
	disk.Attach(t)
}

func TestAKeptFilesystemsFreeBlocksGoToNoRawTenantUnread(t *testing.T) {
	disk := testbed.NewDisk(t, diskBytes)
	n := newNode(t, everyDoor(v1alpha1.AfterUseKeep, disk))
	check(t, n.grant(disk, placement.Ext4))
	check(t, n.Claims.Vacate(t.Context(), "claim"))
	n.run()
	n.await(disk, model.DiskKept)
	wantError(t, n.grant(disk, ""), model.ErrUnavailable)
	if offers := n.View().Offers(plugin); len(offers) > 0 {
		t.Errorf("the offers are %+v", offers)
	}
	check(t, n.grant(disk, placement.Ext4))
}

func TestNoRawLVMVolumeGetsExtentsThatHoldData(t *testing.T) {
	disks := lvmDisks(t, 96)
	const at = 70*units.Mi + unsampled
	writeAt(t, disks[0].Path, at)
	n := newNode(t, lvmPool("", disks...))
	_, err := n.Volumes.Create(t.Context(), rawDemand("raw", 96))
	wantMisfit(t, err)
	if d := n.disk(disks[0]); d.State != model.DiskSetAside || !bytes.HasPrefix(must(os.ReadFile(disks[0].Path))[at:], []byte("precious")) {
		t.Errorf("the disk is %+v, or its data is gone", d)
	}
	n.wantFinding(fmt.Sprint("data at byte ", at))
	check(t, n.ConfirmDisk(t.Context(), disks[0].Path))
	n.awaitCapacity(96)
}

func TestAnLVMVolumesOwnDataIsNoReasonToSetItsDiskAside(t *testing.T) {
	disks := lvmDisks(t, 96)
	n := newNode(t, lvmPool("", disks...))
	// An encrypted volume shows no old data, and so does not wait for the read.
	first := rawDemand("first", 48)
	first.Encrypted = true
	must(n.Volumes.Create(t.Context(), first))
	writeAt(t, disks[0].Path, 20*units.Mi+unsampled)
	n.allocate("raw", 48)
}

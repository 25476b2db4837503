//go:build root

package storage_test

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/testbed"
	"berth.io/berth/internal/testbed/sysfstree"
)

func blank(context.Context, inventory.Disk) inventory.Verdict {
	return inventory.Verdict{State: inventory.Free}
}

// simulatedNode has the tree's disks, and no Pool yet.
func simulatedNode(t *testing.T, tree *sysfstree.Tree, inspect func(context.Context, inventory.Disk) inventory.Verdict) *node {
	n := newNode(t)
	n.close()
	n.config.Inventory = inventory.New(inventory.Options{Sys: tree.Sys, Dev: tree.Dev, Proc: tree.Proc, Inspect: inspect})
	n.open()
	return n
}

func everyDisk() v1alpha1.Pool {
	p := wholePool("p", v1alpha1.AfterUseWipe)
	p.Spec.Disks.Paths = []string{"/dev/[sv]d?"}
	return p
}

func (n *node) wantStates(want ...model.DiskState) {
	n.t.Helper()
	disks := must(n.View().Disks(n.t.Context()))
	if !slices.EqualFunc(disks, want, func(d model.Disk, state model.DiskState) bool { return d.State == state }) {
		n.t.Errorf("the disks are %+v, want %v", disks, want)
	}
}

func TestTwinsAreLeftAloneAndTwoPathsCountOnce(t *testing.T) {
	tree := sysfstree.New(t)
	tree.Virtio(sysfstree.Disk{Name: "vda", Serial: "same", Slot: 1})
	tree.Virtio(sysfstree.Disk{Name: "vdb", Serial: "same", Slot: 2})
	tree.SAS(sysfstree.Disk{Name: "sda", WWID: "naa.5000c500a1b2c3d4", Serial: "s", Slot: 3})
	tree.SAS(sysfstree.Disk{Name: "sdb", WWID: "naa.5000c500a1b2c3d4", Serial: "s", Slot: 4})
	n := simulatedNode(t, tree, blank)
	n.setPools(everyDisk())
	if disks := n.Capacity().Pools[0].Disks; len(disks) != 1 || disks[0].ID != "wwid:naa.5000c500a1b2c3d4" {
		t.Errorf("the free disks are %v", disks)
	}
	if err := n.Disks.Wipes.Request(t.Context(), "/dev/vda", nil); err == nil {
		t.Error("a twin was wiped")
	}
}

func TestADiskWhoseProbeHangsOrFailsHoldsUpNoOther(t *testing.T) {
	tree := sysfstree.New(t)
	for slot, name := range []string{"vda", "vdb", "vdc"} {
		tree.Virtio(sysfstree.Disk{Name: name, Serial: name, Slot: slot})
	}
	answer := make(chan struct{})
	n := simulatedNode(t, tree, func(ctx context.Context, d inventory.Disk) inventory.Verdict {
		if d.Name == "vdc" {
			return blank(ctx, d)
		}
		if d.Name == "vda" {
			<-answer
		}
		return inventory.Verdict{State: inventory.Unknown, Cause: inventory.ProbeFailed}
	})
	set := make(chan error)
	go func() { set <- n.SetPools(t.Context(), []v1alpha1.Pool{everyDisk()}) }()
	testbed.Eventually(t, func() error {
		if offers := n.View().Offers(plugin); len(offers) != 1 {
			return fmt.Errorf("the offers are %v", offers)
		}
		return nil
	})
	must(n.Volumes.Reserve(t.Context(), []placement.Demand{demand("v")}))
	close(answer)
	check(t, <-set)
	n.wantStates(model.DiskUnknown, model.DiskUnknown, model.DiskHeld)
}

func TestAHeldDiskThatReturnsWithANewIDGoesToNoOther(t *testing.T) {
	tree := sysfstree.New(t)
	tree.Virtio(sysfstree.Disk{Name: "vda", Serial: "old", Slot: 1})
	n := simulatedNode(t, tree, func(ctx context.Context, d inventory.Disk) inventory.Verdict {
		if d.Serial == "old" {
			return blank(ctx, d)
		}
		return inventory.Verdict{State: inventory.Foreign, Cause: inventory.UnrecognizedData}
	})
	p := everyDisk()
	p.Spec.Disks.AllowUnrecognizedData = true
	n.setPools(p)
	check(t, os.MkdirAll(n.podDir("pod"), 0o700))
	check(t, n.Pods.Bind(t.Context(), "pod", "p", []model.DiskID{n.View().Offers(plugin)[0].ID}))
	rename := func(serial string) {
		tree.Remove("vda")
		tree.Virtio(sysfstree.Disk{Name: "vda", Serial: serial, Slot: 1})
		n.setPools(p)
	}
	rename("new")
	n.wantStates(model.DiskSetAside, model.DiskMissing)
	rename("old")
	n.wantStates(model.DiskHeld)
}

func TestARawDiskKnownOnlyByItsSlotIsSetAsideUntilConfirmed(t *testing.T) {
	tree := sysfstree.New(t)
	tree.Virtio(sysfstree.Disk{Name: "vda", Slot: 1})
	n := simulatedNode(t, tree, blank)
	n.setPools(everyDisk())
	id := n.View().Offers(plugin)[0].ID
	check(t, n.Pods.Reserve(t.Context(), plugin, "p", []model.DiskID{id}))

	move := func(slot int) {
		tree.Remove("vda")
		tree.Virtio(sysfstree.Disk{Name: "vda", Slot: slot})
		n.setPools(everyDisk())
	}
	move(2)
	n.wantStates(model.DiskSetAside, model.DiskMissing)
	move(1)
	n.wantStates(model.DiskSetAside)
	check(t, n.ConfirmDisk(t.Context(), "/dev/vda"))
	n.wantStates(model.DiskHeld)
}

// inSlot plugs a real disk in as a virtio disk with no serial, after a reboot if it was there before.
func (n *node) inSlot(tree *sysfstree.Tree, disk *testbed.Disk, meanwhile func()) {
	if n.pull(disk); n.config.Inventory != nil {
		tree.Remove("vda")
	}
	meanwhile()
	disk.Attach(n.t)
	tree.Virtio(sysfstree.Disk{Name: "vda", Slot: 1})
	tree.Back("vda", disk.Path)
	n.config.Inventory = inventory.New(inventory.Options{Sys: tree.Sys, Dev: tree.Dev, Proc: tree.Proc})
	n.open()
}

func TestADiskWithNoSerialIsProvedByItsFilesystem(t *testing.T) {
	tree, disk, n := sysfstree.New(t), testbed.NewDisk(t, diskBytes), newNode(t)
	n.inSlot(tree, disk, func() {})
	n.setPools(everyDisk())
	must(n.Volumes.Create(t.Context(), demand("v")))
	n.inSlot(tree, disk, func() {})
	n.wantStates(model.DiskHeld)
	check(t, n.stageOnce(func() {}))

	var own []byte
	n.inSlot(tree, disk, func() {
		own = must(os.ReadFile(disk.File))
		testbed.Command(t, "mkfs.ext4", "-q", "-F", disk.File)
	})
	n.wantStates(model.DiskSetAside)
	wantError(t, n.stageOnce(func() {}), model.ErrMissing)

	// The mirror knows the UUID too.
	n.inSlot(tree, disk, func() {
		overwrite(t, disk.File, own)
		check(t, os.Remove(n.ledgerPath()))
	})
	check(t, n.stageOnce(func() {}))
}

func TestARawDiskWithNoSerialIsNotProvedByItsTenantsFilesystem(t *testing.T) {
	tree, disk, n := sysfstree.New(t), testbed.NewDisk(t, diskBytes), newNode(t)
	n.inSlot(tree, disk, func() {})
	n.setPools(everyDisk())
	must(n.Volumes.Create(t.Context(), placement.Demand{Name: "v", Pool: "p"}))
	check(t, n.stageOnce(func() { testbed.Command(t, "mkfs.ext4", "-q", disk.Path) }))
	n.inSlot(tree, disk, func() {})
	n.wantStates(model.DiskSetAside)
	check(t, n.ConfirmDisk(t.Context(), "/dev/vda"))
	check(t, n.stageOnce(func() {}))
}

func TestAHeldDiskThatIsAttachedAgainWaitsForItsMultipathMap(t *testing.T) {
	tree, path := sysfstree.New(t), sysfstree.Disk{Name: "sda", WWID: "naa.5000c500a1"}
	tree.SAS(path)
	n := simulatedNode(t, tree, blank)
	n.setPools(everyDisk())
	check(t, n.Pods.Reserve(t.Context(), plugin, "p", []model.DiskID{"wwid:naa.5000c500a1"}))
	// One that is in use already stays so.
	tree.Multipathd()
	n.setPools(everyDisk())
	n.wantStates(model.DiskHeld)

	tree.Remove("sda")
	tree.SAS(path)
	tree.Udev("sda", time.Minute, "DM_MULTIPATH_DEVICE_PATH=1")
	n.setPools(everyDisk())
	n.wantStates(model.DiskUnknown)
	wantMessage(t, n.ConfirmDisk(t.Context(), "/dev/sda"), "multipathd")
	tree.Mapper("dm-0", "mpatha", "mpath-35000c500a1", "sda")
	n.setPools(everyDisk())
	n.wantStates(model.DiskHeld)
}

func TestDisksThatNoPoolSelectsAreDescribedWithoutBeingOpened(t *testing.T) {
	tree := sysfstree.New(t)
	for slot, name := range []string{"vda", "vdb", "vdc"} {
		tree.Virtio(sysfstree.Disk{Name: name, Serial: name, Slot: slot})
	}
	tree.Partition("vda", "vda1", 1)
	check(t, os.WriteFile(tree.Proc+"/swaps", []byte(tree.Dev+"/vdb partition 1 0 -2\n"), 0o600))
	var opened atomic.Int32
	n := simulatedNode(t, tree, func(ctx context.Context, d inventory.Disk) inventory.Verdict { opened.Add(1); return blank(ctx, d) })
	var states []model.DiskState
	for _, d := range n.View().Unselected() {
		states = append(states, d.State)
	}
	if !slices.Equal(states, []model.DiskState{model.DiskForeign, model.DiskForeign, model.DiskUnselected}) || opened.Load() > 0 {
		t.Errorf("the disks are %v, and %d were opened", states, opened.Load())
	}
	preview := must(n.View().Preview(t.Context(), []v1alpha1.Pool{everyDisk()}))
	if d := must(preview.Disks(t.Context(), "/dev/vdc"))[0]; d.State != model.DiskPooled {
		t.Errorf("a preview shows %+v", d)
	}
}

func TestADiskWithNoSerialIsProvedByItsLUKSHeaderOrPhysicalVolume(t *testing.T) {
	before := inventory.Observation{Attachment: "first boot"}
	for label, record := range map[string]ledger.Disk{"crypto_LUKS:a": {Label: "crypto_LUKS:a"}, "LVM2_member:a": {Member: ledger.Member{UUID: "a"}}} {
		record.Content, record.Attachment, record.Seen = ledger.Used, before.Attachment, before
		for signatures, want := range map[string]string{label: "second boot", label + "b": "first boot", "": "first boot"} {
			got := disks.Examination{Record: record}.Conclude(inventory.Observation{Attachment: "second boot", Signatures: signatures})
			if got.Attachment != want || (got.Doubt == ledger.Doubt{}) != (signatures == label) {
				t.Errorf("%s, with the signatures %q, gives %+v", label, signatures, got)
			}
		}
	}
}

func TestAUUIDThatACopyHasTooProvesNoDiskThatHasNoSerial(t *testing.T) {
	for slot, proved := range map[string]bool{"": true, "first boot": false} {
		record := ledger.Disk{Label: "ext4:a", Content: ledger.Used, Attachment: slot, Seen: inventory.Observation{Attachment: "first boot"}}
		got := disks.Examination{Record: record, Twinned: true}.Conclude(inventory.Observation{Attachment: "second boot", Signatures: "ext4:a"})
		testbed.WantEqual(t, "whether the disk of the slot "+slot+" is proved", got.Doubt == ledger.Doubt{}, proved)
	}
}

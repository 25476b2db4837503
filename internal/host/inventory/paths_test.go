package inventory_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"berth.io/berth/internal/host/diskhealth/smart"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/testbed/sysfstree"
)

const sharedWWID, mapUUID = "naa.5000c500a1", "mpath-35000c500a1"

// twoPaths has one disk, as sda and sdb.
func twoPaths(t *testing.T) (*sysfstree.Tree, *inventory.Inventory) {
	tree := sysfstree.New(t)
	tree.SAS(spec{Name: "sda", WWID: sharedWWID, Serial: "A", Slot: 1, Rotational: true})
	tree.SAS(spec{Name: "sdb", WWID: sharedWWID, Serial: "A", Slot: 2, Rotational: true})
	return tree, inventory.New(options(tree))
}

func wantOneDisk(t *testing.T, inv *inventory.Inventory, name string, otherPaths int) inventory.Disk {
	t.Helper()
	disks := scan(t, inv).Disks
	wantNames(t, disks, name)
	if d := disks[0]; d.ID != "wwid:"+sharedWWID || len(d.OtherPaths) != otherPaths {
		t.Fatalf("got %+v, want %s with %d other paths", d, sharedWWID, otherPaths)
	}
	return disks[0]
}

func TestTwoPathsAreOneDisk(t *testing.T) {
	tree, inv := twoPaths(t)
	wantOneDisk(t, inv, "sda", 1)
	if d := lookup(t, inv, "/dev/sdb"); d.Name != "sda" || d.Fault != "" {
		t.Errorf("the second path leads to %+v", d)
	}
	tree.Set("sda", "device/state", "offline")
	wantOneDisk(t, inv, "sdb", 1)
}

func TestAHolderOnEitherPathHoldsTheDisk(t *testing.T) {
	tree, inv := twoPaths(t)
	tree.Mapper("dm-0", "vg-lv", "LVM-x", "sdb")
	if v := inv.Probe(t.Context(), wantOneDisk(t, inv, "sda", 1)); v.Cause != inventory.InUse {
		t.Errorf("got %+v", v)
	}
}

func TestAMultipathMapStandsForItsPathsEvenAsTheyDie(t *testing.T) {
	tree, inv := twoPaths(t)
	tree.Mapper("dm-0", "mpatha", mapUUID, "sda", "sdb")
	for _, step := range []struct {
		dies string
		want inventory.State
	}{{"", inventory.Free}, {"sda", inventory.Free}, {"sdb", inventory.Unknown}} {
		if step.dies != "" {
			tree.Set(step.dies, "device/state", "transport-offline")
			tree.Set(step.dies, "device/wwid", "")
		}
		d := wantOneDisk(t, inv, "dm-0", 2)
		if v := inv.Probe(t.Context(), d); v.State != step.want || !d.Multipath || d.Fabric {
			t.Errorf("without %q: got %+v for %+v", step.dies, v, d)
		}
	}
}

func TestAPathOutsideItsMapIsAFault(t *testing.T) {
	tree, inv := twoPaths(t)
	tree.Mapper("dm-0", "mpatha", mapUUID, "sda")
	if d := wantOneDisk(t, inv, "dm-0", 2); !strings.Contains(d.Fault, "sdb") {
		t.Errorf("got the fault %q", d.Fault)
	}
}

func TestDisksThatCannotBeToldApartAreLeftAlone(t *testing.T) {
	type tree = sysfstree.Tree
	pair := func(add func(*tree, spec), a, b spec) func(*tree) {
		return func(tr *tree) {
			a.Slot, b.Slot = 1, 2
			add(tr, a)
			add(tr, b)
		}
	}
	for name, build := range map[string]func(*tree){
		"one virtio serial":     pair((*tree).Virtio, spec{Name: "vda", Serial: "A"}, spec{Name: "vdb", Serial: "A"}),
		"one USB serial":        pair((*tree).USB, spec{Name: "sda", Serial: "A"}, spec{Name: "sdb", Serial: "A"}),
		"one WWID on USB":       pair((*tree).USB, spec{Name: "sda", WWID: sharedWWID}, spec{Name: "sdb", WWID: sharedWWID}),
		"one WWID on SATA":      pair((*tree).SATA, spec{Name: "sda", WWID: sharedWWID}, spec{Name: "sdb", WWID: sharedWWID}),
		"one WWID, two sizes":   pair((*tree).SAS, spec{Name: "sda", WWID: sharedWWID, Bytes: mib}, spec{Name: "sdb", WWID: sharedWWID}),
		"one WWID, two serials": pair((*tree).NVMe, spec{Name: "nvme0n1", WWID: "eui.1", Serial: "A"}, spec{Name: "nvme1n1", WWID: "eui.1", Serial: "B"}),
		"a twin's partition": func(tr *tree) {
			pair((*tree).Virtio, spec{Name: "vda", Serial: "A"}, spec{Name: "vdb", Serial: "A"})(tr)
			tr.Partition("vda", "vda1", 1)
		},
		"a map over two disks": func(tr *tree) {
			pair((*tree).SAS, spec{Name: "sda", WWID: sharedWWID}, spec{Name: "sdb", WWID: "naa.6"})(tr)
			tr.Mapper("dm-0", "mpatha", mapUUID, "sda", "sdb")
		},
		"overlapping loop devices": func(tr *tree) {
			tr.Loop(spec{Name: "loop0"}, "/srv/disk.img", 0)
			tr.Loop(spec{Name: "loop1"}, "/srv/disk.img", mib)
		},
	} {
		t.Run(name, func(t *testing.T) {
			tr := sysfstree.New(t)
			build(tr)
			inv := inventory.New(options(tr))
			snapshot := scan(t, inv)
			if len(snapshot.Disks) == 0 {
				t.Fatal("no disk is reported")
			}
			for _, d := range snapshot.Disks {
				if v := inv.Probe(t.Context(), d); v.State != inventory.Unknown || v.Cause != inventory.Faulty {
					t.Errorf("%s is %+v", d.Name, v)
				}
				if _, err := snapshot.Find(d.ID); !errors.Is(err, inventory.ErrAmbiguous) {
					t.Errorf("finding %s: %v", d.ID, err)
				}
				_, openErr := inv.Open(d)
				for _, err := range []error{openErr, inv.RemoveHolders(t.Context(), d)} {
					if err == nil || !strings.Contains(err.Error(), "left alone") {
						t.Errorf("%s was not refused: %v", d.Name, err)
					}
				}
			}
		})
	}
}

func TestADeadPathOutsideItsMapIsNoFault(t *testing.T) {
	tree, inv := twoPaths(t)
	tree.Mapper("dm-0", "mpatha", mapUUID, "sda")
	tree.Set("sdb", "device/state", "offline")
	if d := wantOneDisk(t, inv, "dm-0", 2); d.Fault != "" {
		t.Errorf("got the fault %q", d.Fault)
	}
}

func TestSMARTIsAskedByAPathThatWorks(t *testing.T) {
	tree, _ := twoPaths(t)
	tree.Mapper("dm-0", "mpatha", mapUUID, "sda", "sdb")
	tree.Set("sda", "device/state", "transport-offline")
	o, asked := options(tree), ""
	o.SMART = func(_ context.Context, drive smart.Drive) (smart.Report, error) {
		asked = drive.Path
		return smart.Report{}, nil
	}
	inv := inventory.New(o)
	if _, err := inv.SMART(t.Context(), wantOneDisk(t, inv, "dm-0", 2)); err != nil || asked != tree.Dev+"/sdb" {
		t.Errorf("%q was asked: %v", asked, err)
	}
}

func TestAPathIsNotOpenedWhileMultipathdMayClaimIt(t *testing.T) {
	const marked, unmarked = "DM_MULTIPATH_DEVICE_PATH=1", "DM_MULTIPATH_DEVICE_PATH=0"
	tree, inv := twoPaths(t)
	want := func(when string, cause inventory.Cause) {
		t.Helper()
		if v := inv.Probe(t.Context(), lookup(t, inv, "/dev/sda")); v.Cause != cause {
			t.Errorf("%s: got %+v", when, v)
		}
	}
	want("with no multipathd", "")
	tree.Multipathd()
	want("before udev", inventory.Unsettled)
	tree.Udev("sda", time.Minute, unmarked)
	tree.Udev("sdb", -time.Hour, unmarked) // It stays new however slow the test is.
	want("with a new path", inventory.Unsettled)
	tree.Udev("sdb", time.Minute, unmarked)
	want("once multipathd has let it be", "")
	tree.Udev("sdb", time.Minute, marked)
	want("with a marked path", inventory.Unsettled)
	tree.Mapper("dm-0", "mpatha", mapUUID, "sda", "sdb")
	want("with its map", "")
}

func TestOnlyAnIDThatNoOtherMachineRepeatsIsWorldwide(t *testing.T) {
	type tree = sysfstree.Tree
	for name, c := range map[string]struct {
		add       func(*tree, spec)
		disk      spec
		worldwide bool
	}{
		"naa":             {(*tree).SAS, spec{Name: "sda", WWID: sharedWWID}, true},
		"eui":             {(*tree).NVMe, spec{Name: "nvme0n1", WWID: "eui.0025388b"}, true},
		"uuid":            {(*tree).NVMe, spec{Name: "nvme0n1", WWID: "uuid.5f1c"}, true},
		"GCE's local SSD": {(*tree).NVMe, spec{Name: "nvme0n1", WWID: "nvme.1ae0-6e766d655f63617264-6e766d655f63617264-00000001", Model: "nvme_card"}, false},
		"t10":             {(*tree).SAS, spec{Name: "sda", WWID: "t10.Google_EphemeralDisk_local-ssd-0"}, false},
		"t10 by iSCSI":    {(*tree).ISCSI, spec{Name: "sda", WWID: "t10.IET_00010001"}, true},
		"EBS":             {(*tree).NVMe, spec{Name: "nvme0n1", WWID: "nvme.1d0f-766f6c30-416d617a-00000001", Model: "Amazon Elastic Block Store"}, true},
	} {
		tr := sysfstree.New(t)
		c.add(tr, c.disk)
		tr.Partition(c.disk.Name, c.disk.Name+"p1", 1)
		// The ID keeps its form, which ledgers have stored.
		for _, d := range scan(t, inventory.New(options(tr))).Disks {
			if d.Worldwide() != c.worldwide || !strings.HasSuffix(string(d.ID), "wwid:"+c.disk.WWID) {
				t.Errorf("%s: %s is worldwide: %t", name, d.ID, d.Worldwide())
			}
		}
	}
}

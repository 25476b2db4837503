package inventory_test

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed/sysfstree"
)

type facts struct {
	ID            model.DiskID
	Identity      inventory.Identity
	Type          v1alpha1.DiskType
	Model, Serial string
	NUMANode      int
	Fabric        bool
}

func TestEachBusGivesItsDisksFacts(t *testing.T) {
	type tree = sysfstree.Tree
	subsystem := func(transports ...string) func(*tree, spec) {
		return func(tr *tree, d spec) { tr.NVMeSubsystem(d, transports...) }
	}
	const slot = "slot:pci0000:00/0000:00:01.0/0000:05:00.0"
	nvme := spec{Name: "nvme0n1", WWID: "eui.0025388b", Model: "Fast One", Serial: "S1", NUMANode: 1}
	sas := spec{Name: "sda", WWID: "naa.5000c500a1", Model: "ST8000", Serial: "  ZA1", Rotational: true, NUMANode: 1}
	for name, c := range map[string]struct {
		add  func(*tree, spec)
		disk spec
		want facts
	}{
		"NVMe":                  {(*tree).NVMe, nvme, facts{"wwid:eui.0025388b", "WWID", "NVMe", "Fast One", "S1", 1, false}},
		"NVMe native multipath": {subsystem("pcie", "pcie"), nvme, facts{"wwid:eui.0025388b", "WWID", "NVMe", "Fast One", "S1", 1, false}},
		"NVMe over TCP":         {subsystem("tcp", "tcp"), nvme, facts{"wwid:eui.0025388b", "WWID", "NVMe", "Fast One", "S1", -1, true}},
		"NVMe local and RDMA":   {subsystem("pcie", "rdma"), nvme, facts{"wwid:eui.0025388b", "WWID", "NVMe", "Fast One", "S1", 1, true}},
		"NVMe with a zero WWID": {(*tree).NVMe, spec{Name: "nvme0n2", WWID: "eui.00000000", Model: "M", Serial: "S1", Port: 1}, facts{"serial:M:S1:2", "Serial", "NVMe", "M", "S1", 0, false}},
		"SAS":                   {(*tree).SAS, sas, facts{"wwid:naa.5000c500a1", "WWID", "HDD", "ST8000", "ZA1", 1, false}},
		"iSCSI":                 {(*tree).ISCSI, sas, facts{"wwid:naa.5000c500a1", "WWID", "HDD", "ST8000", "ZA1", -1, true}},
		"Fibre Channel":         {(*tree).FibreChannel, sas, facts{"wwid:naa.5000c500a1", "WWID", "HDD", "ST8000", "ZA1", 1, true}},
		"SATA with padding":     {(*tree).SATA, spec{Name: "sda", WWID: `t10.ATA     Old SSD   X1\0\0`, NUMANode: -1}, facts{"wwid:t10.ATA_Old_SSD_X1", "WWID", "SSD", "", "", -1, false}},
		"virtio":                {(*tree).Virtio, spec{Name: "vda", Serial: "data-1"}, facts{"serial:data-1", "Serial", "SSD", "", "data-1", 0, false}},
		"virtio with no serial": {(*tree).Virtio, spec{Name: "vda", Slot: 5}, facts{slot, "Slot", "SSD", "", "", 0, false}},
		"USB":                   {(*tree).USB, spec{Name: "sda", Model: "My Book", Serial: "U1"}, facts{"serial:My_Book:U1:0", "Serial", "SSD", "My Book", "U1", 0, false}},
		"USB with no serial":    {(*tree).USB, spec{Name: "sda", Slot: 5}, facts{slot + "/usb2/2-1/2-1:1.0/0:0:0:0", "Slot", "SSD", "", "", 0, false}},
		"USB card reader":       {(*tree).USB, spec{Name: "sda", Slot: 5, Serial: "R1", Removable: true}, facts{slot + "/usb2/2-1/2-1:1.0/0:0:0:0", "Slot", "SSD", "", "R1", 0, false}},
		"nbd":                   {(*tree).Virtual, spec{Name: "nbd0"}, facts{"slot:nbd0", "Slot", "SSD", "", "", -1, true}},
	} {
		t.Run(name, func(t *testing.T) {
			tr := sysfstree.New(t)
			c.disk.Bytes, c.disk.SectorBytes = 8<<40, 4096
			c.add(tr, c.disk)
			disks := scan(t, inventory.New(options(tr))).Disks
			wantNames(t, disks, c.disk.Name)
			d := disks[0]
			if diff := cmp.Diff(c.want, facts{d.ID, d.Identity, d.Type, d.Model, d.Serial, d.NUMANode, d.Fabric}); diff != "" {
				t.Error(diff)
			}
			if d.SizeBytes != 8<<40 || d.SectorBytes != 4096 || d.Fault != "" || d.Path != tr.Dev+"/"+d.Name {
				t.Errorf("got %+v", d)
			}
		})
	}
}

func TestIDsSurviveAnotherOrderOfDiscovery(t *testing.T) {
	for name, add := range map[string]func(*sysfstree.Tree, spec){
		"sd": (*sysfstree.Tree).SAS, "vd": (*sysfstree.Tree).Virtio, "sdu": (*sysfstree.Tree).USB,
	} {
		for _, serials := range [][2]string{{"A", "B"}, {"", ""}} {
			before, after := sysfstree.New(t), sysfstree.New(t)
			add(before, spec{Name: name + "a", Serial: serials[0], Slot: 1})
			add(before, spec{Name: name + "b", Serial: serials[1], Slot: 2})
			add(after, spec{Name: name + "a", Serial: serials[1], Slot: 2})
			add(after, spec{Name: name + "b", Serial: serials[0], Slot: 1})
			id := lookup(t, inventory.New(options(before)), "/dev/"+name+"a").ID
			if d, err := scan(t, inventory.New(options(after))).Find(id); err != nil || d.Name != name+"b" {
				t.Errorf("%s is now %q (%v), want %sb", id, d.Name, err, name)
			}
		}
	}
}

func TestWhatIsNoDiskIsNotListed(t *testing.T) {
	tree := sysfstree.New(t)
	for _, name := range []string{"zram0", "ram0", "sr0", "mmcblk0boot0", "nbd0"} {
		tree.Virtual(spec{Name: name})
	}
	tree.Set("nbd0", "size", "0")
	tree.Virtio(spec{Name: "vda"})
	tree.Mapper("dm-0", "vg-lv", "LVM-x", "vda")
	wantNames(t, scan(t, inventory.New(options(tree))).Disks, "vda")
}

func TestSysfsAloneCanRuleADiskOut(t *testing.T) {
	for reason, c := range map[string]struct {
		change func(*sysfstree.Tree)
		cause  inventory.Cause
	}{
		"in use by dm-0":   {func(tr *sysfstree.Tree) { tr.Mapper("dm-0", "vg-lv", "LVM-x", "sda") }, inventory.InUse},
		"in use by md0":    {func(tr *sysfstree.Tree) { tr.Array("md0", "1f", "sda") }, inventory.InUse},
		"in use by loop0":  {func(tr *sysfstree.Tree) { tr.Loop(spec{Name: "loop0"}, tr.Dev+"/sda", 0) }, inventory.InUse},
		"partitions: sda1": {func(tr *sysfstree.Tree) { tr.Partition("sda", "sda1", 1) }, inventory.Signature},
		"read-only":        {func(tr *sysfstree.Tree) { tr.Set("sda", "ro", "1") }, inventory.WriteProtected},
		"offline":          {func(tr *sysfstree.Tree) { tr.Set("sda", "device/state", "offline") }, inventory.Faulty},
		"zoned":            {func(tr *sysfstree.Tree) { tr.Set("sda", "queue/zoned", "host-managed") }, inventory.Faulty},
		"not a count":      {func(tr *sysfstree.Tree) { tr.Set("sda", "size", "-1") }, inventory.Faulty},
		"wwid":             {func(tr *sysfstree.Tree) { must(t, os.Mkdir(tr.Attribute("sda", "device/wwid"), 0o755)) }, inventory.Faulty},
	} {
		tree := sysfstree.New(t)
		tree.SAS(spec{Name: "sda", Serial: "A"})
		c.change(tree)
		inv := inventory.New(options(tree))
		if v := inv.Probe(t.Context(), lookup(t, inv, "/dev/sda")); v.Cause != c.cause || v.Takeable(true) || !strings.Contains(v.Reason, reason) {
			t.Errorf("got %+v, want %s: %s", v, c.cause, reason)
		}
	}
}

func TestAStackedDiskKnowsWhatIsBeneathIt(t *testing.T) {
	tree := sysfstree.New(t)
	tree.ISCSI(spec{Name: "sda", Serial: "A"})
	tree.Partition("sda", "sda1", 1)
	tree.Mapper("dm-0", "vg-lv", "LVM-x", "sda1")
	tree.Array("md0", "1f-2e", "dm-0")
	d := lookup(t, inventory.New(options(tree)), "/dev/md0")
	if diff := cmp.Diff([]model.DiskID{"part:1@2048:serial:A", "serial:A"}, d.Beneath); diff != "" || d.ID != "md:1f-2e" || !d.Fabric {
		t.Errorf("got %+v\n%s", d, diff)
	}
}

func TestCountersAreInBytesAndDurations(t *testing.T) {
	tree := sysfstree.New(t)
	tree.Virtio(spec{Name: "vda", SectorBytes: 4096})
	tree.Set("vda", "stat", "   1 2 3 4 5 6 7 8 9 10 11 12")
	inv := inventory.New(options(tree))
	got, err := inv.Counters(lookup(t, inv, "/dev/vda"))
	must(t, err)
	const ms = time.Millisecond
	want := inventory.Counters{Reads: 1, ReadBytes: 1536, ReadTime: 4 * ms, Writes: 5, WrittenBytes: 3584, WriteTime: 8 * ms, InFlight: 9, BusyTime: 10 * ms}
	if got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}

func TestOnlyAPageOfAnAttributeIsRead(t *testing.T) {
	tree := sysfstree.New(t)
	tree.Virtio(spec{Name: "vda", Bytes: mib, Serial: strings.Repeat("x", mib)})
	if got := len(lookup(t, inventory.New(options(tree)), "/dev/vda").Serial); got != 4096 {
		t.Errorf("the serial has %d bytes, want 4096", got)
	}
}

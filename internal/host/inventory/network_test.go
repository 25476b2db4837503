package inventory_test

import (
	"testing"

	"k8s.io/apimachinery/pkg/api/resource"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/testbed/sysfstree"
)

func TestANetworkDiskMatchesOnlyByPathOrSerial(t *testing.T) {
	type tree = *sysfstree.Tree
	nvme, scsi, virtio := tree.NVMe, tree.SAS, tree.Virtio
	for _, c := range []struct {
		add                 func(tree, spec)
		name, vendor, model string
		local               bool
	}{
		{nvme, "nvme1n1", "", "Amazon Elastic Block Store", false},
		{nvme, "nvme1n1", "", "Amazon EC2 NVMe Instance Storage", true},
		{nvme, "nvme1n1", "", "nvme_card-pd", false},
		{nvme, "nvme1n1", "", "nvme_card", true},
		{nvme, "nvme1n1", "", "nvme_card0", true},
		{nvme, "nvme1n1", "", "MSFT NVMe Accelerator v1.0", false},
		{nvme, "nvme1n1", "", "Microsoft NVMe Direct Disk v2", true},
		{nvme, "nvme1n1", "", "Alibaba Cloud Elastic Block Storage", false},
		{nvme, "nvme1n1", "", "VMware Virtual NVMe Disk", false},
		{nvme, "nvme1n1", "", "SAMSUNG MZQL21T9HCJR-00A07", true},
		{scsi, "sdb", "Google", "PersistentDisk", false},
		{scsi, "sdb", "Google", "EphemeralDisk", true},
		{scsi, "sdb", "Msft", "Virtual Disk", false},
		{scsi, "sdb", "VMware", "Virtual disk", false},
		{scsi, "sdb", "QEMU", "QEMU HARDDISK", false},
		{scsi, "sdb", "HC", "Volume", false},
		{scsi, "sdb", "ORACLE", "BlockVolume", false},
		{scsi, "sdb", "SCW", "sbs", false},
		{scsi, "sdb", "HP", "LOGICAL VOLUME", true},
		{scsi, "sdb", "SEAGATE", "ST8000NM0075", true},
		{virtio, "vdb", "", "", false},
	} {
		t.Run(c.name+" "+c.model, func(t *testing.T) {
			machine := sysfstree.New(t)
			c.add(machine, spec{Name: c.name, Model: c.model, Serial: "vol0123"})
			machine.Set(c.name, "device/vendor", c.vendor)
			snapshot := scan(t, inventory.New(options(machine)))
			d := snapshot.Disks[0]
			wantNames(t, snapshot.Select(v1alpha1.DiskSelector{Paths: []string{"/dev/" + c.name}}), c.name)
			wantNames(t, snapshot.Select(v1alpha1.DiskSelector{Type: d.Type, Serial: "vol0*"}), c.name)
			for _, vague := range []v1alpha1.DiskSelector{{Type: d.Type}, {MinSize: new(resource.MustParse("1")), Model: c.model}} {
				if selected := len(snapshot.Select(vague)) > 0; selected != c.local {
					t.Errorf("%+v selects it: %v", vague, selected)
				}
			}
		})
	}
}

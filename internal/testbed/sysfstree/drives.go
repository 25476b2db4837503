package sysfstree

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
)

// Disk is what a device reports. Only Name is required.
type Disk struct {
	Name string
	// Bytes defaults to 1 GiB, and SectorBytes to 512.
	Bytes, SectorBytes    int64
	WWID, Serial, Model   string
	Rotational, Removable bool
	// Slot is the PCI bus of its controller, and Port its place on that.
	Slot, Port int
	// NUMANode is the controller's. The kernel says -1 for none.
	NUMANode int
}

// Virtio adds a virtio-blk disk.
func (tree *Tree) Virtio(d Disk) {
	hardware := fmt.Sprintf("%s/virtio%d", tree.controller(d), tree.next())
	tree.disk(hardware+"/block/"+d.Name, hardware, d, files{"serial": d.Serial})
}

// NVMe adds namespace Port+1 of a PCIe controller, without native multipathing.
func (tree *Tree) NVMe(d Disk) {
	hardware := tree.nvmeController(d, "pcie")
	tree.disk(hardware+"/"+d.Name, hardware, d, namespace(d))
}

// NVMeSubsystem adds a namespace under native multipathing, with a controller
// and a hidden path for each transport: "pcie", "tcp", "rdma" or "fc".
func (tree *Tree) NVMeSubsystem(d Disk, transports ...string) {
	subsystem := fmt.Sprintf("%s/devices/virtual/nvme-subsystem/nvme-subsys%d", tree.Sys, tree.next())
	tree.write(subsystem, files{"model": padded(d.Model, 40), "serial": padded(d.Serial, 20)})
	for _, transport := range transports {
		hardware, path := tree.nvmeController(d, transport), d
		tree.link(fmt.Sprintf("%s/nvme%d", subsystem, tree.counter), hardware)
		path.Name = fmt.Sprintf("nvme0c%dn1", tree.counter)
		own := namespace(d)
		own["hidden"] = "1"
		tree.disk(hardware+"/"+path.Name, hardware, path, own)
	}
	tree.disk(subsystem+"/"+d.Name, subsystem, d, namespace(d))
}

// SAS adds one path to a disk on a SAS adapter.
func (tree *Tree) SAS(d Disk) {
	host := tree.next()
	tree.scsi(fmt.Sprintf("%s/host%d/port-%[2]d:%d/end_device-%[2]d:%[3]d", tree.controller(d), host, d.Port), host, d)
}

// SATA adds a disk on an AHCI port.
func (tree *Tree) SATA(d Disk) {
	host := tree.next()
	tree.scsi(fmt.Sprintf("%s/ata%d/host%d", tree.controller(d), d.Port+1, host), host, d)
}

// ISCSI adds one path to an iSCSI logical unit.
func (tree *Tree) ISCSI(d Disk) {
	host := tree.next()
	tree.scsi(fmt.Sprintf("%s/devices/platform/host%d/session%[2]d", tree.Sys, host), host, d)
}

// FibreChannel adds one path to a logical unit on a SAN.
func (tree *Tree) FibreChannel(d Disk) {
	host := tree.next()
	tree.scsi(fmt.Sprintf("%s/host%d/rport-%[2]d:0-%d", tree.controller(d), host, d.Port), host, d)
}

// USB adds a mass-storage device on a root hub. Serial is the USB device's.
func (tree *Tree) USB(d Disk) {
	hub := tree.controller(d) + "/usb2"
	tree.write(hub, files{"idVendor": "1d6b", "serial": "0000:00:14.0"})
	port, host := fmt.Sprintf("2-%d", d.Port+1), tree.next()
	tree.write(hub+"/"+port, files{"idVendor": "152d"})
	if d.Serial != "" {
		tree.write(hub+"/"+port, files{"serial": d.Serial})
	}
	d.Serial, d.Port = "", 0
	tree.scsi(fmt.Sprintf("%s/%s/%[2]s:1.0/host%d", hub, port, host), host, d)
}

func (tree *Tree) scsi(parent string, host int, d Disk) {
	hardware := fmt.Sprintf("%s/target%d:0:%d/%[2]d:0:%[3]d:0", parent, host, d.Port)
	tree.write(hardware, files{"model": padded(d.Model, 16), "state": "running"})
	if d.WWID != "" {
		tree.write(hardware, files{"wwid": d.WWID})
	}
	if d.Serial != "" {
		page := append([]byte{0, 0x80, 0, byte(len(d.Serial))}, d.Serial...)
		tree.must(os.WriteFile(hardware+"/vpd_pg80", page, 0o644))
	}
	tree.disk(hardware+"/block/"+d.Name, hardware, d, nil)
}

func (tree *Tree) nvmeController(d Disk, transport string) string {
	parent := tree.Sys + "/devices/virtual/nvme-fabrics/ctl"
	if transport == "pcie" {
		parent = tree.controller(d) + "/nvme"
	}
	dir := fmt.Sprintf("%s/nvme%d", parent, tree.next())
	tree.write(dir, files{"model": padded(d.Model, 40), "serial": padded(d.Serial, 20), "transport": transport})
	return dir
}

func namespace(d Disk) files { return files{"wwid": d.WWID, "nsid": strconv.Itoa(d.Port + 1)} }

// controller returns a PCI function behind a bridge.
func (tree *Tree) controller(d Disk) string {
	dir := fmt.Sprintf("%s/devices/pci0000:00/0000:00:01.0/0000:%02x:00.0", tree.Sys, d.Slot)
	tree.write(dir, files{"numa_node": strconv.Itoa(d.NUMANode)})
	return dir
}

func (tree *Tree) disk(dir, hardware string, d Disk, own files) {
	bit := map[bool]string{false: "0", true: "1"}
	tree.write(dir, files{
		"size":                     fmt.Sprint(cmp.Or(d.Bytes, 1<<30) / 512),
		"diskseq":                  strconv.Itoa(tree.next()),
		"removable":                bit[d.Removable],
		"queue/rotational":         bit[d.Rotational],
		"queue/logical_block_size": fmt.Sprint(cmp.Or(d.SectorBytes, 512)),
	})
	tree.must(os.MkdirAll(dir+"/slaves", 0o755))
	if hardware != "" {
		tree.link(dir+"/device", hardware)
	}
	tree.publish(dir, own)
}

func padded(text string, width int) string { return fmt.Sprintf("%-*s", width, text) }

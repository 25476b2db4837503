package guest

import (
	"errors"
	"fmt"
	"os"
	"slices"
)

// Bus is how a disk is attached.
type Bus string

// The buses. A SCSI disk vanishes when it is unplugged; an NVMe disk tells the guest first.
const (
	SCSI Bus = "scsi"
	NVMe Bus = "nvme"
	// Multipath is SCSI, with a path through each of two controllers.
	Multipath Bus = "multipath"
	// NVMe4K has 4 KiB sectors, and goes through the kernel's own multipath. Plug it in while the guest is off.
	NVMe4K Bus = "nvme-4k"
	// Virtio reports no serial. Plug it in while the guest is off.
	Virtio Bus = "virtio"
)

// Disk is a disk that can be plugged into a guest.
type Disk struct {
	Bus Bus
	// Serial names the disk: letters, digits and hyphens, 20 at most.
	Serial string
	// File holds its content, byte for byte.
	File string

	wwn uint64
}

// firstWWN is the worldwide name of a guest's first Multipath disk, which multipathd knows as mpatha.
const firstWWN = 0x5000c50015ea71ad

// NewDisk plugs in a blank disk of that many bytes.
func (g *Guest) NewDisk(bus Bus, serial string, size int64) (*Disk, error) {
	d := &Disk{Bus: bus, Serial: serial, File: g.path(serial + ".img")}
	if err := errors.Join(os.WriteFile(d.File, nil, 0o600), os.Truncate(d.File, size)); err != nil {
		return nil, err
	}
	return d, g.Plug(d)
}

// Plug attaches the disk, whether the guest is on or off. The guest's kernel
// finds it a moment later.
func (g *Guest) Plug(d *Disk) error {
	if d.Bus == Multipath && d.wwn == 0 {
		d.wwn = firstWWN + g.multipathDisks
		g.multipathDisks++
	}
	g.disks = append(g.disks, d)
	if g.monitor == nil {
		return nil
	}
	_, err := g.monitor.call("blockdev-add", encode(d.backend()))
	for _, device := range d.devices() {
		err = errors.Join(err, g.monitor.add(device))
	}
	return err
}

// Unplug pulls the disk out, whether the guest is on or off.
func (g *Guest) Unplug(d *Disk) (err error) {
	g.disks = slices.DeleteFunc(g.disks, func(other *Disk) bool { return other == d })
	if g.monitor == nil {
		return nil
	}
	for _, device := range d.devices() {
		err = errors.Join(err, g.monitor.remove(device.ID))
	}
	if err == nil {
		_, err = g.monitor.call("blockdev-del", fmt.Sprintf(`{"node-name":%q}`, d.backend().Node))
	}
	return err
}

// FailPath takes path 0 or 1 from every Multipath disk, until RestorePath or the next boot.
func (g *Guest) FailPath(n int) error {
	return g.eachPath(n, func(path device) error { return g.monitor.remove(path.ID) })
}

// RestorePath undoes FailPath.
func (g *Guest) RestorePath(n int) error { return g.eachPath(n, g.monitor.add) }

func (g *Guest) eachPath(n int, do func(device) error) (err error) {
	for _, d := range g.disks {
		if d.Bus == Multipath {
			err = errors.Join(err, do(d.devices()[n]))
		}
	}
	return err
}

// Path returns the name that udev gives the disk in the guest.
func (g *Guest) Path(d *Disk) string {
	switch d.Bus {
	case NVMe, NVMe4K:
		return "/dev/disk/by-id/nvme-QEMU_NVMe_Ctrl_" + d.Serial
	case Multipath:
		return fmt.Sprintf("/dev/disk/by-id/dm-uuid-mpath-3%x", d.wwn)
	case Virtio:
		// The root is vda, and the rest follow in order.
		virtio := slices.DeleteFunc(slices.Clone(g.disks), func(other *Disk) bool { return other.Bus != Virtio })
		return fmt.Sprintf("/dev/vd%c", 'b'+slices.Index(virtio, d))
	default:
		return "/dev/disk/by-id/scsi-0QEMU_QEMU_HARDDISK_" + d.Serial
	}
}

type backend struct {
	Driver       string `json:"driver"`
	Node         string `json:"node-name"`
	File         string `json:"filename"`
	Discard      string `json:"discard"`
	DetectZeroes string `json:"detect-zeroes"`
	Cache        cache  `json:"cache"`
}

type cache struct {
	NoFlush bool `json:"no-flush"`
}

// A power cut kills QEMU and not the host, so the guest's flushes need not reach the host's disk.
func (d *Disk) backend() backend {
	return backend{"file", "file-" + d.Serial, d.File, "unmap", "unmap", cache{NoFlush: true}}
}

type device struct {
	Driver    string `json:"driver"`
	ID        string `json:"id"`
	Drive     string `json:"drive,omitempty"`
	Serial    string `json:"serial,omitempty"`
	Bus       string `json:"bus,omitempty"`
	WWN       uint64 `json:"wwn,omitempty"`
	ShareRW   bool   `json:"share-rw,omitempty"`
	Subsystem string `json:"subsys,omitempty"`
	NQN       string `json:"nqn,omitempty"`
	Logical   int    `json:"logical_block_size,omitempty"`
	Physical  int    `json:"physical_block_size,omitempty"`
}

// devices returns what QEMU needs to show the disk.
func (d *Disk) devices() []device {
	id, drive := "disk-"+d.Serial, d.backend().Node
	switch d.Bus {
	case NVMe:
		return []device{{Driver: "nvme", ID: id, Drive: drive, Serial: d.Serial}}
	case NVMe4K:
		return []device{
			{Driver: "nvme-subsys", ID: id + "-subsystem", NQN: d.Serial},
			{Driver: "nvme", ID: id + "-controller", Serial: d.Serial, Subsystem: id + "-subsystem"},
			{Driver: "nvme-ns", ID: id, Drive: drive, Bus: id + "-controller", Logical: 4096, Physical: 4096},
		}
	case Multipath:
		return []device{
			{Driver: "scsi-hd", ID: id + "-0", Drive: drive, Serial: d.Serial, Bus: "scsi0.0", WWN: d.wwn, ShareRW: true},
			{Driver: "scsi-hd", ID: id + "-1", Drive: drive, Serial: d.Serial, Bus: "scsi1.0", WWN: d.wwn, ShareRW: true},
		}
	case Virtio:
		return []device{{Driver: "virtio-blk-pci", ID: id, Drive: drive}}
	default:
		return []device{{Driver: "scsi-hd", ID: id, Drive: drive, Serial: d.Serial, Bus: "scsi0.0"}}
	}
}

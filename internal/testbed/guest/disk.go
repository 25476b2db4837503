package guest

import (
	"errors"
	"fmt"
	"os"
	"slices"
)

// Bus is how a disk is attached, by the name of QEMU's device.
type Bus string

// The buses. A SCSI disk vanishes when it is unplugged; an NVMe disk tells the guest first.
const (
	SCSI Bus = "scsi-hd"
	NVMe Bus = "nvme"
)

// Disk is a disk that can be plugged into a guest.
type Disk struct {
	Bus Bus
	// Serial is what the disk reports: letters, digits and hyphens, 20 at most.
	Serial string
	// File holds its content, byte for byte.
	File string
}

// NewDisk plugs in a blank disk of that many bytes.
func (g *Guest) NewDisk(bus Bus, serial string, size int64) (*Disk, error) {
	d := &Disk{Bus: bus, Serial: serial, File: g.path(serial + ".img")}
	if err := makeBlank(d.File, size); err != nil {
		return nil, err
	}
	return d, g.Plug(d)
}

// Plug attaches the disk, whether the guest is on or off. The guest's kernel
// finds it a moment later.
func (g *Guest) Plug(d *Disk) error {
	g.disks = append(g.disks, d)
	if g.monitor == nil {
		return nil
	}
	_, err := g.monitor.call("blockdev-add", encode(d.backend()))
	if err == nil {
		_, err = g.monitor.call("device_add", encode(d.device()))
	}
	return err
}

// Unplug pulls the disk out, whether the guest is on or off.
func (g *Guest) Unplug(d *Disk) error {
	g.disks = slices.DeleteFunc(g.disks, func(other *Disk) bool { return other == d })
	if g.monitor == nil {
		return nil
	}
	err := g.monitor.remove(d.device().ID)
	if err == nil {
		_, err = g.monitor.call("blockdev-del", fmt.Sprintf(`{"node-name":%q}`, d.backend().Node))
	}
	return err
}

type backend struct {
	Driver  string `json:"driver"`
	Node    string `json:"node-name"`
	File    string `json:"filename"`
	Discard string `json:"discard"`
}

func (d *Disk) backend() backend { return backend{"file", "file-" + d.Serial, d.File, "unmap"} }

type device struct {
	Driver Bus    `json:"driver"`
	ID     string `json:"id"`
	Drive  string `json:"drive"`
	Serial string `json:"serial"`
}

func (d *Disk) device() device { return device{d.Bus, "disk-" + d.Serial, d.backend().Node, d.Serial} }

func makeBlank(path string, size int64) error {
	return errors.Join(os.WriteFile(path, nil, 0o600), os.Truncate(path, size))
}

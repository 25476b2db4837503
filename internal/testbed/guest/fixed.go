package guest

import (
	"context"
	"errors"
	"fmt"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/testbed/guest/wire"
)

// The files of the disks that every guest has.
const (
	rootFile      = "root.qcow2"
	stateFile     = "state.img"
	virtioFile    = "virtio.img"
	nvmeFile      = "nvme.img"
	multipathFile = "multipath.img"
)

func (g *Guest) makeDisks(image, format string) error {
	_, root := command.Run(context.Background(), "qemu-img", "create", "-q", "-f", "qcow2", "-F", format, "-b", image, g.path(rootFile))
	_, state := command.Run(context.Background(), "mkfs.ext4", "-q", "-E", "lazy_itable_init=0", g.path(stateFile), "4G")
	return errors.Join(root, state,
		makeBlank(g.path(virtioFile), wire.DiskBytes), makeBlank(g.path(nvmeFile), wire.DiskBytes), makeBlank(g.path(multipathFile), wire.DiskBytes))
}

// fixedDisks returns QEMU's arguments for them. Virtio disks are named in this order.
func (g *Guest) fixedDisks() []string {
	// A power cut kills QEMU and not the host, so the guest's flushes need not reach the host's disk.
	const options = ",cache=unsafe,discard=unmap,detect-zeroes=unmap,file="
	return []string{
		"-drive", "if=virtio,format=qcow2,discard=unmap,file=" + g.path(rootFile),
		"-drive", "if=virtio,format=raw" + options + g.path(stateFile),
		"-drive", "if=virtio,format=raw" + options + g.path(virtioFile),

		"-drive", "if=none,id=fixed-nvme,format=raw" + options + g.path(nvmeFile),
		"-device", "nvme-subsys,id=subsystem,nqn=" + wire.NVMeSerial,
		"-device", "nvme,id=controller,subsys=subsystem,serial=" + wire.NVMeSerial,
		"-device", "nvme-ns,drive=fixed-nvme,shared=on,logical_block_size=4096,physical_block_size=4096",

		"-blockdev", "driver=file,node-name=multipath,cache.no-flush=on,discard=unmap,filename=" + g.path(multipathFile),
		"-device", "virtio-scsi-pci,id=scsi0", "-device", encode(scsiPath(0)),
		"-device", "virtio-scsi-pci,id=scsi1", "-device", encode(scsiPath(1)),
	}
}

// path is one way to MultipathDisk.
type path struct {
	device
	Controller string `json:"bus"`
	WWN        uint64 `json:"wwn"`
	Shared     bool   `json:"share-rw"`
}

func scsiPath(n int) path {
	return path{device{SCSI, fmt.Sprint("path", n), "multipath", "fixed-multipath"}, fmt.Sprintf("scsi%d.0", n), 0x5000c50015ea71ad, true}
}

// FailPath pulls the cable of one of MultipathDisk's paths, 0 or 1, until RestorePath or the next boot.
func (g *Guest) FailPath(n int) error { return g.monitor.remove(scsiPath(n).ID) }

// RestorePath undoes FailPath.
func (g *Guest) RestorePath(n int) error {
	_, err := g.monitor.call("device_add", encode(scsiPath(n)))
	return err
}

package guest

import (
	"context"
	"errors"

	"berth.io/berth/internal/base/command"
	"berth.io/berth/internal/testbed/guest/wire"
)

const rootFile = "root.qcow2"

// makeDisks makes those that every guest has.
func (g *Guest) makeDisks(image, format string) error {
	state := &Disk{Bus: Virtio, Serial: "state", File: g.path("state.img")}
	_, rootErr := command.Run(context.Background(), built("qemu/run"), "qemu-img", "create", "-q", "-f", "qcow2", "-F", format, "-b", image, g.path(rootFile))
	_, stateErr := command.Run(context.Background(), "mkfs.ext4", "-q", "-E", "lazy_itable_init=0", state.File, "4G")
	err := errors.Join(rootErr, stateErr, g.Plug(state))
	for _, d := range []Disk{{Bus: Virtio, Serial: "fixed-virtio"}, {Bus: NVMe4K, Serial: wire.NVMeSerial}, {Bus: Multipath, Serial: "fixed-multipath"}} {
		_, failure := g.NewDisk(d.Bus, d.Serial, wire.DiskBytes)
		err = errors.Join(err, failure)
	}
	return err
}

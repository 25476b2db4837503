//go:build root

package generic_test

import (
	"fmt"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"
	pluginapi "k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1"

	"berth.io/berth/internal/driver/device/generic"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/testbed"
)

// pool owns at most one block device.
type pool struct {
	number atomic.Pointer[blockdev.Number]
}

func (p *pool) owns(number blockdev.Number) bool {
	owned := p.number.Load()
	return owned != nil && *owned == number
}

func (p *pool) take(t *testing.T, path string) {
	number, found := blockdev.NumberAt(path)
	if !found {
		t.Fatalf("%s is not a block device", path)
	}
	p.number.Store(&number)
}

func TestAPoolsDiskIsNeverOfferedUnderAnyName(t *testing.T) {
	disk, other, dir := testbed.NewDisk(t, 8<<20), testbed.NewDisk(t, 8<<20), t.TempDir()
	testbed.AddPartition(t, disk.Path, 1, 1<<20, 1<<20)
	testbed.AddPartition(t, disk.Path, 2, 2<<20, 1<<20)
	number, _ := blockdev.NumberAt(disk.Path)
	mknod(t, dir+"/directory/deep/copy", unix.S_IFBLK, number.Major, number.Minor)
	write(t, dir, "disk->"+disk.Path, "p1->"+disk.Path+"p1", "p2->"+disk.Path+"p2", "other->"+other.Path)
	var raw pool
	n := start(t, generic.Options{Owned: raw.owns, Source: groups("{paths: [{path: '%s/*'}]}", dir)})
	n.assertOffers("directory", "disk", "other", "p1", "p2")

	raw.take(t, disk.Path)
	n.set.Refresh()
	n.assertOffers("other")
	n.awaitLog("p1 leads to a disk that a Pool owns")

	raw.take(t, disk.Path+"p1")
	n.set.Refresh()
	n.assertOffers("other", "p2")
}

func TestAGrantedPathThatComesToMeanAPoolsDiskFailsTheStart(t *testing.T) {
	for _, kind := range []string{"Device", "Mount"} {
		disk := testbed.NewDisk(t, 8<<20)
		var raw pool
		n := start(t, generic.Options{Owned: raw.owns, Source: groups("{paths: [{path: %s, type: %s}]}", disk.Path, kind)})
		ids := n.Await(thing, 1, 0)
		raw.take(t, disk.Path)
		if _, err := n.Allocate(thing, ids...); err == nil {
			t.Errorf("%s: the disk was allocated", kind)
		}
		_, err := n.Client(thing).PreStartContainer(t.Context(), &pluginapi.PreStartContainerRequest{DevicesIds: ids})
		if err == nil || !strings.Contains(err.Error(), "a Pool owns") {
			t.Errorf("%s: got %v", kind, err)
		}
	}
}

func TestNodesThatCommandOrRestOnAPoolsDiskAreNotOffered(t *testing.T) {
	// The major numbers are reserved for local use, and no node is opened.
	const usb, scsi, nvme = "devices/pci0/usb1/1-1", "devices/pci0/usb1/1-1/host0/0:0:0:0", "devices/pci0/nvme/nvme0"
	sys, dev := t.TempDir(), t.TempDir()
	for minor, dir := range []string{scsi + "/block/sda", nvme + "/nvme0n1", "devices/virtual/block/dm-0", "devices/virtual/nvme-subsystem/s0/nvme1n1"} {
		write(t, sys, fmt.Sprintf("%s/dev=240:%d", dir, minor), dir+"/size=8", fmt.Sprintf("dev/block/240:%d->%s/%s", minor, sys, dir))
	}
	write(t, sys, "devices/virtual/block/dm-0/slaves/sda->"+sys+"/"+scsi+"/block/sda",
		scsi+"/scsi_generic/sg0/device->../..", nvme+"/ng0n1/device->..",
		"class/nvme-subsystem/s0->../../devices/virtual/nvme-subsystem/s0", "devices/virtual/nvme-subsystem/s0/nvme1->"+sys+"/devices/pci1/nvme/nvme1")
	mknod(t, dev+"/dm-0", unix.S_IFBLK, 240, 2)
	for minor, c := range [][2]string{{usb, "usb"}, {scsi + "/scsi_generic/sg0", "scsi_generic"}, {nvme, "nvme"}, {nvme + "/ng0n1", "nvme-generic"}, {"devices/pci1/nvme/nvme1", "nvme"}, {usb + "/tty/tty0", "tty"}} {
		write(t, sys, c[0]+"/subsystem->/class/"+c[1], fmt.Sprintf("dev/char/240:%d->%s/%s", minor, sys, c[0]))
		mknod(t, dev+"/"+filepath.Base(c[0]), unix.S_IFCHR, 240, uint32(minor))
	}
	var raw pool
	n := start(t, generic.Options{Sys: sys, Dev: dev, Owned: raw.owns, Source: groups("{paths: [{path: '%s/*'}]}", dev)})
	for minor, want := range map[uint32][]string{
		0: {"ng0n1", "nvme0", "nvme1", "tty0"},
		1: {"1-1", "dm-0", "nvme1", "sg0", "tty0"},
		3: {"1-1", "dm-0", "ng0n1", "nvme0", "sg0", "tty0"},
	} {
		raw.number.Store(&blockdev.Number{Major: 240, Minor: minor})
		n.set.Refresh()
		n.assertOffers(want...)
	}
}

func TestADeviceBeneathAPoolsDiskIsNotOffered(t *testing.T) {
	beneath, other, dir := testbed.NewDisk(t, 8<<20), testbed.NewDisk(t, 8<<20), t.TempDir()
	above := testbed.AttachLoop(t, beneath.Path, 0)
	defer testbed.Command(t, "losetup", "--detach", above)
	write(t, dir, "beneath->"+beneath.Path, "other->"+other.Path)
	var raw pool
	raw.take(t, above)
	start(t, generic.Options{Owned: raw.owns, Source: groups("{paths: [{path: '%s/*'}]}", dir)}).assertOffers("other")
}

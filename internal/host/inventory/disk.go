package inventory

import (
	"fmt"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/blockdev"
	"berth.io/berth/internal/model"
)

// Kind is what sort of block device a disk is.
type Kind string

// The kinds. Only a Drive matches a selector that has no paths.
const (
	Drive     Kind = "Drive"
	Loop      Kind = "Loop"
	Partition Kind = "Partition"
	// Array is an md device.
	Array Kind = "Array"
	// Virtual is any other device that software provides: nbd, a zvol, bcache.
	Virtual Kind = "Virtual"
)

// Disk is what sysfs says of one disk. Only ID is fit to be stored.
type Disk struct {
	ID       model.DiskID
	Identity Identity
	// Node is the path to use: its Name, Path, Number and Seq.
	blockdev.Node
	// OtherPaths lead to the same medium. Those of NVMe's own multipathing have
	// no nodes, and are not listed.
	OtherPaths []blockdev.Node
	// Multipath says that Node is a dm-multipath map over OtherPaths.
	Multipath bool
	// Links are udev's names for any of the paths, sorted.
	Links []string

	Kind      Kind
	SizeBytes int64
	// SectorBytes is the logical sector size.
	SectorBytes int64
	Type        v1alpha1.DiskType
	Model       string
	Serial      string
	NUMANode    int
	// PCIeRoot is the root complex, such as "pci0000:00", or empty.
	PCIeRoot string
	// BackingFile is set for a Loop.
	BackingFile string
	// Fabric says that other machines may reach it too: iSCSI, FC, NVMe-oF, Ceph.
	Fabric bool
	// Network says that a cloud or a hypervisor provides it, and may have attached it for another driver.
	Network   bool
	Removable bool
	ReadOnly  bool

	// Partitions and Holders are the kernel names of its partitions, and of the
	// devices stacked directly on it, loop devices included.
	Partitions, Holders []string
	// Beneath lists the disks that this one is made of, however indirectly: a
	// partition's disk, an array's members. A tenant can make such devices on a
	// disk that it holds, and they are no more free than that disk is.
	Beneath []model.DiskID

	// Tenant says why a pod may be using it, whatever berth has recorded, or is empty.
	Tenant string
	// Guarded says that the reason is a guard, on it or on a device that it rests on.
	Guarded bool

	// Fault says why the disk must not be taken, whatever it holds, or is empty.
	Fault string
	// Awaited says why multipathd may be about to claim one of its paths, or is empty. It is not opened meanwhile, unless it is in use already.
	Awaited string
	// Failing says why it is thought to be failing, or is empty. It then has a Fault too.
	Failing string
	// Ambiguous says that another disk has the same ID, or overlaps this one.
	// Fault names it. Neither may be taken, erased or given to the ID's owner.
	Ambiguous bool
}

// Has says whether the number is that of one of the disk's paths.
func (d Disk) Has(number blockdev.Number) bool {
	return d.Number == number || slices.ContainsFunc(d.OtherPaths, func(n blockdev.Node) bool { return n.Number == number })
}

// entrances returns Node and the other paths that can be claimed beside it.
func (d Disk) entrances() []blockdev.Node {
	if d.Multipath {
		return []blockdev.Node{d.Node}
	}
	return d.nodes()
}

func (d Disk) nodes() []blockdev.Node { return append([]blockdev.Node{d.Node}, d.OtherPaths...) }

// names returns every path that is known to lead to the disk.
func (d Disk) names() []string {
	var names []string
	for _, node := range d.nodes() {
		names = append(names, node.Path)
	}
	return append(names, d.Links...)
}

// Identity says what a DiskID rests on. A partition has its disk's.
type Identity string

// The sources of identity.
const (
	ByWWID        Identity = "WWID"
	BySerial      Identity = "Serial"
	ByBackingFile Identity = "BackingFile"
	ByArrayUUID   Identity = "ArrayUUID"
	// BySlot is only where the disk is plugged in. After a reboot or a change
	// of Seq the ID may mean another disk, and the disk may have another ID.
	BySlot Identity = "Slot"
)

// escape makes any bytes fit for an ID, and keeps different texts different.
func escape(text string) string {
	var b strings.Builder
	for _, c := range []byte(text) {
		if c <= ' ' || c > '~' || c == '%' {
			fmt.Fprintf(&b, "%%%02X", c)
		} else {
			b.WriteByte(c)
		}
	}
	return b.String()
}

// tidy removes the padding that firmware puts in and around its strings, which
// some kernels spell out as \0.
func tidy(text string) string {
	words := strings.FieldsFunc(strings.ReplaceAll(text, `\0`, " "), func(r rune) bool { return r <= ' ' || r == 0x7f })
	return strings.ToValidUTF8(strings.Join(words, " "), "?")
}

func firmwareID(prefix, text string) model.DiskID {
	return model.DiskID(prefix + escape(strings.ReplaceAll(text, " ", "_")))
}

// meaningful rejects the empty and all-zero values that stand for "none".
func meaningful(text string) bool {
	for _, prefix := range []string{"naa.", "eui.", "uuid."} {
		text = strings.TrimPrefix(text, prefix)
	}
	return strings.Trim(text, "0-: ") != ""
}

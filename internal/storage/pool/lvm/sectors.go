package lvm

import (
	"fmt"
	"slices"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// A logical volume has the largest sector size of its disks. A tenant's partition table or
// filesystem may depend on that, so it must never change. berth's own filesystems do not, and
// its own groups have one size, but two pools can differ, as can the disks of an existing group.

// sectorBytes returns the sector size of a logical volume on those disks, or 0 if none is attached.
func (g Group) sectorBytes(ids []model.DiskID) (size int64) {
	for _, id := range ids {
		size = max(size, g.physical(string(id)).SectorBytes)
	}
	return size
}

// alike returns those of the disks that have a sector size.
func (g Group) alike(disks []placement.Disk, sectorBytes int64) []placement.Disk {
	return slices.DeleteFunc(slices.Clone(disks), func(d placement.Disk) bool { return g.physical(d.ID).SectorBytes != sectorBytes })
}

func (v reader) SectorBytes(record ledger.Volume) uint32 {
	g := v.group(record.LVM.Group)
	return uint32(g.sectorBytes(g.DisksOf(record.LVM.Name)))
}

// checkSectors refuses a copy that has been promised disks with other sectors than its content counts in.
// Between logical volumes, an encrypted filesystem may change them.
func (v reader) checkSectors(record ledger.Volume, planned placement.Volume) error {
	source, to := v.State.Volumes.Get(record.Source), v.group(record.LVM.Group)
	if source.Kind == placement.LVM && record.FSType != "" || record.LVM.Thin && to.Beside(source) != "" {
		return nil
	}
	var promised []model.DiskID
	for _, d := range to.Members {
		if slices.ContainsFunc(record.LVM.Promise.Parts(), func(p placement.Part) bool { return p.Disk == string(d.ID) || p.Disk == sharedBin }) {
			promised = append(promised, d.ID)
		}
	}
	return pool.CheckSectors(planned, uint32(to.sectorBytes(promised)))
}

// checkRecruit refuses a disk whose sector size none of the group's has. lvm would too, but only after it had written its label.
func (g Group) checkRecruit(d inventory.Disk) error {
	if len(g.Disks) == 0 || slices.ContainsFunc(g.Disks, func(pv lvm2.Disk) bool { return pv.SectorBytes == d.SectorBytes }) {
		return nil
	}
	return fmt.Errorf("its sectors have %d bytes, and those of the group's disks %d: give it another Pool", d.SectorBytes, g.Disks[0].SectorBytes)
}

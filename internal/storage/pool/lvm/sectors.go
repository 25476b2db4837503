package lvm

import (
	"fmt"
	"slices"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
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

// checkSectors refuses a copy of a raw volume that has been promised disks with other sectors than its source's.
func (v reader) checkSectors(record ledger.Volume) error {
	if record.Source == "" || record.FSType != "" {
		return nil
	}
	source := v.State.Volumes.Get(record.Source)
	from, to := v.group(source.LVM.Group), v.group(record.LVM.Group)
	if record.LVM.Thin && to.Beside(source) != "" {
		return nil
	}
	var promised []model.DiskID
	for _, d := range to.Members {
		if slices.ContainsFunc(record.LVM.Promise.Parts(), func(p placement.Part) bool { return p.Disk == string(d.ID) || p.Disk == sharedBin }) {
			promised = append(promised, d.ID)
		}
	}
	if has, gets := from.sectorBytes(from.DisksOf(source.LVM.Name)), to.sectorBytes(promised); has != gets && min(has, gets) > 0 {
		return fmt.Errorf("%w volume %q: its source is a raw volume with sectors of %d bytes, and pool %q would give it sectors of %d, "+
			"on which its content may be unreadable", model.ErrInvalid, record.Name, has, record.Pool, gets)
	}
	return nil
}

// checkRecruit refuses a disk whose sector size none of the group's has. lvm would too, but only after it had written its label.
func (g Group) checkRecruit(d inventory.Disk) error {
	if len(g.Disks) == 0 || slices.ContainsFunc(g.Disks, func(pv lvm2.Disk) bool { return pv.SectorBytes == d.SectorBytes }) {
		return nil
	}
	return fmt.Errorf("its sectors have %d bytes, and those of the group's disks %d: give it another Pool", d.SectorBytes, g.Disks[0].SectorBytes)
}

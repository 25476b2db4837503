package lvm2

import (
	"cmp"
	"context"
	"path/filepath"
	"slices"
	"strconv"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/host/blockdev"
)

// Group is a volume group.
type Group struct {
	Name, UUID  string
	Tags        []string
	ExtentBytes int64
	Disks       []Disk
	// Volumes has no hidden ones: their extents count for the volume that they serve.
	Volumes map[string]Volume
	// Move is zero unless one is under way or was interrupted.
	Move Move
}

// Disk is a physical volume.
type Disk struct {
	UUID string
	// Path is the one of the Tool's devices that leads to it, or empty.
	Path string
	// Missing stays set when a disk has returned, until RestoreDisk.
	Missing     bool
	Allocatable bool
	SizeBytes   int64
	FreeBytes   int64
	// SectorBytes is its logical sector size, if it has a Path.
	SectorBytes int64
	// FirstExtent is the byte at which its extents start.
	FirstExtent int64
	// Free are its free extents, in order.
	Free []Range
}

// Volume is a logical volume.
type Volume struct {
	Name      string
	SizeBytes int64
	Tags      []string
	// ThinPool names the pool of a thin volume.
	ThinPool string
	// MetadataBytes is set for a thin pool, and only for one.
	MetadataBytes int64
	// Extents gives its bytes on each disk, by UUID. Those that are Moving count where they go.
	Extents map[string]int64
	Moving  bool
}

// Move is extents on their way to another disk.
type Move struct {
	// From is the path of the disk that they leave.
	From string
	// LeftBytes are still to be copied.
	LeftBytes int64
}

// Partial says whether a disk is missing. lvm then allocates and moves nothing.
func (g Group) Partial() bool {
	return slices.ContainsFunc(g.Disks, func(d Disk) bool { return d.Missing })
}

// Disk returns the disk with that UUID.
func (g Group) Disk(uuid string) (Disk, bool) {
	if i := slices.IndexFunc(g.Disks, func(d Disk) bool { return d.UUID == uuid }); i >= 0 {
		return g.Disks[i], true
	}
	return Disk{}, false
}

// Extents returns the Extents of a volume, which for a thin one are its pool's.
func (g Group) Extents(v Volume) map[string]int64 {
	if v.ThinPool != "" {
		return g.Volumes[v.ThinPool].Extents
	}
	return v.Extents
}

// Report describes the groups that have a disk among the Tool's devices.
func (t Tool) Report(ctx context.Context) ([]Group, error) {
	if len(t.Devices) == 0 {
		return nil, nil
	}
	out, err := t.bounded(ctx, newCommand("fullreport", "--all", "--reportformat", "json", "--units", "b", "--nosuffix",
		"--configreport", "vg", "--options", "vg_name,vg_uuid,vg_tags,vg_extent_size",
		"--configreport", "pv", "--options", "pv_name,pv_major,pv_minor,pv_uuid,pv_missing,pv_allocatable,pv_size,pv_free,pe_start",
		"--configreport", "lv", "--options", "lv_name,lv_uuid,lv_size,lv_tags,lv_parent,pool_lv,lv_metadata_size,move_pv,copy_percent",
		"--configreport", "pvseg", "--options", "pv_uuid,lv_uuid,pvseg_start,pvseg_size",
		"--configreport", "seg", "--options", "lv_uuid,seg_pe_ranges"))
	if err != nil {
		return nil, err
	}
	return parseReport(out, t.given())
}

// given returns each of the Tool's devices with its Path and SectorBytes.
func (t Tool) given() map[blockdev.Number]Disk {
	disks := map[blockdev.Number]Disk{}
	for _, path := range t.Devices {
		if number, ok := blockdev.NumberAt(path); ok {
			// A partition has its disk's queue.
			const attribute = "/queue/logical_block_size"
			dir, _ := filepath.EvalSymlinks("/sys/dev/block/" + number.String())
			sector, _ := strconv.ParseInt(cmp.Or(files.Text(dir, attribute), files.Text(filepath.Dir(dir), attribute)), 10, 64)
			disks[number] = Disk{Path: path, SectorBytes: sector}
		}
	}
	return disks
}

package inventory

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"berth.io/berth/internal/base/files"
	"berth.io/berth/internal/model"
)

// Scan reads sysfs and udev's links, in time that grows with the number of
// devices and no faster. A device that cannot be read has a Fault.
func (inv *Inventory) Scan() (*Snapshot, error) {
	r := inv.newReader()
	names, err := files.Names(r.class)
	if err != nil {
		return nil, fmt.Errorf("list block devices: %w", err)
	}
	var devices []*device
	for _, name := range names {
		if _, ok := r.device(name); ok {
			devices = append(devices, r.seen[name])
		}
	}
	r.relate(devices)
	r.markGuarded(devices)
	r.markAwaited(devices)
	flagOverlaps(devices)
	return newSnapshot(inv.host.Dev, inv.markFailing(merge(devices))), nil
}

// relate fills in what each device's neighbours and links say of it.
func (r *reader) relate(devices []*device) {
	byPath := map[string]*device{}
	for _, d := range devices {
		byPath[d.Path] = d
	}
	for _, d := range devices {
		if d.Kind == Loop {
			r.stackLoop(d, byPath)
		}
		if d.Kind == Partition {
			parent := r.seen[d.below[0]]
			parent.Partitions = append(parent.Partitions, d.Name)
		}
	}
	for _, d := range devices {
		r.descend(d, d.below, map[string]bool{d.Name: true})
	}
	kinds, _ := files.Names(filepath.Join(r.host.Dev, "disk")) // absent without udev
	dirs := []string{filepath.Join(r.host.Dev, "mapper"), filepath.Join(r.host.Dev, "md")}
	for _, kind := range kinds {
		dirs = append(dirs, filepath.Join(r.host.Dev, "disk", kind))
	}
	for _, dir := range dirs {
		links, _ := files.Names(dir)
		for _, link := range links {
			if d := byPath[follow(dir, link)]; d != nil {
				d.Links = append(d.Links, filepath.Join(dir, link))
			}
		}
	}
}

// descend adds the named devices, and all below them, to top's Beneath. It
// passes through devices that are no disks, such as logical volumes.
func (r *reader) descend(top *device, names []string, visited map[string]bool) {
	for _, name := range names {
		if visited[name] {
			continue
		}
		visited[name] = true
		if d := r.seen[name]; d != nil {
			top.Beneath, top.Fabric = append(top.Beneath, d.ID), top.Fabric || d.Fabric
			r.descend(top, d.below, visited)
		} else {
			slaves, _ := files.Names(filepath.Join(r.class, name, "slaves"))
			r.descend(top, slaves, visited)
		}
	}
}

// flagOverlaps finds loop devices over different but overlapping parts of a file.
func flagOverlaps(devices []*device) {
	byFile := map[string][]*device{}
	for _, d := range devices {
		if d.Kind != Loop {
			continue
		}
		for _, other := range byFile[d.BackingFile] {
			if d.ID != other.ID && d.offset-other.offset < other.SizeBytes && other.offset-d.offset < d.SizeBytes {
				d.Ambiguous, d.Fault = true, "it overlaps "+other.Path+" in their backing file"
				other.Ambiguous, other.Fault = true, "it overlaps "+d.Path+" in their backing file"
			}
		}
		byFile[d.BackingFile] = append(byFile[d.BackingFile], d)
	}
}

// merge makes one disk of all the paths to it, and flags the devices that share
// an ID without being such paths.
func merge(devices []*device) []Disk {
	byID, mapped := map[model.DiskID][]*device{}, map[string]model.DiskID{}
	for _, d := range devices {
		for _, path := range d.OtherPaths {
			mapped[path.Name] = d.ID
		}
	}
	for _, d := range devices {
		// A partition of one path of a map cannot be opened.
		if d.Kind != Partition || mapped[d.below[0]] == "" {
			id := cmp.Or(mapped[d.Name], d.ID)
			byID[id] = append(byID[id], d)
		}
	}
	var disks []Disk
	ambiguous := map[model.DiskID]bool{}
	for _, group := range byID {
		for _, disk := range mergeGroup(group, mapped) {
			disks, ambiguous[disk.ID] = append(disks, disk), disk.Ambiguous
		}
	}
	for i := range disks {
		d := &disks[i]
		if !d.Ambiguous && d.Kind == Partition && ambiguous[d.Beneath[0]] {
			d.Ambiguous, d.Fault = true, "its disk cannot be told from another"
		}
		slices.Sort(d.Links)
		slices.Sort(d.Beneath)
		d.Beneath = slices.Compact(d.Beneath)
	}
	slices.SortFunc(disks, func(a, b Disk) int {
		return cmp.Or(cmp.Compare(a.Number.Major, b.Number.Major), cmp.Compare(a.Number.Minor, b.Number.Minor), cmp.Compare(a.Name, b.Name))
	})
	return disks
}

func mergeGroup(group []*device, mapped map[string]model.DiskID) []Disk {
	// The oldest working path leads, so that a new one changes nothing.
	slices.SortStableFunc(group, func(a, b *device) int {
		return cmp.Or(cmp.Compare(a.rank(), b.rank()), cmp.Compare(a.Seq, b.Seq))
	})
	first := group[0]
	disk := first.Disk
	disk.OtherPaths = nil
	for _, d := range group[1:] {
		inMap := first.Multipath && mapped[d.Name] != ""
		if !inMap && (!first.manyPorts || !d.manyPorts || d.Serial != first.Serial || d.SizeBytes != first.SizeBytes) {
			return twins(group)
		}
		disk.OtherPaths, disk.Links = append(disk.OtherPaths, d.Node), append(disk.Links, d.Links...)
		disk.Partitions, disk.Fabric = append(disk.Partitions, d.Partitions...), disk.Fabric || d.Fabric
		disk.Tenant, disk.Guarded = cmp.Or(disk.Tenant, d.Tenant), disk.Guarded || d.Guarded
		if !inMap {
			disk.Holders = append(disk.Holders, d.Holders...)
			disk.Awaited = cmp.Or(disk.Awaited, d.Awaited)
			if first.Multipath && d.Fault == "" {
				disk.Fault = "its path " + d.Path + " is not in its multipath map"
			}
		}
	}
	if disk.Multipath {
		disk.Awaited = ""
	}
	return []Disk{disk}
}

func (d *device) rank() int {
	switch {
	case d.Multipath:
		return 0
	case d.Fault == "":
		return 1
	}
	return 2
}

func twins(group []*device) []Disk {
	const named = 4 // a shelf of disks can share one serial
	var paths []string
	for _, d := range group[:min(len(group), named)] {
		paths = append(paths, d.Path)
	}
	fault := fmt.Sprintf("%d disks report one identity, %s, among them %s", len(group), group[0].ID, strings.Join(paths, " and "))
	disks := make([]Disk, len(group))
	for i, d := range group {
		disks[i] = d.Disk
		disks[i].Ambiguous, disks[i].Fault = true, fault
	}
	return disks
}

// Package lvm keeps volumes as logical volumes: it works out a group's space and
// its drains, and makes, grows, copies and zeroes volumes. It touches only those
// that carry berth's tags, and never decides which disks a group has.
//
// Free extents hold no tenant's data: a deleted volume stays allocated, pending zeroing,
// until it has been zeroed. Where that cannot be promised the disk is marked NeedsZeroing, and
// extents are zeroed as they are given out. Thin pools zero their own blocks.
package lvm

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
)

// Report is what lvm and the kernel last said of a group. It is shared, so nobody changes it.
type Report struct {
	lvm2.Group
	// Fills has an entry for each active thin pool.
	Fills map[string]lvm2.Fill
	// Checking says that a slow thin_check has the group's lock.
	Checking bool
	// Err says why the rest is old, or empty.
	Err error
}

// Group is a Report beside the ledger, at one moment. Its methods do no I/O.
type Group struct {
	Report
	State   ledger.State
	Members []ledger.Disk
	// Failing says which disks take no new extents, whatever their standing.
	Failing func(model.DiskID) bool
	// focus is the thin pool that its disk's space is to be for, if it matters.
	focus string
}

// member returns the record of the disk that has a physical volume.
func (g Group) member(uuid string) ledger.Disk {
	if i := slices.IndexFunc(g.Members, func(d ledger.Disk) bool { return d.Member.UUID == uuid }); i >= 0 {
		return g.Members[i]
	}
	return ledger.Disk{}
}

// physical returns the physical volume on a disk. It has no Path if there is none.
func (g Group) physical(id string) lvm2.Disk {
	d, _ := g.Disk(g.State.Disks[model.DiskID(id)].Member.UUID)
	return d
}

// DisksOf returns the disks beneath a logical volume, sorted. One that berth has
// never seen has the ID of its physical volume.
func (g Group) DisksOf(name string) (ids []model.DiskID) {
	for uuid := range g.Extents(g.Volumes[name]) {
		ids = append(ids, cmp.Or(g.member(uuid).ID, model.DiskID("pv:"+uuid)))
	}
	slices.Sort(ids)
	return ids
}

// records returns the group's volumes, by the names of their logical volumes.
func (g Group) records() map[string]ledger.Volume {
	records := map[string]ledger.Volume{}
	for v := range g.State.Volumes.All() {
		if v.Kind == placement.LVM && v.LVM.Group == g.Name {
			records[v.LVM.Name] = v
		}
	}
	return records
}

// pending returns the volumes whose Promise lvm has yet to allocate.
func (g Group) pending() (volumes []ledger.Volume) {
	for name, v := range g.records() {
		if lv, exists := g.Volumes[name]; !exists && v.Phase == ledger.Reserved || exists && lv.SizeBytes < v.GrowBytes {
			volumes = append(volumes, v)
		}
	}
	return volumes
}

// PendingZero returns, sorted, the logical volumes that wait to be zeroed and removed.
func (g Group) PendingZero() (names []string) {
	records := g.records()
	for name, lv := range g.Volumes {
		owner, recorded := records[strings.TrimSuffix(name, scratchSuffix)]
		atWork := recorded && (name == owner.LVM.Name || owner.GrowBytes != 0)
		// A thin pool that is no pool was interrupted as it was being made.
		if !atWork && (has(lv, pendingZeroTag) || has(lv, thinPoolTag) && lv.MetadataBytes == 0) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// On returns, sorted, the names of the volumes that have any part on a disk.
func (g Group) On(id model.DiskID) (names []string) {
	for name, v := range g.records() {
		if g.UUID == "" && v.Disk == id || slices.Contains(g.DisksOf(name), id) || g.leaves(g.Volumes[name], g.State.Disks[id]) {
			names = append(names, v.Name)
		}
	}
	slices.Sort(names)
	return names
}

// Beneath is DisksOf, with the disk that the logical volume is on its way off.
func (g Group) Beneath(name string) []model.DiskID {
	ids := g.DisksOf(name)
	for _, d := range g.Members {
		if g.leaves(g.Volumes[name], d) && !slices.Contains(ids, d.ID) {
			ids = append(ids, d.ID)
		}
	}
	slices.Sort(ids)
	return ids
}

// leaves says whether a logical volume is on its way off the disk.
func (g Group) leaves(lv lvm2.Volume, d ledger.Disk) bool {
	pv, _ := g.Disk(d.Member.UUID)
	return (lv.Moving || g.Volumes[lv.ThinPool].Moving) && pv.Path == g.Move.From
}

// Frozen says why lvm can allocate nothing in the group, if it cannot.
func (g Group) Frozen() error {
	if g.Checking {
		return errChecking
	}
	if g.Err != nil || !g.Partial() {
		return g.Err
	}
	var names []string
	for _, d := range g.Disks {
		if d.Missing {
			names = append(names, cmp.Or(string(g.member(d.UUID).ID), "with the physical volume "+d.UUID))
		}
	}
	return fmt.Errorf("disk %s is %w from volume group %s, so lvm allocates nothing there: put it back, or delete its claims and drain it",
		strings.Join(names, ", disk "), model.ErrMissing, g.Name)
}

// needsZeroing says whether any of these parts may hold something other than zeros.
func (g Group) needsZeroing(parts []placement.Part) bool {
	// A move that someone aborts leaves half a copy behind.
	return slices.ContainsFunc(g.Members, func(d ledger.Disk) bool {
		return d.Member.Moving != "" || d.Member.NeedsZeroing && slices.ContainsFunc(parts, func(p placement.Part) bool { return p.Disk == string(d.ID) })
	})
}

// startsSoiled says whether a new volume's extents have to be zeroed. A new filesystem can do with extents
// that have yet to be read, but a copy cannot, since the copier writes no zeros.
func (g Group) startsSoiled(v ledger.Volume) bool {
	parts := v.LVM.Promise.Parts()
	unread := func(part placement.Part) bool {
		d := g.State.Disks[model.DiskID(part.Disk)]
		return d.Member.ReadBytes < d.SizeBytes || d.Member.DataAt != 0
	}
	return !v.LVM.Thin && (g.needsZeroing(parts) || (v.Source != "" || v.Receiving()) && slices.ContainsFunc(parts, unread))
}

// Discover adds to the state the volumes that only tags describe, and brings the
// disks and sizes of the others up to date. It returns those that it added, and
// an error for each logical volume of berth's that it had to leave alone.
func (g Group) Discover() (added []ledger.Volume, strays []error) {
	records := g.records()
	for _, name := range slices.Sorted(maps.Keys(g.Volumes)) {
		lv := g.Volumes[name]
		v, recorded := records[name]
		if !recorded {
			var err error
			if v, err = g.rebuild(lv); errors.Is(err, errUntagged) {
				continue
			} else if err != nil {
				strays = append(strays, fmt.Errorf("logical volume %s/%s is left alone: %w", g.Name, name, err))
				continue
			}
			added = append(added, v)
		}
		if v.Disk = ""; len(g.DisksOf(name)) == 1 {
			v.Disk = g.DisksOf(name)[0]
		}
		if v.Phase == ledger.Ready && v.GrowBytes == 0 && lv.SizeBytes > v.SizeBytes {
			v.SizeBytes, v.Due.Fill = lv.SizeBytes, true
		}
		g.State.Volumes.Put(v)
	}
	return added, strays
}

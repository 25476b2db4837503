package report

import (
	"context"
	"slices"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
)

// Disks describes the named disks, or with no names every disk that is attached
// or recorded. A name is a path, an ID or a short ID; an unknown one is
// inventory.ErrNotFound. It probes those that no Pool's probe has covered.
func (v *View) Disks(ctx context.Context, names ...string) ([]model.Disk, error) {
	attached, missing, err := v.LookUp(names)
	if err != nil {
		return nil, err
	}
	probed := *v.View.View
	probed.Probe(ctx, slices.DeleteFunc(slices.Clone(attached), func(d inventory.Disk) bool { return v.Verdicts[d.ID].State != "" }))
	return probed.DescribeAll(attached, missing), ctx.Err()
}

// Known describes every disk that a Pool selects or the ledger has a record of.
// Unlike Disks, it opens no device and starts no process.
func (v *View) Known() []model.Disk {
	attached, missing, _ := v.LookUp(nil) // Only a name can be unknown.
	return v.DescribeAll(slices.DeleteFunc(slices.Clone(attached), func(d inventory.Disk) bool {
		_, recorded := v.State.Disks[d.ID]
		return !recorded && v.PoolOf(d.ID) == nil && v.Sharing.Borrowable[d.ID] == ""
	}), missing)
}

// Selected returns the paths of the disks that any of these Pools selects,
// whether or not it gets them.
func (v *View) Selected(pools ...string) (paths []string) {
	for _, d := range v.Snapshot.Disks {
		if slices.ContainsFunc(v.Selectors[d.ID], func(name string) bool { return slices.Contains(pools, name) }) {
			paths = append(paths, d.Path)
		}
	}
	return paths
}

// Unselected returns the disks that Known leaves out, but for loop devices and
// partitions, which are seldom meant for a Pool.
func (v *View) Unselected() []inventory.Disk {
	return slices.DeleteFunc(slices.Clone(v.Snapshot.Disks), func(d inventory.Disk) bool {
		return v.Owns(d) || d.Kind == inventory.Loop || d.Kind == inventory.Partition
	})
}

// Worldwide says whether a disk's ID would mean the same disk on another machine.
func (v *View) Worldwide(id model.DiskID) bool {
	d, err := v.Snapshot.Find(id)
	return err == nil && (d.Identity == inventory.ByWWID || d.Fabric && d.Identity == inventory.BySerial)
}

// Counters reads the I/O counters of an attached disk.
func (v *View) Counters(id model.DiskID) (inventory.Counters, error) {
	d, err := v.Snapshot.Find(id)
	if err != nil {
		return inventory.Counters{}, err
	}
	return v.Inventory.Counters(d)
}

// Reading says whether a disk is being read in full.
func (v *View) Reading() bool {
	return slices.ContainsFunc(v.Snapshot.Disks, func(d inventory.Disk) bool { return v.Obstacles[d.ID] == nil && v.ToRead(d) })
}

package storage

import (
	"slices"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
)

// Known describes every disk that a Pool selects or the ledger has a record of.
// Unlike Disks, it opens no device and starts no process.
func (v *View) Known() []model.Disk {
	attached, missing, _ := v.lookUp(nil) // Only a name can be unknown.
	return v.describeAll(slices.DeleteFunc(slices.Clone(attached), func(d inventory.Disk) bool {
		_, recorded := v.state.Disks[d.ID]
		return !recorded && v.poolOf(d.ID) == nil && v.sharing.borrowable[d.ID] == ""
	}), missing)
}

// Selected returns the paths of the disks that any of these Pools selects,
// whether or not it gets them.
func (v *View) Selected(pools ...string) (paths []string) {
	for _, d := range v.snapshot.Disks {
		if slices.ContainsFunc(v.selectors[d.ID], func(name string) bool { return slices.Contains(pools, name) }) {
			paths = append(paths, d.Path)
		}
	}
	return paths
}

// Counters reads the I/O counters of an attached disk.
func (v *View) Counters(id model.DiskID) (inventory.Counters, error) {
	d, err := v.snapshot.Find(id)
	if err != nil {
		return inventory.Counters{}, err
	}
	return v.config.Inventory.Counters(d)
}

// PoolWarnings returns the PoolFindings about these Pools, as sentences.
func (v *View) PoolWarnings(pools ...string) (warnings []string) {
	for _, finding := range v.PoolFindings() {
		if slices.ContainsFunc(pools, func(name string) bool { return finding.Subject == "pool "+name }) {
			warnings = append(warnings, finding.String())
		}
	}
	return warnings
}

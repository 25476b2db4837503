// Package report answers questions about a node's storage at one moment: listings, offers, health
// and checks. It takes no lock but to probe a disk, and changes nothing.
package report

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/health"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

// View is a node's storage at one moment.
type View struct {
	pool.View
	// Monitor is nil if the root is only being looked at.
	Monitor *health.Monitor
	// LoadMirror reads the mirror of whole disks' owners.
	LoadMirror func(context.Context) (ledger.Owners, error)
	// CheckFiles reports the root's own files that are damaged.
	CheckFiles func() model.Findings
	// Rebuilt says that the state is not the ledger's, but what would replace it.
	Rebuilt bool
}

// Pools returns the Pools in force. They are shared, so nobody changes them.
func (v *View) Pools() []v1alpha1.Pool { return v.Survey.Pools }

// Preview returns the View that applying these Pools, beside those in force,
// would give. It probes the disks that they select, and changes nothing.
func (v *View) Preview(ctx context.Context, pools []v1alpha1.Pool) (*View, error) {
	kept := slices.DeleteFunc(slices.Clone(v.Pools()), func(old v1alpha1.Pool) bool {
		return slices.ContainsFunc(pools, func(p v1alpha1.Pool) bool { return p.Name == old.Name })
	})
	pools, err := pool.Merge(v.State, v.Pools(), append(kept, pools...))
	if err != nil {
		return nil, err
	}
	view, next := *v.View.View, *v
	if view.Survey, err = disks.TakeSurvey(v.Inventory, pools); err != nil {
		return nil, err
	}
	view.State.Volumes, view.State.Disks, view.Preview = v.State.Volumes.Clone(), maps.Clone(v.State.Disks), true
	view.Probe(ctx, slices.DeleteFunc(slices.Clone(view.Snapshot.Disks), func(d inventory.Disk) bool { return view.PoolOf(d.ID) == nil }))
	next.View = v.Set.Look(&view)
	for _, reader := range next.All() {
		reader.Discover(ctx)
	}
	return &next, ctx.Err()
}

// FitGrowth returns what is left of capacity, which is v's Capacity or less, once the
// demand's volume has grown to its size. It refuses what Expand would, and changes nothing.
func (v *View) FitGrowth(capacity placement.Node, d placement.Demand) (placement.Node, error) {
	record, exists := v.State.Volumes.Lookup(d.Name)
	switch {
	case !exists:
		return capacity, fmt.Errorf("volume %q: %w", d.Name, model.ErrNotFound)
	case d.Size() <= record.PromisedBytes():
		return capacity, nil
	}
	return v.Of(record).FitGrowth(capacity, record, d)
}

// Fill returns the part of the filesystem under a pool that is used or promised, from 0 to 1.
func (v *View) Fill(capacity placement.Pool) (fill float64, measured bool) {
	if p := v.Pool(capacity.Name); p != nil {
		return v.For(*p).Fill(*p)
	}
	return 0, false
}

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

// Unselected describes the disks that Known leaves out, but for loop devices and partitions,
// which are seldom meant for a Pool, unless a drain may need them. They are others', so it opens none.
func (v *View) Unselected() []model.Disk {
	others := slices.DeleteFunc(slices.Clone(v.Snapshot.Disks), func(d inventory.Disk) bool {
		_, closed := v.Closed[d.ID]
		return v.Owns(d) || !closed && (d.Kind == inventory.Partition || d.Kind == inventory.Loop && len(v.PoolsOn(d.ID)) == 0)
	})
	glimpsed := *v.View.View
	glimpsed.Verdicts = v.Inventory.Glimpse(others)
	return glimpsed.DescribeAll(others, nil)
}

// Worldwide says whether a disk's ID would mean the same disk on another machine.
func (v *View) Worldwide(id model.DiskID) bool {
	d, err := v.Snapshot.Find(id)
	return err == nil && d.Worldwide()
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

package storage

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"slices"

	"k8s.io/apimachinery/pkg/util/sets"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/lvm"
	"berth.io/berth/internal/storage/pool/whole"
)

// View is a node's storage at one moment. Nothing in it writes.
type View struct {
	survey
	config    Config
	state     ledger.State
	verdicts  map[model.DiskID]inventory.Verdict
	obstacles map[model.DiskID]error
	sharing   sharing
	allocated sets.Set[string]
	reports   *lvm.Reports
	// foresees says that Capacity counts the blank disks which lvm pools would take.
	foresees bool
	// core is nil in a View from Look.
	core *Core
	// rebuilt says that state is not the ledger's, but what would replace it.
	rebuilt bool
}

// View returns the present state.
func (c *Core) View() *View {
	c.mu.Lock()
	defer c.mu.Unlock()
	v := &View{
		survey: c.survey, config: c.config, core: c,
		verdicts: maps.Clone(c.verdicts), obstacles: maps.Clone(c.obstacles), sharing: c.sharing, allocated: c.allocated,
	}
	v.reports = c.backends.lvm.Reports.Copy(func() { v.state = c.ledger.State() })
	return v
}

// Pools returns the Pools in force. They are shared, so nobody changes them.
func (v *View) Pools() []v1alpha1.Pool { return v.pools }

// Look returns the View that Open would start from, and changes nothing. It
// needs no daemon, works beside one, and takes a missing root for an empty one.
// It probes no disk, so Capacity and Offers need a Preview.
func Look(ctx context.Context, config Config) (*View, error) {
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	if config.root, err = identify(config); err != nil {
		return nil, err
	}
	if err := recallDirectories(config); err != nil {
		return nil, err
	}
	pools, err := loadPools(config)
	if err != nil && !errors.Is(err, ledger.ErrCorrupt) { // Check reports that.
		return nil, err
	}
	recallFailing(config)
	recallReadings(config)
	v := &View{config: config, reports: new(lvm.Reports)}
	if v.survey, err = takeSurvey(config.Inventory, pools); err != nil {
		return nil, err
	}
	// A running agent may write the mirror between the two reads of recall.
	for range 2 {
		if v.state, v.rebuilt, err = recall(ctx, config, v.survey); err != nil {
			return nil, err
		} else if !v.rebuilt {
			break
		}
	}
	discover(config, v.state, pools)
	v.examineRecorded(ctx)
	v.readGroups(ctx, v.state.Groups())
	return v, nil
}

// LookOrEmpty is Look, but takes a root that the caller may not read for an empty one.
func LookOrEmpty(ctx context.Context, config Config) (*View, error) {
	v, err := Look(ctx, config)
	if !errors.Is(err, fs.ErrPermission) {
		return v, err
	}
	v = &View{state: ledger.NewState(), reports: new(lvm.Reports)}
	if v.config, err = config.withDefaults(); err != nil {
		return nil, err
	}
	v.survey, err = takeSurvey(v.config.Inventory, nil)
	return v, err
}

// Preview returns the View that applying these Pools, beside those in force,
// would give. It probes the disks that they select, and changes nothing.
func (v *View) Preview(ctx context.Context, pools []v1alpha1.Pool) (*View, error) {
	kept := slices.DeleteFunc(slices.Clone(v.pools), func(old v1alpha1.Pool) bool {
		return slices.ContainsFunc(pools, func(p v1alpha1.Pool) bool { return p.Name == old.Name })
	})
	pools, err := mergePools(v.state, v.pools, append(kept, pools...))
	if err != nil {
		return nil, err
	}
	next := *v
	if next.survey, err = takeSurvey(v.config.Inventory, pools); err != nil {
		return nil, err
	}
	next.state.Volumes, next.state.Disks = maps.Clone(v.state.Volumes), maps.Clone(v.state.Disks)
	next.reports, next.foresees = v.reports.Copy(func() {}), true
	discover(v.config, next.state, pools)
	next.examine(ctx, slices.DeleteFunc(slices.Clone(next.snapshot.Disks), func(d inventory.Disk) bool { return next.poolOf(d.ID) == nil }))
	next.readGroups(ctx, nil)
	return &next, ctx.Err()
}

// examine gives v fresh verdicts, of its own, on those of the disks that are unowned.
func (v *View) examine(ctx context.Context, disks []inventory.Disk) {
	disks = slices.DeleteFunc(slices.Clone(disks), func(d inventory.Disk) bool { return !unowned(v.state, d) })
	verdicts := make([]inventory.Verdict, len(disks))
	inventory.SideBySide(disks, func(i int, d inventory.Disk) { verdicts[i] = v.probe(ctx, d) })
	fresh := map[model.DiskID]inventory.Verdict{}
	maps.Copy(fresh, v.verdicts)
	for i, verdict := range verdicts {
		if verdict.State != "" {
			fresh[disks[i].ID] = verdict
		}
	}
	v.verdicts = fresh
}

// probe keeps out of the way of a grant, whose mkfs would find the disk busy.
func (v *View) probe(ctx context.Context, d inventory.Disk) (verdict inventory.Verdict) {
	if v.core != nil {
		release, err := v.core.diskLocks.Lock(ctx, d.ID)
		if err != nil {
			return verdict
		}
		defer release()
		if !unowned(v.core.ledger.State(), d) {
			return verdict
		}
	}
	return v.config.Inventory.Probe(ctx, d)
}

// takeable says whether the disk's Pool may take it, going by the last probe.
func (v *View) takeable(d inventory.Disk) bool { return v.eligible(d) && v.cleared(d.ID) }

// eligible is takeable, but for what other nodes want of the disk.
func (v *View) eligible(d inventory.Disk) bool { return v.seemsBlank(d) && v.whyNotBlank(d) == "" }

// seemsBlank is eligible, but for what a full read has found or has yet to.
func (v *View) seemsBlank(d inventory.Disk) bool {
	p := v.poolOf(d.ID)
	return p != nil && d.Fault == "" && unowned(v.state, d) && v.mayBe(d) == "" &&
		v.verdicts[d.ID].Takeable(p.Spec.Disks.AllowUnrecognizedData)
}

// mayBe returns a recorded disk that is away and could be d: moved to its slot, or
// with its data and a new ID.
func (v *View) mayBe(d inventory.Disk) model.DiskID {
	bySlot, written := d.Identity == inventory.BySlot, v.verdicts[d.ID].Cause == inventory.UnrecognizedData
	if !bySlot && !written {
		return ""
	}
	for _, record := range v.state.SortedDisks() {
		moved, renamed := bySlot && record.Attachment != "", written && record.Content == ledger.Used
		if record.Drained || record.SizeBytes != d.SizeBytes || !moved && !renamed {
			continue
		}
		if _, err := whole.Identify(v.snapshot, record); err != nil {
			return record.ID
		}
	}
	return ""
}

func (v *View) whole() whole.Backend {
	return whole.Backend{
		Inventory: v.config.Inventory,
		Record:    func(id model.DiskID) ledger.Disk { return v.state.Disks[id] },
		Snapshot:  func() *inventory.Snapshot { return v.snapshot },
	}
}

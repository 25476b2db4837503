package storage

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/lvm"
	"berth.io/berth/internal/storage/pool/whole"
)

// group returns what v knows of a volume group.
func (v *View) group(name string) lvm.Group { return v.backends(context.Background()).lvm.Group(name) }

// groupOf returns the name of the volume group that takes a Pool's new volumes, or "".
func (v *View) groupOf(p v1alpha1.Pool) string {
	for _, name := range v.state.Groups() {
		first := v.state.Members(name)[0]
		if borrowed := p.Spec.LVM.VolumeGroup; borrowed == name || borrowed == "" && first.Pool == p.Name && !first.Member.Borrowed {
			return name
		}
	}
	return ""
}

func (v *View) lvmCapacity(p v1alpha1.Pool) placement.Pool {
	name, err := v.groupOf(p), v.tool(nil).CheckDriver()
	if v.foresees && err == nil {
		v, name = v.foresee(p, name)
	}
	capacity := placement.Pool{Name: p.Name, Kind: placement.LVM}
	switch {
	case err != nil:
		capacity.Problem = err.Error()
	case name != "":
		capacity = v.group(name).Capacity(p)
	case p.Spec.Disks != nil:
		capacity.Problem = v.whyEmpty(p.Name)
	case v.whyNotBorrowed(p.Name) != "":
		capacity.Problem = v.whyNotBorrowed(p.Name)
	default:
		capacity.Problem = fmt.Sprintf("no disk of this node has just one volume group named %q", p.Spec.LVM.VolumeGroup)
	}
	return capacity
}

// pin ties a copy to the thin pool whose blocks it is to share, or returns a *placement.Misfit.
func (v *View) pin(d placement.Demand) (placement.Demand, error) {
	p, source := v.pool(d.Pool), v.state.Volumes[d.Source]
	if p == nil || p.Spec.LVM == nil || p.Spec.LVM.Thin == nil || !source.LVM.Thin {
		return d, nil
	}
	g := v.group(v.groupOf(*p))
	d.On = g.Beside(source)
	capacity := placement.Node{ID: v.config.NodeID, Pools: []placement.Pool{g.CapacityBeside(source, *p)}}
	_, err := placement.Fit(capacity, placement.Request{Claims: []placement.Demand{d}})
	return d, err
}

// foresee returns the View in which a Pool's group, which it names, has taken its blank disks.
func (v *View) foresee(p v1alpha1.Pool, name string) (*View, string) {
	next := *v
	next.state.Disks, next.reports = maps.Clone(v.state.Disks), v.reports.Copy(func() {})
	for _, d := range v.recruits(p) {
		if name == "" {
			name = lvm.NewGroupName(p.Name)
		}
		next.reports.Foresee(next.state, ledger.Disk{ID: d.ID, Pool: p.Name, SizeBytes: d.SizeBytes, Owner: model.Owner{Group: name}})
	}
	return &next, name
}

// recruits returns the blank disks that a Pool may add to its group.
func (v *View) recruits(p v1alpha1.Pool) (disks []inventory.Disk) {
	for _, d := range v.snapshot.Disks {
		if owner := v.poolOf(d.ID); owner != nil && owner.Name == p.Name && v.takeable(d) {
			disks = append(disks, d)
		}
	}
	return disks
}

func (v *View) tool(disks []inventory.Disk) lvm2.Tool {
	tool := lvm2.Tool{NoDriver: v.config.NoDeviceMapper}
	for _, d := range disks {
		tool.Devices = append(tool.Devices, d.Path)
	}
	return tool
}

// suspects returns the disks that may belong to a group and are not known to,
// which never includes one that a tenant has written to.
func (v *View) suspects() (disks []inventory.Disk) {
	anywhere := slices.ContainsFunc(v.pools, func(p v1alpha1.Pool) bool {
		return borrows(p) != "" && v.group(borrows(p)).Frozen() != nil
	})
	for _, d := range v.snapshot.Disks {
		record, p, cause := v.state.Disks[d.ID], v.poolOf(d.ID), v.verdicts[d.ID].Cause
		moved := record.Owner.Group != "" && record.Attachment != whole.Attachment(d)
		selected := p != nil && p.Spec.LVM != nil && (cause == inventory.Signature || cause == inventory.InUse || d.Failing != "")
		// A group that waits to be borrowed is read even if it is contested, so that the node goes on saying that it wants it.
		readable := v.sharing.contested[d.ID] == "" || v.sharing.borrowable[d.ID] != ""
		if (d.Fault == "" || d.Failing != "" && !d.Ambiguous) && readable && d.Tenant == "" && (moved || unowned(v.state, d) && (selected || anywhere && p == nil)) {
			disks = append(disks, d)
		}
	}
	return disks
}

// exploration is the groups that lvm found, and the disks that it read, by path.
type exploration struct {
	groups []lvm2.Group
	disks  map[string]inventory.Disk
}

// explore has lvm read the suspects, if there are any, beside the groups' own disks.
func (v *View) explore(ctx context.Context) (e exploration, err error) {
	disks := v.suspects()
	if len(disks) == 0 || v.tool(nil).CheckDriver() != nil {
		return e, nil
	}
	for _, record := range v.state.SortedDisks() {
		if d, err := whole.Identify(v.snapshot, record); err == nil && record.Owner.Group != "" {
			disks = append(disks, d)
		}
	}
	e.groups, err = v.tool(disks).Report(ctx)
	e.disks = map[string]inventory.Disk{}
	for _, d := range disks {
		e.disks[d.Path], err = d, errors.Join(err, v.config.Inventory.Verify(d))
	}
	if err != nil {
		return exploration{}, fmt.Errorf("look for volume groups: %w", err)
	}
	return e, nil
}

// recognize records in v's state the disks of berth's groups, and returns the groups that gained one.
// The disks of an existing group that is not yet cleared become v's borrowable ones instead.
func (v *View) recognize(e exploration) (gained []string) {
	v.sharing.borrowable = map[model.DiskID]string{}
	for _, g := range e.groups {
		template, ours := v.templateFor(g, e)
		if !ours {
			continue
		}
		before := v.state.Members(g.Name)
		if template.Member.Borrowed && len(before) == 0 && v.awaitClearance(g, template.Pool, e) {
			continue
		}
		v.enlist(g, template, e)
		if !slices.Equal(before, v.state.Members(g.Name)) {
			gained = append(gained, g.Name)
		}
	}
	return gained
}

// templateFor returns the record that a newly found disk of the group starts from, if the group is berth's to use.
func (v *View) templateFor(g lvm2.Group, e exploration) (template ledger.Disk, ours bool) {
	template = ledger.Disk{Owner: model.Owner{Group: g.Name}, Content: ledger.Used, Member: ledger.Member{Standing: ledger.Joined, NeedsZeroing: true}}
	if members := v.state.Members(g.Name); len(members) > 0 {
		template.Pool, template.Member.Borrowed = members[0].Pool, members[0].Member.Borrowed
		return template, slices.ContainsFunc(members, func(d ledger.Disk) bool { _, shared := g.Disk(d.Member.UUID); return shared })
	}
	for _, p := range v.pools {
		switch template.Pool = p.Name; {
		case p.Spec.LVM == nil:
		case p.Spec.LVM.VolumeGroup == g.Name:
			template.Member.Borrowed = true
			return template, !slices.ContainsFunc(e.groups, func(other lvm2.Group) bool { return other.Name == g.Name && other.UUID != g.UUID })
		case !slices.ContainsFunc(lvm.GroupTags(p.Name, v.config.NodeID), func(tag string) bool { return !slices.Contains(g.Tags, tag) }):
			return template, slices.ContainsFunc(g.Disks, func(pv lvm2.Disk) bool { return slices.Contains(v.selectors[e.disks[pv.Path].ID], p.Name) })
		}
	}
	return template, false
}

// enlist gives each physical volume of a group one record, under the ID of the
// disk that has it now. One that has never been seen goes by its UUID.
func (v *View) enlist(g lvm2.Group, template ledger.Disk, e exploration) {
	known := map[string]ledger.Disk{}
	for _, record := range v.state.Members(g.Name) {
		if pv, _ := g.Disk(record.Member.UUID); pv.UUID != "" {
			if known[pv.UUID] = record; pv.Path != "" {
				delete(v.state.Disks, record.ID)
			}
		}
	}
	for _, pv := range g.Disks {
		record, recorded := known[pv.UUID]
		if !recorded {
			record = template
			record.ID, record.SizeBytes, record.Member.UUID = model.DiskID("pv:"+pv.UUID), pv.SizeBytes, pv.UUID
		}
		if d, attached := e.disks[pv.Path]; attached {
			record.ID, record.SizeBytes, record.Attachment = d.ID, d.SizeBytes, whole.Attachment(d)
		} else if recorded {
			continue
		}
		if holder, held := v.state.Disks[record.ID]; !held || holder.Owner.Group != "" {
			v.state.PutDisk(record)
		}
	}
}

// absorb brings v's state up to date with its reports, and returns the volumes that only tags described.
func (v *View) absorb() (added []ledger.Volume) {
	for _, name := range v.state.Groups() {
		g := v.group(name)
		if g.Err == nil {
			found, _ := g.Discover() // Check reports the rest.
			added = append(added, found...)
		}
		wanted := slices.ContainsFunc(v.pools, func(p v1alpha1.Pool) bool { return borrows(p) == name })
		idle := len(g.PendingZero()) == 0 && !slices.ContainsFunc(v.state.SortedVolumes(), func(r ledger.Volume) bool { return r.LVM.Group == name })
		for _, d := range g.Members {
			_, listed := g.Disk(d.Member.UUID)
			removed := g.Err == nil && !listed && d.Member.Standing == ledger.Joined
			if removed || d.Member.Borrowed && idle && (!wanted || errors.Is(g.Err, model.ErrMissing)) {
				delete(v.state.Disks, d.ID)
			}
		}
	}
	return added
}

// readGroups gives a View that has no Core its reports, and the volumes that they describe.
func (v *View) readGroups(ctx context.Context, names []string) {
	for _, name := range names {
		v.backends(ctx).lvm.Reload(ctx, name)
	}
	if e, err := v.explore(ctx); err == nil {
		for _, name := range v.recognize(e) {
			v.backends(ctx).lvm.Reload(ctx, name)
		}
	}
	v.absorb()
}

// risk says why writes to a thin volume fail, or soon may.
func (v *View) risk(record ledger.Volume) error {
	if !record.LVM.Thin {
		return nil
	}
	limit := 100
	if p := v.pool(record.Pool); p != nil && p.Spec.LVM != nil && p.Spec.LVM.Thin != nil {
		limit = p.Spec.LVM.Thin.FillLimit
	}
	return v.group(record.LVM.Group).Risk(record, limit)
}

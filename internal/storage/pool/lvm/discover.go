package lvm

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/disks"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool"
)

func (v reader) Discover(ctx context.Context) {
	for _, name := range v.State.Groups() {
		if v.group(name).UUID == "" {
			v.backend.Reload(ctx, name)
		}
	}
	if e, err := v.explore(ctx); err == nil {
		for _, name := range v.recognize(e) {
			v.backend.Reload(ctx, name)
		}
	}
	v.absorb()
}

// recruits returns the blank disks that a Pool may add to its group.
func (v reader) recruits(p v1alpha1.Pool) (found []inventory.Disk) {
	for _, d := range v.Snapshot.Disks {
		if owner := v.PoolOf(d.ID); owner != nil && owner.Name == p.Name && v.Takeable(d) {
			found = append(found, d)
		}
	}
	return found
}

// suspects returns the disks that may belong to a group and are not known to,
// which never includes one that a tenant has written to.
func (v reader) suspects() (found []inventory.Disk) {
	anywhere := slices.ContainsFunc(v.Pools, func(p v1alpha1.Pool) bool {
		return pool.Borrows(p) != "" && v.group(pool.Borrows(p)).Frozen() != nil
	})
	for _, d := range v.Snapshot.Disks {
		record, p, cause := v.State.Disks[d.ID], v.PoolOf(d.ID), v.Verdicts[d.ID].Cause
		moved := record.Owner.Group != "" && record.Attachment != disks.Attachment(d)
		selected := p != nil && p.Spec.LVM != nil && (cause == inventory.Signature || cause == inventory.InUse || d.Failing != "")
		// A group that waits to be borrowed is read even if it is contested, so that the node goes on saying that it wants it.
		readable := v.Sharing.Contested[d.ID] == "" || v.Sharing.Borrowable[d.ID] != ""
		if (d.Fault == "" || d.Failing != "" && !d.Ambiguous) && readable && d.Tenant == "" && (moved || disks.Unowned(v.State, d) && (selected || anywhere && p == nil)) {
			found = append(found, d)
		}
	}
	return found
}

// exploration is the groups that lvm found, and the disks that it read, by path.
type exploration struct {
	groups []lvm2.Group
	disks  map[string]inventory.Disk
}

// explore has lvm read the suspects, if there are any, beside the disks of the groups whose lock is to be had.
func (v reader) explore(ctx context.Context) (e exploration, err error) {
	found, tool := v.suspects(), v.backend.kernel()
	if len(found) == 0 || tool.CheckDriver() != nil {
		return e, nil
	}
	for _, record := range v.State.SortedDisks() {
		if d, err := disks.Identify(v.Snapshot, record); err == nil && record.Owner.Group != "" && !v.group(record.Owner.Group).Checking {
			found = append(found, d)
		}
	}
	for _, d := range found {
		tool.Devices = append(tool.Devices, d.Path)
	}
	e.groups, err = tool.Report(ctx)
	e.disks = map[string]inventory.Disk{}
	for _, d := range found {
		e.disks[d.Path], err = d, errors.Join(err, v.Inventory.Verify(d))
	}
	if err != nil {
		return exploration{}, fmt.Errorf("look for volume groups: %w", err)
	}
	return e, nil
}

// recognize records in v's state the disks of berth's groups, and returns the groups that gained one.
// The disks of an existing group that is not yet cleared become v's borrowable ones instead.
func (v reader) recognize(e exploration) (gained []string) {
	v.Sharing.Borrowable = map[model.DiskID]string{}
	for _, g := range e.groups {
		template, ours := v.templateFor(g, e)
		if !ours {
			continue
		}
		before := v.State.Members(g.Name)
		if template.Member.Borrowed && len(before) == 0 && v.awaitClearance(g, template.Pool, e) {
			continue
		}
		v.enlist(g, template, e)
		if !slices.Equal(before, v.State.Members(g.Name)) {
			gained = append(gained, g.Name)
		}
	}
	return gained
}

// templateFor returns the record that a newly found disk of the group starts from, if the group is berth's to use.
func (v reader) templateFor(g lvm2.Group, e exploration) (template ledger.Disk, ours bool) {
	template = ledger.Disk{Owner: model.Owner{Group: g.Name}, Content: ledger.Used, Member: ledger.Member{Standing: ledger.Joined, NeedsZeroing: true}}
	if members := v.State.Members(g.Name); len(members) > 0 {
		template.Pool, template.Member.Borrowed = members[0].Pool, members[0].Member.Borrowed
		return template, slices.ContainsFunc(members, func(d ledger.Disk) bool { _, shared := g.Disk(d.Member.UUID); return shared })
	}
	for _, p := range v.Pools {
		switch template.Pool = p.Name; {
		case p.Spec.LVM == nil:
		case p.Spec.LVM.VolumeGroup == g.Name:
			template.Member.Borrowed = true
			return template, !slices.ContainsFunc(e.groups, func(other lvm2.Group) bool { return other.Name == g.Name && other.UUID != g.UUID })
		case !slices.ContainsFunc(groupTags(p.Name, v.NodeID), func(tag string) bool { return !slices.Contains(g.Tags, tag) }):
			return template, slices.ContainsFunc(g.Disks, func(pv lvm2.Disk) bool { return slices.Contains(v.Selectors[e.disks[pv.Path].ID], p.Name) })
		}
	}
	return template, false
}

// awaitClearance says whether any disk of an existing group is not cleared, and then
// notes that the Pool wants them all. lvm's locks do not reach another machine.
func (v reader) awaitClearance(g lvm2.Group, pool string, e exploration) bool {
	var ids []model.DiskID
	for _, pv := range g.Disks {
		if d, attached := e.disks[pv.Path]; attached {
			ids = append(ids, d.ID)
		}
	}
	if !slices.ContainsFunc(ids, func(id model.DiskID) bool { return !v.Cleared(id) }) {
		return false
	}
	for _, id := range ids {
		v.Sharing.Borrowable[id] = pool
	}
	return true
}

// enlist gives each physical volume of a group one record, under the ID of the
// disk that has it now. One that has never been seen goes by its UUID.
func (v reader) enlist(g lvm2.Group, template ledger.Disk, e exploration) {
	known := map[string]ledger.Disk{}
	for _, record := range v.State.Members(g.Name) {
		if pv, _ := g.Disk(record.Member.UUID); pv.UUID != "" {
			if known[pv.UUID] = record; pv.Path != "" {
				delete(v.State.Disks, record.ID)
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
			record.ID, record.SizeBytes, record.Attachment = d.ID, d.SizeBytes, disks.Attachment(d)
		} else if recorded {
			continue
		}
		if holder, held := v.State.Disks[record.ID]; !held || holder.Owner.Group != "" {
			v.State.PutDisk(record)
		}
	}
}

// absorb brings v's state up to date with its reports, and returns the volumes that only tags described.
func (v reader) absorb() (added []ledger.Volume) {
	for _, name := range v.State.Groups() {
		g := v.group(name)
		if g.Err == nil {
			found, _ := g.Discover() // Check reports the rest.
			added = append(added, found...)
		}
		wanted := slices.ContainsFunc(v.Pools, func(p v1alpha1.Pool) bool { return pool.Borrows(p) == name })
		idle := len(g.PendingZero()) == 0 && !slices.ContainsFunc(v.State.SortedVolumes(), func(r ledger.Volume) bool { return r.LVM.Group == name })
		for _, d := range g.Members {
			_, listed := g.Disk(d.Member.UUID)
			removed := g.Err == nil && !listed && d.Member.Standing == ledger.Joined
			if removed || d.Member.Borrowed && idle && (!wanted || errors.Is(g.Err, model.ErrMissing)) {
				delete(v.State.Disks, d.ID)
			}
		}
	}
	return added
}

// situation sums up the Pools and disks on which the groups depend.
func (v reader) situation() string {
	var b strings.Builder
	suspects := v.suspects()
	for _, p := range v.Pools {
		if p.Spec.LVM != nil {
			fmt.Fprintln(&b, p.Name, p.Spec.LVM.VolumeGroup)
		}
	}
	for _, d := range v.Snapshot.Disks {
		p := v.PoolOf(d.ID)
		if p != nil && p.Spec.LVM != nil && v.Takeable(d) || v.State.Disks[d.ID].Owner.Group != "" ||
			slices.ContainsFunc(suspects, func(s inventory.Disk) bool { return s.ID == d.ID }) {
			fmt.Fprintln(&b, d.ID, d.Node, d.Fault, v.Cleared(d.ID))
		}
	}
	return b.String()
}

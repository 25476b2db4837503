package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/whole"
)

// Disks describes the named disks, or with no names every disk that is attached
// or recorded. A name is a path, an ID or a short ID; an unknown one is
// inventory.ErrNotFound. It probes those that no Pool's probe has covered.
func (v *View) Disks(ctx context.Context, names ...string) ([]model.Disk, error) {
	attached, missing, err := v.lookUp(names)
	if err != nil {
		return nil, err
	}
	probed := *v
	probed.examine(ctx, slices.DeleteFunc(slices.Clone(attached), func(d inventory.Disk) bool { return v.verdicts[d.ID].State != "" }))
	return probed.describeAll(attached, missing), ctx.Err()
}

func (v *View) describeAll(attached []inventory.Disk, missing []ledger.Disk) []model.Disk {
	disks := []model.Disk{}
	for _, d := range attached {
		disks = append(disks, v.describe(d))
	}
	for _, record := range missing {
		disks = append(disks, model.Disk{
			ID: record.ID, SizeBytes: record.SizeBytes, Pool: record.Pool, Owner: record.Owner, Tenancy: record.Tenancy, NUMANode: model.NoNUMANode,
			State: model.DiskMissing, Reason: "it is not attached; it is kept for " + record.Owner.String(),
		})
		switch d := &disks[len(disks)-1]; {
		case record.Drained:
			d.State, d.Reason = model.DiskDrained, "it has left its pool, and is not attached"
		case v.obstacles[record.ID] != nil && record.Member.Leaving():
			d.Reason += "; its drain is waiting: " + v.obstacles[record.ID].Error()
		}
	}
	return disks
}

func (v *View) lookUp(names []string) (attached []inventory.Disk, missing []ledger.Disk, err error) {
	away := slices.DeleteFunc(v.state.SortedDisks(), func(record ledger.Disk) bool {
		_, err := v.snapshot.Find(record.ID)
		return !errors.Is(err, inventory.ErrNotFound)
	})
	if len(names) == 0 {
		return v.snapshot.Disks, withoutDrained(away), nil
	}
	for _, name := range names {
		if i := slices.IndexFunc(away, func(r ledger.Disk) bool { return name == string(r.ID) || name == r.ID.Short() }); i >= 0 {
			missing = append(missing, away[i])
			continue
		}
		d, err := v.snapshot.Lookup(name)
		if err != nil {
			return nil, nil, err
		}
		attached = append(attached, d)
	}
	return attached, missing, nil
}

// Owns says whether a Pool selects the disk or the ledger has a claim on it, so
// that it must not be offered in any other way.
func (v *View) Owns(d inventory.Disk) bool {
	return !unowned(v.state, d) || v.poolOf(d.ID) != nil || v.sharing.borrowable[d.ID] != ""
}

func (v *View) describe(d inventory.Disk) model.Disk {
	out := model.Disk{Path: d.Path, ID: d.ID, SizeBytes: d.SizeBytes, Type: d.Type, Model: d.Model, Serial: d.Serial, NUMANode: d.NUMANode, Failing: d.Failing}
	if record, recorded := v.state.Disks[d.ID]; recorded {
		out.Pool, out.Owner, out.Tenancy, out.WipedBytes = record.Pool, record.Owner, record.Tenancy, record.WipedBytes
		out.State, out.Reason = v.describeRecord(record)
		if reason := v.whyNotBlank(d); record.Content == ledger.Blank && out.State == model.DiskHeld && reason != "" {
			out.State, out.Reason = model.DiskSetAside, reason
		}
		if obstacle := v.obstacles[d.ID]; obstacle != nil && obstacle.Error() != out.Reason {
			out.Reason += "; waiting: " + obstacle.Error()
		}
		if d.Failing != "" {
			out.Reason += "; it is failing: " + d.Failing
		}
		return out
	}
	out.Pool = v.sharing.borrowable[d.ID]
	if p := v.poolOf(d.ID); p != nil {
		out.Pool = p.Name
	}
	switch verdict, whole := v.verdicts[d.ID], partOf(v.state, d); {
	case whole != "":
		out.State, out.Reason = model.DiskHeld, "it is part of "+whole
	case d.Failing != "":
		out.State, out.Reason = model.DiskFailing, d.Failing
	case v.mayBe(d) == "" && v.whyAside(d) != "":
		out.State, out.Reason = model.DiskSetAside, v.whyAside(d)
	case v.mayBe(d) != "":
		out.State, out.Reason = model.DiskSetAside, fmt.Sprintf("it may be disk %s, which is away, in another slot or with a new ID", v.mayBe(d))
	case !v.cleared(d.ID) && (v.sharing.contested[d.ID] != "" || v.sharing.borrowable[d.ID] != "" || v.eligible(d)):
		out.State, out.Reason = v.describeUncleared(d.ID)
	case v.takeable(d) && v.isAllocated(d.ID):
		out.State, out.Reason = model.DiskPooled, "a ResourceClaim has been allocated it"
	case v.takeable(d) && v.poolOf(d.ID).Spec.LVM != nil && v.obstacles[d.ID] != nil:
		out.State, out.Reason = model.DiskPooled, "it cannot join its volume group: "+v.obstacles[d.ID].Error()
	case v.takeable(d):
		out.State, out.Reason = model.DiskPooled, fmt.Sprintf("Pool %q can give it out", out.Pool)
	default:
		out.State, out.Reason = cmp.Or(model.DiskState(verdict.State), model.DiskUnknown), cmp.Or(verdict.Reason, "it has not been probed yet")+v.whyPassedOver(d)
	}
	if out.State == model.DiskPooled && v.toRead(d) {
		r := v.config.Inventory.LastReading(d)
		out.Reason += fmt.Sprintf("; raw use waits until it has been read in full (%d%%)", percent(r.ZeroBytes, r.SizeBytes))
	}
	return out
}

func (v *View) describeRecord(record ledger.Disk) (model.DiskState, string) {
	switch _, err := whole.Identify(v.snapshot, record); {
	case record.SetAside != "":
		return model.DiskSetAside, record.SetAside
	case err != nil:
		return model.DiskSetAside, err.Error()
	case record.Member.DataAt != 0 && !record.Member.Leaving():
		return model.DiskSetAside, whyMemberIsAside(record)
	case record.Content == ledger.Wiping:
		return model.DiskWiping, fmt.Sprintf("it is being wiped (%d%%)", percent(record.WipedBytes, record.SizeBytes))
	case record.Drained:
		return model.DiskDrained, "it is empty and zeroed, and can be pulled"
	case record.Owner.Group != "":
		return v.describeMember(record)
	case record.Owner == model.Owner{}:
		return model.DiskKept, "it keeps its last tenant's data"
	}
	if err := v.config.strayed(record); err != nil {
		return model.DiskSetAside, err.Error()
	}
	if t := record.Tenancy; t.Name != "" {
		return model.DiskHeld, fmt.Sprintf("it is held by ResourceClaim %s/%s", t.Namespace, t.Name)
	}
	reason := "it is held by " + record.Owner.String()
	if volume := v.state.Volumes[record.Owner.Volume]; volume.ClaimName != "" {
		reason += fmt.Sprintf(" (claim %s/%s)", volume.ClaimNamespace, volume.ClaimName)
	}
	return model.DiskHeld, reason
}

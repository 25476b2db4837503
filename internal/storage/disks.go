package storage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/inventory"
	"berth.io/berth/internal/ledger"
	"berth.io/berth/internal/pool/whole"
)

// DiskState is what berth may do with a disk.
type DiskState string

// The states of a disk.
const (
	// DiskFree is blank and idle, and no Pool selects it.
	DiskFree = DiskState(inventory.Free)
	// DiskForeign is someone else's, or may be.
	DiskForeign = DiskState(inventory.Foreign)
	// DiskUnknown could not be examined.
	DiskUnknown = DiskState(inventory.Unknown)
	// DiskPooled is its Pool's to give.
	DiskPooled DiskState = "Pooled"
	// DiskKept has no holder, and still has its last tenant's data.
	DiskKept DiskState = "Kept"
	// DiskHeld has an owner.
	DiskHeld DiskState = "Held"
	// DiskWiping is being zeroed, or is waiting to be.
	DiskWiping DiskState = "Wiping"
	// DiskDraining is being emptied, and takes no new volume.
	DiskDraining DiskState = "Draining"
	// DiskDrained has left its lvm pool, and can be pulled.
	DiskDrained DiskState = "Drained"
	// DiskSetAside waits for an operator to wipe or confirm it.
	DiskSetAside DiskState = "SetAside"
	// DiskFailing is failing, and holds nothing of berth's.
	DiskFailing DiskState = "Failing"
	// DiskMissing has a record, and is not attached.
	DiskMissing DiskState = "Missing"
)

// Disk is one disk, as people see it.
type Disk struct {
	// Path is empty for a Missing disk.
	Path      string            `json:"path"`
	ID        inventory.DiskID  `json:"id"`
	SizeBytes int64             `json:"sizeBytes"`
	State     DiskState         `json:"state"`
	Reason    string            `json:"reason"`
	Pool      string            `json:"pool,omitempty"`
	Owner     ledger.Owner      `json:"owner,omitzero"`
	Type      v1alpha1.DiskType `json:"type,omitempty"`
	Model     string            `json:"model,omitempty"`
	Serial    string            `json:"serial,omitempty"`
	// NUMANode is inventory.NoNUMANode if the disk is near none.
	NUMANode int `json:"numaNode"`
	// Tenancy describes an owner that is a ResourceClaim.
	Tenancy ledger.Tenancy `json:"tenancy,omitzero"`
	// Failing says why the disk is thought to be failing, whatever its state.
	Failing string `json:"failingReason,omitempty"`
	// WipedBytes is how far a wipe has come.
	WipedBytes int64 `json:"wipedBytes,omitempty"`
}

// Disks describes the named disks, or with no names every disk that is attached
// or recorded. A name is a path, an ID or a short ID; an unknown one is
// inventory.ErrNotFound. It probes those that no Pool's probe has covered.
func (v *View) Disks(ctx context.Context, names ...string) ([]Disk, error) {
	attached, missing, err := v.lookUp(names)
	if err != nil {
		return nil, err
	}
	probed := *v
	probed.examine(ctx, slices.DeleteFunc(slices.Clone(attached), func(d inventory.Disk) bool { return v.verdicts[d.ID].State != "" }))
	return probed.describeAll(attached, missing), ctx.Err()
}

func (v *View) describeAll(attached []inventory.Disk, missing []ledger.Disk) []Disk {
	disks := []Disk{}
	for _, d := range attached {
		disks = append(disks, v.describe(d))
	}
	for _, record := range missing {
		disks = append(disks, Disk{
			ID: record.ID, SizeBytes: record.SizeBytes, Pool: record.Pool, Owner: record.Owner, Tenancy: record.Tenancy, NUMANode: inventory.NoNUMANode,
			State: DiskMissing, Reason: "it is not attached; it is kept for " + record.Owner.String(),
		})
		switch d := &disks[len(disks)-1]; {
		case record.Drained:
			d.State, d.Reason = DiskDrained, "it has left its pool, and is not attached"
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

func (v *View) describe(d inventory.Disk) Disk {
	out := Disk{Path: d.Path, ID: d.ID, SizeBytes: d.SizeBytes, Type: d.Type, Model: d.Model, Serial: d.Serial, NUMANode: d.NUMANode, Failing: d.Failing}
	if record, recorded := v.state.Disks[d.ID]; recorded {
		out.Pool, out.Owner, out.Tenancy, out.WipedBytes = record.Pool, record.Owner, record.Tenancy, record.WipedBytes
		out.State, out.Reason = v.describeRecord(record)
		if reason := v.whyNotBlank(d); record.Content == ledger.Blank && out.State == DiskHeld && reason != "" {
			out.State, out.Reason = DiskSetAside, reason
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
		out.State, out.Reason = DiskHeld, "it is part of "+whole
	case d.Failing != "":
		out.State, out.Reason = DiskFailing, d.Failing
	case v.mayBe(d) == "" && v.whyAside(d) != "":
		out.State, out.Reason = DiskSetAside, v.whyAside(d)
	case v.mayBe(d) != "":
		out.State, out.Reason = DiskSetAside, fmt.Sprintf("it may be disk %s, which is away, in another slot or with a new ID", v.mayBe(d))
	case !v.cleared(d.ID) && (v.sharing.contested[d.ID] != "" || v.sharing.borrowable[d.ID] != "" || v.eligible(d)):
		out.State, out.Reason = v.describeUncleared(d.ID)
	case v.takeable(d) && v.isAllocated(d.ID):
		out.State, out.Reason = DiskPooled, "a ResourceClaim has been allocated it"
	case v.takeable(d) && v.poolOf(d.ID).Spec.LVM != nil && v.obstacles[d.ID] != nil:
		out.State, out.Reason = DiskPooled, "it cannot join its volume group: "+v.obstacles[d.ID].Error()
	case v.takeable(d):
		out.State, out.Reason = DiskPooled, fmt.Sprintf("Pool %q can give it out", out.Pool)
	default:
		out.State, out.Reason = cmp.Or(DiskState(verdict.State), DiskUnknown), cmp.Or(verdict.Reason, "it has not been probed yet")+v.whyPassedOver(d)
	}
	if out.State == DiskPooled && v.toRead(d) {
		r := v.config.Inventory.LastReading(d)
		out.Reason += fmt.Sprintf("; raw use waits until it has been read in full (%d%%)", percent(r.ZeroBytes, r.SizeBytes))
	}
	return out
}

func (v *View) describeRecord(record ledger.Disk) (DiskState, string) {
	switch _, err := whole.Identify(v.snapshot, record); {
	case record.SetAside != "":
		return DiskSetAside, record.SetAside
	case err != nil:
		return DiskSetAside, err.Error()
	case record.Member.DataAt != 0 && !record.Member.Leaving():
		return DiskSetAside, whyMemberIsAside(record)
	case record.Content == ledger.Wiping:
		return DiskWiping, fmt.Sprintf("it is being wiped (%d%%)", percent(record.WipedBytes, record.SizeBytes))
	case record.Drained:
		return DiskDrained, "it is empty and zeroed, and can be pulled"
	case record.Owner.Group != "":
		return v.describeMember(record)
	case record.Owner == ledger.Owner{}:
		return DiskKept, "it keeps its last tenant's data"
	}
	if err := v.config.strayed(record); err != nil {
		return DiskSetAside, err.Error()
	}
	if t := record.Tenancy; t.Name != "" {
		return DiskHeld, fmt.Sprintf("it is held by ResourceClaim %s/%s", t.Namespace, t.Name)
	}
	reason := "it is held by " + record.Owner.String()
	if volume := v.state.Volumes[record.Owner.Volume]; volume.ClaimName != "" {
		reason += fmt.Sprintf(" (claim %s/%s)", volume.ClaimNamespace, volume.ClaimName)
	}
	return DiskHeld, reason
}

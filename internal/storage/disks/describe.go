package disks

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage/ledger"
)

// namedDisks is how many disks one message names.
const namedDisks = 4

// DescribeAll describes disks that are attached, and records of disks that are not.
func (v *View) DescribeAll(attached []inventory.Disk, missing []ledger.Disk) []model.Disk {
	disks := []model.Disk{}
	for _, d := range attached {
		disks = append(disks, v.Describe(d))
	}
	for _, record := range missing {
		disks = append(disks, model.Disk{
			ID: record.ID, SizeBytes: record.SizeBytes, Pool: record.Pool, Owner: record.Owner, Tenancy: record.Tenancy, NUMANode: model.NoNUMANode,
			State: model.DiskMissing, Reason: "it is not attached; it is kept for " + record.Owner.String(),
		})
		switch d := &disks[len(disks)-1]; {
		case record.Drained:
			d.State, d.Reason = model.DiskDrained, "it has left its pool, and is not attached"
		case v.Obstacles[record.ID] != nil && record.Member.Leaving():
			d.Reason += "; its drain is waiting: " + v.Obstacles[record.ID].Error()
		}
	}
	return disks
}

// LookUp finds disks by path, ID or short ID. With no names it returns all that are attached or missed.
func (v *View) LookUp(names []string) (attached []inventory.Disk, missing []ledger.Disk, err error) {
	away := slices.DeleteFunc(v.State.SortedDisks(), func(record ledger.Disk) bool {
		_, err := v.Snapshot.Find(record.ID)
		return !errors.Is(err, inventory.ErrNotFound)
	})
	if len(names) == 0 {
		// Nobody misses a disk that was drained and then pulled.
		return v.Snapshot.Disks, slices.DeleteFunc(away, func(d ledger.Disk) bool { return d.Drained }), nil
	}
	for _, name := range names {
		if i := slices.IndexFunc(away, func(r ledger.Disk) bool { return name == string(r.ID) || name == r.ID.Short() }); i >= 0 {
			missing = append(missing, away[i])
			continue
		}
		d, err := v.Snapshot.Lookup(name)
		if err != nil {
			return nil, nil, err
		}
		attached = append(attached, d)
	}
	return attached, missing, nil
}

// Describe says what state a disk is in, and why.
func (v *View) Describe(d inventory.Disk) model.Disk {
	out := model.Disk{Path: d.Path, ID: d.ID, SizeBytes: d.SizeBytes, Type: d.Type, Model: d.Model, Serial: d.Serial, NUMANode: d.NUMANode, Failing: d.Failing}
	if record, recorded := v.State.Disks[d.ID]; recorded {
		out.Pool, out.Owner, out.Tenancy, out.WipedBytes = record.Pool, record.Owner, record.Tenancy, record.WipedBytes
		out.State, out.Reason = describeRecord(v, record)
		if reason := v.whyNotBlank(d); record.Content == ledger.Blank && out.State == model.DiskHeld && reason != "" {
			out.State, out.Reason = model.DiskSetAside, reason
		}
		if obstacle := v.Obstacles[d.ID]; obstacle != nil && obstacle.Error() != out.Reason {
			out.Reason += "; waiting: " + obstacle.Error()
		}
		if d.Failing != "" {
			out.Reason += "; it is failing: " + d.Failing
		}
		return out
	}
	out.Pool = v.Sharing.Borrowable[d.ID]
	if p := v.PoolOf(d.ID); p != nil {
		out.Pool = p.Name
	}
	switch verdict, whole := v.Verdicts[d.ID], partOf(v.State, d); {
	case whole != "":
		out.State, out.Reason = model.DiskHeld, "it is part of "+whole
	case d.Failing != "":
		out.State, out.Reason = model.DiskFailing, d.Failing
	case v.mayBe(d) == "" && v.whyAside(d) != "":
		out.State, out.Reason = model.DiskSetAside, v.whyAside(d)
	case v.mayBe(d) != "":
		out.State, out.Reason = model.DiskSetAside, fmt.Sprintf("it may be disk %s, which is away, in another slot or with a new ID", v.mayBe(d))
	case !v.Cleared(d.ID) && (v.Sharing.Contested[d.ID] != "" || v.Sharing.Borrowable[d.ID] != "" || v.eligible(d)):
		out.State, out.Reason = v.Sharing.Describe(d.ID)
	case v.Takeable(d) && v.isAllocated(d.ID):
		out.State, out.Reason = model.DiskPooled, "a ResourceClaim has been allocated it"
	case v.Takeable(d) && v.Obstacles[d.ID] != nil:
		out.State, out.Reason = model.DiskPooled, v.Obstacles[d.ID].Error()
	case v.Takeable(d):
		out.State, out.Reason = model.DiskPooled, fmt.Sprintf("Pool %q can give it out", out.Pool)
	default:
		out.State, out.Reason = cmp.Or(model.DiskState(verdict.State), model.DiskUnknown), cmp.Or(verdict.Reason, "it has not been probed yet")+v.whyPassedOver(d)
	}
	if _, closed := v.Closed[d.ID]; closed {
		if left := len(v.VolumesOn(d.ID)); left > 0 {
			out.State, out.Reason = model.DiskDraining, fmt.Sprintf("it is being drained: it holds the files of %s", units.Count(left, "volume"))
		} else {
			out.Reason += "; " + model.FileDrainEnded + ", and file pools on it take no new one"
		}
		if obstacle := v.Obstacles[d.ID]; obstacle != nil {
			out.Reason += "; waiting: " + obstacle.Error()
		}
	}
	if out.State == model.DiskPooled && v.ToRead(d) {
		r := v.Inventory.LastReading(d)
		out.Reason += fmt.Sprintf("; raw use waits until it has been read in full (%d%%)", percent(r.ZeroBytes, r.SizeBytes))
	}
	return out
}

func describeRecord(v *View, record ledger.Disk) (model.DiskState, string) {
	switch d, err := Identify(v.Snapshot, record); {
	case record.SetAside != "":
		return model.DiskSetAside, record.SetAside
	case err != nil && awaited(record, d):
		return model.DiskUnknown, d.Awaited
	case err != nil:
		return model.DiskSetAside, err.Error()
	case record.Member.DataAt != 0 && !record.Member.Leaving():
		return model.DiskSetAside, whyMemberIsAside(record)
	case record.Content == ledger.Wiping:
		return model.DiskWiping, fmt.Sprintf("it is being wiped (%d%%)", percent(record.WipedBytes, record.SizeBytes))
	case record.Drained && record.Unread:
		return model.DiskDrained, "berth has never used it, and it can be pulled"
	case record.Drained:
		return model.DiskDrained, "it is empty and zeroed, and can be pulled"
	case record.Owner.Group != "":
		return v.Groups.Describe(v, record)
	case record.Owner == model.Owner{}:
		return model.DiskKept, "it keeps its last tenant's data"
	}
	if err := v.Kubelet.Strayed(record); err != nil {
		return model.DiskSetAside, err.Error()
	}
	if t := record.Tenancy; t.Name != "" {
		return model.DiskHeld, fmt.Sprintf("it is held by ResourceClaim %s/%s", t.Namespace, t.Name)
	}
	reason := "it is held by " + record.Owner.String()
	if volume := v.State.Volumes.Get(record.Owner.Volume); volume.ClaimName != "" {
		reason += fmt.Sprintf(" (claim %s/%s)", volume.ClaimNamespace, volume.ClaimName)
	}
	if record.Draining {
		return model.DiskDraining, "it is being drained: " + reason
	}
	return model.DiskHeld, reason
}

// WhyEmpty says why a Pool has no disk.
func (v *View) WhyEmpty(pool string) string {
	var reasons []string
	for _, d := range v.Snapshot.Disks {
		if slices.Contains(v.Selectors[d.ID], pool) {
			reasons = append(reasons, d.Path+": "+cmp.Or(v.Rival(pool, d), v.Describe(d).Reason))
		}
	}
	if len(reasons) == 0 {
		return strings.TrimSuffix("it selects no disk on this node; "+v.PassedOver(pool), "; ")
	}
	if more := len(reasons) - namedDisks; more > 0 {
		reasons = append(reasons[:namedDisks], fmt.Sprintf("and %d more", more))
	}
	return "it can take none of the disks that it selects (" + strings.Join(reasons, "; ") + ")"
}

// Rival says which other Pool has a disk that this one selects, if one does.
func (v *View) Rival(pool string, d inventory.Disk) string {
	if !slices.Contains(v.Selectors[d.ID], pool) {
		return ""
	}
	if owner := cmp.Or(v.State.Disks[d.ID].Pool, v.Selectors[d.ID][0]); owner != pool {
		return fmt.Sprintf("it belongs to Pool %q", owner)
	}
	return ""
}

// PassedOver names the network disks that a Pool would have if they were local, or is empty.
// It leaves out those that are visibly in use, such as the machine's boot disk, unless they are the Pool's own.
func (v *View) PassedOver(pool string) string {
	p := v.Pool(pool)
	if p == nil || p.Spec.Disks == nil {
		return ""
	}
	var paths []string
	for _, d := range v.Snapshot.Disks {
		record, recorded := v.State.Disks[d.ID]
		spare := !recorded && v.PoolOf(d.ID) == nil && len(d.Partitions)+len(d.Holders) == 0
		if inventory.PassesOver(*p.Spec.Disks, d) && (spare || record.Pool == pool) {
			paths = append(paths, d.Path)
		}
	}
	if len(paths) == 0 {
		return ""
	}
	return "it passes over " + units.List(paths, namedDisks) + ": " + networkRule
}

const networkRule = "a network disk may be another driver's, so only disks.paths or disks.serial selects one"

// whyPassedOver adds to a disk's reason that a Pool would select it if it were local.
func (s Survey) whyPassedOver(d inventory.Disk) string {
	for _, p := range s.Pools {
		if p.Spec.Disks != nil && s.PoolOf(d.ID) == nil && inventory.PassesOver(*p.Spec.Disks, d) {
			return fmt.Sprintf("; Pool %q passes over it: %s", p.Name, networkRule)
		}
	}
	return ""
}

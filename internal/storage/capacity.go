package storage

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/inventory"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
	"berth.io/berth/internal/storage/pool/whole"
)

// namedDisks is how many disks one message names.
const namedDisks = 4

// Capacity returns what each Pool can still give. Reservations count as taken.
func (c *Core) Capacity() placement.Node { return c.View().Capacity() }

// Capacity returns what each Pool can still give, by name.
func (v *View) Capacity() placement.Node {
	node := placement.Node{ID: v.config.NodeID}
	for _, p := range v.pools {
		switch {
		case p.Spec.File != nil:
			node.Pools = append(node.Pools, v.fileCapacity(p))
		case p.Spec.LVM != nil:
			node.Pools = append(node.Pools, v.lvmCapacity(p))
		default:
			node.Pools = append(node.Pools, v.wholeCapacity(p))
		}
	}
	slices.SortFunc(node.Pools, func(a, b placement.Pool) int { return cmp.Compare(a.Name, b.Name) })
	return node
}

func (v *View) wholeCapacity(p v1alpha1.Pool) placement.Pool {
	capacity := placement.Pool{Name: p.Name, Kind: placement.Whole, Via: p.Spec.Whole.Via}
	for _, d := range v.snapshot.Disks {
		record := v.state.Disks[d.ID]
		switch spare := v.spare(p.Name, d); {
		case spare && record.Content == ledger.Wiping:
			capacity.Wiping++
		case spare:
			capacity.Disks = append(capacity.Disks, placement.Disk{ID: string(d.ID), Bytes: d.SizeBytes, Kept: record.Content == ledger.Used})
		case v.unallocated().spare(p.Name, d):
		case record.Pool != p.Name || record.SetAside != "" || record.Drained || record.Owner.Group != "":
			continue
		case record.Owner.UID != "" && record.ReservedAt == 0 && v.config.left(record), record.Tenancy.Phase == model.Ended && v.config.strayed(record) == nil:
			capacity.Wiping++
		}
		capacity.CapacityBytes += d.SizeBytes
	}
	if capacity.CapacityBytes == 0 {
		capacity.Problem = v.whyEmpty(p.Name)
	}
	return capacity
}

// spare says whether the disk is the Pool's to give, now or after its wipe.
func (v *View) spare(pool string, d inventory.Disk) bool {
	if p := v.poolOf(d.ID); p == nil || p.Name != pool || v.isAllocated(d.ID) {
		return false
	}
	record, recorded := v.state.Disks[d.ID]
	if !recorded {
		return v.takeable(d)
	}
	_, err := whole.Identify(v.snapshot, record)
	return err == nil && d.Fault == "" && record.Pool == pool && record.Owner == model.Owner{} && record.SetAside == "" && !record.Drained
}

func (v *View) whyEmpty(pool string) string {
	var reasons []string
	for _, d := range v.snapshot.Disks {
		if slices.Contains(v.selectors[d.ID], pool) {
			reasons = append(reasons, d.Path+": "+cmp.Or(v.rival(pool, d), v.describe(d).Reason))
		}
	}
	if len(reasons) == 0 {
		return strings.TrimSuffix("it selects no disk on this node; "+v.passedOver(pool), "; ")
	}
	if more := len(reasons) - namedDisks; more > 0 {
		reasons = append(reasons[:namedDisks], fmt.Sprintf("and %d more", more))
	}
	return "it can take none of the disks that it selects (" + strings.Join(reasons, "; ") + ")"
}

// rival says which other Pool has a disk that this one selects, if one does.
func (v *View) rival(pool string, d inventory.Disk) string {
	if !slices.Contains(v.selectors[d.ID], pool) {
		return ""
	}
	if owner := cmp.Or(v.state.Disks[d.ID].Pool, v.selectors[d.ID][0]); owner != pool {
		return fmt.Sprintf("it belongs to Pool %q", owner)
	}
	return ""
}

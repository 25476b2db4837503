package storage

import (
	"fmt"
	"strings"

	"berth.io/berth/internal/host/inventory"
)

// passedOver names the network disks that a Pool would have if they were local, or is empty.
// It leaves out those that are visibly in use, such as the machine's boot disk, unless they are the Pool's own.
func (v *View) passedOver(pool string) string {
	p := v.pool(pool)
	if p == nil || p.Spec.Disks == nil {
		return ""
	}
	var paths []string
	for _, d := range v.snapshot.Disks {
		record, recorded := v.state.Disks[d.ID]
		spare := !recorded && v.poolOf(d.ID) == nil && len(d.Partitions)+len(d.Holders) == 0
		if inventory.PassesOver(*p.Spec.Disks, d) && (spare || record.Pool == pool) {
			paths = append(paths, d.Path)
		}
	}
	if len(paths) == 0 {
		return ""
	}
	if more := len(paths) - namedDisks; more > 0 {
		paths = append(paths[:namedDisks], fmt.Sprintf("and %d more", more))
	}
	return "it passes over " + strings.Join(paths, ", ") + ": " + networkRule
}

const networkRule = "a network disk may be another driver's, so only disks.paths or disks.serial selects one"

// whyPassedOver adds to a disk's reason that a Pool would select it if it were local.
func (v *View) whyPassedOver(d inventory.Disk) string {
	for _, p := range v.pools {
		if p.Spec.Disks != nil && v.poolOf(d.ID) == nil && inventory.PassesOver(*p.Spec.Disks, d) {
			return fmt.Sprintf("; Pool %q passes over it: %s", p.Name, networkRule)
		}
	}
	return ""
}

package lvm

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
)

// Each disk has a thin pool of its own, so that it takes only its own volumes
// with it, unless the Pool spans or stripes. A thin pool is kept as large as its
// volumes for as long as there are extents, so it can fill only once they have
// run out, whether or not berth is running.

const (
	// sharedBin stands for all the disks of a group, where they have one thin pool.
	sharedBin = "all-disks"
	// growthSteps is how many steps a thin pool takes to fill its disks.
	growthSteps = 16
	// maxMetadataBytes is just under the kernel's limit.
	maxMetadataBytes = 15 * units.Gi
)

// thinPlanner answers for the thin pools of a Group.
type thinPlanner struct{ Group }

func (g Group) thin() thinPlanner { return thinPlanner{g} }

// thinPools returns berth's thin pools, the largest first.
func (g thinPlanner) thinPools() (pools []lvm2.Volume) {
	for _, lv := range g.Volumes {
		if lv.MetadataBytes > 0 && has(lv, thinPoolTag) {
			pools = append(pools, lv)
		}
	}
	slices.SortFunc(pools, func(a, b lvm2.Volume) int {
		return cmp.Or(cmp.Compare(b.SizeBytes, a.SizeBytes), cmp.Compare(a.Name, b.Name))
	})
	return pools
}

// shapeOf reads how a logical volume lies on disks from its tags.
func shapeOf(lv lvm2.Volume) ledger.Logical {
	v, _ := readTags(lv.Tags) // The tags that are readable will do.
	return v.LVM
}

// binOf returns where placement puts the volumes of a thin pool.
func (g thinPlanner) binOf(pool lvm2.Volume) string {
	if l, disks := shapeOf(pool), g.DisksOf(pool.Name); !l.Span && l.Stripes == 0 && len(disks) > 0 {
		return string(disks[0])
	}
	return sharedBin
}

// virtual is the sum of the sizes of a thin pool's volumes.
func (g thinPlanner) virtual(pool string) (bytes int64) {
	for _, lv := range g.Volumes {
		if lv.ThinPool == pool && pool != "" {
			bytes += lv.SizeBytes
		}
	}
	return bytes
}

// backing is how a thin pool gets more extents.
type backing struct {
	// metadata is what the pool's metadata gains, or is empty.
	metadata []placement.Part
	// data are the steps in which its data grows.
	data [][]placement.Part
}

func sum(parts []placement.Part) (bytes int64) {
	for _, part := range parts {
		bytes += part.Bytes
	}
	return bytes
}

// binDisks returns those of the free disks that a bin draws on, and their whole size.
func (g thinPlanner) binDisks(bin string, free []placement.Disk) (disks []placement.Disk, size int64) {
	for _, d := range free {
		if bin == sharedBin || bin == d.ID {
			disks, size = append(disks, d), size+g.physical(d.ID).SizeBytes
		}
	}
	return placement.Emptiest(disks), size
}

// back plans up to that many more bytes for a thin pool, which is zero if it is
// yet to be made. Its metadata comes first, with space for all of the bin.
func (g thinPlanner) back(bin string, l ledger.Logical, pool lvm2.Volume, free []placement.Disk, bytes int64) (b backing) {
	disks, size := g.binDisks(bin, free)
	lacking := g.roundUp(min(max(size/256, 8*units.Mi), maxMetadataBytes)) - pool.MetadataBytes
	if lacking > 0 && len(disks) > 0 && lacking <= disks[0].Bytes {
		b.metadata = []placement.Part{{Disk: disks[0].ID, Bytes: lacking}}
		disks = placement.Emptiest(placement.Take(disks, b.metadata, ""))
	} else if pool.MetadataBytes == 0 {
		return b
	}
	stripes := max(1, l.Stripes)
	for bytes > 0 && len(disks) >= stripes && disks[stripes-1].Bytes > 0 {
		step := min(disks[stripes-1].Bytes, g.roundUp((bytes-1)/int64(stripes)+1)) * int64(stripes)
		parts := placement.Divide(placement.Layout{Stripes: l.Stripes}, disks, step)
		b.data, bytes, disks = append(b.data, parts), bytes-step, placement.Emptiest(placement.Take(disks, parts, ""))
	}
	return b
}

func (g thinPlanner) roundUp(bytes int64) int64 {
	return (bytes + g.ExtentBytes - 1) / g.ExtentBytes * g.ExtentBytes
}

// poolIn returns the thin pool that takes a bin's next volume, which is zero if
// there is none yet. A drain can leave several on one disk.
func (g thinPlanner) poolIn(bin string) (best lvm2.Volume) {
	slack := func(pool lvm2.Volume) int64 { return pool.SizeBytes - g.virtual(pool.Name) }
	for _, pool := range g.thinPools() {
		switch {
		case g.binOf(pool) != bin:
		case pool.Name == g.focus:
			return pool
		case best.Name == "" || slack(pool) > slack(best):
			best = pool
		}
	}
	return best
}

func (g thinPlanner) thinCapacity(capacity *placement.Pool, l ledger.Logical, spec v1alpha1.ThinProvisioning, free []placement.Disk) {
	bins := slices.Clone(free)
	if l.Span || l.Stripes > 0 {
		spread := map[string]bool{}
		for _, v := range g.records() {
			spread[v.Spread] = true
		}
		bins = []placement.Disk{{ID: sharedBin, Spread: strings.TrimSpace(strings.Join(slices.Sorted(maps.Keys(spread)), " "))}}
	}
	var warnings []string
	for _, bin := range bins {
		limit, risk := g.measureBin(&bin, l, spec, free)
		if risk != nil {
			bin.Bytes, warnings = 0, append(warnings, risk.Error())
		}
		capacity.Disks, capacity.CapacityBytes = append(capacity.Disks, bin), capacity.CapacityBytes+limit
	}
	for _, v := range g.pending() {
		if v.LVM.Thin {
			capacity.Disks = placement.Take(capacity.Disks, v.LVM.Promise.Parts(), "")
		}
	}
	capacity.Warning = strings.Join(warnings, "; ")
}

// measureBin sets a bin's space, and returns what it may promise in all. One thin
// pool cannot use another's spare blocks, but must leave it the extents that it is owed.
func (g thinPlanner) measureBin(bin *placement.Disk, l ledger.Logical, spec v1alpha1.ThinProvisioning, free []placement.Disk) (limit int64, risk error) {
	allowed := func(bytes int64) int64 {
		return bytes / g.ExtentBytes * spec.Overcommit.MilliValue() / 1000 * g.ExtentBytes
	}
	next := g.poolIn(bin.ID)
	limit = allowed(next.SizeBytes + sum(slices.Concat(g.back(bin.ID, l, next, free, placement.MaxBytes).data...)))
	bytes := limit - g.virtual(next.Name)
	for _, pool := range g.thinPools() {
		if g.binOf(pool) != bin.ID {
			continue
		}
		if risk = cmp.Or(risk, g.risk(pool, spec.FillLimit), g.unsettled(pool)); pool.Name != next.Name {
			limit, bytes = limit+allowed(pool.SizeBytes), bytes-max(0, g.virtual(pool.Name)-allowed(pool.SizeBytes))
		}
	}
	bin.Bytes = max(0, bytes)
	return limit, risk
}

// unsettled keeps new volumes out of a shared thin pool that lies on a disk which takes none.
func (g thinPlanner) unsettled(pool lvm2.Volume) error {
	for _, d := range g.Members {
		if (d.Member.Leaving() || g.Failing(d.ID)) && slices.Contains(g.DisksOf(pool.Name), d.ID) {
			return fmt.Errorf("its thin pool lies on disk %s, which is failing or being drained", d.ID)
		}
	}
	return nil
}

// risk says why writes to a thin pool's volumes fail, or soon may.
func (g thinPlanner) risk(pool lvm2.Volume, limit int) error {
	var state string
	switch fill := g.Fills[pool.Name]; {
	case fill.Fault != "":
		state = "is " + fill.Fault
	case fill.Metadata >= max(limit, 50):
		state = fmt.Sprintf("has used %d%% of its metadata", fill.Metadata)
	case fill.Data >= limit && g.virtual(pool.Name) > pool.SizeBytes:
		state = fmt.Sprintf("is overcommitted and %d%% full", fill.Data)
	default:
		return nil
	}
	return fmt.Errorf("the thin pool on %s %s", g.binOf(pool), state)
}

// chunkBytes is small, so that zeroing and snapshots are cheap, yet lets the
// metadata describe all that the bin may come to hold.
func chunkBytes(bin string, size int64) int64 {
	chunk := 64 * units.Ki
	if bin == sharedBin {
		size = max(4*size, 16*units.Ti)
	}
	for chunk < size>>26 {
		chunk *= 2
	}
	return chunk
}

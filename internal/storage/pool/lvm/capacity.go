package lvm

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/host/lvm2"
	"berth.io/berth/internal/model/placement"
	"berth.io/berth/internal/storage/ledger"
)

// shape returns what all volumes of a Pool have in common.
func shape(spec v1alpha1.LVMPool) ledger.Logical {
	return ledger.Logical{Thin: spec.Thin != nil, Stripes: spec.Stripes, Span: spec.Span}
}

// layout is how placement sees volumes of that shape. Their thin pool hides its own.
func (g Group) layout(l ledger.Logical) placement.Layout {
	if l.Thin {
		return placement.Layout{UnitBytes: g.ExtentBytes}
	}
	return placement.Layout{UnitBytes: g.ExtentBytes * int64(max(1, l.Stripes)), Stripes: l.Stripes, Span: l.Span}
}

// Capacity returns what a defaulted Pool can still give from the group. Promises
// count as taken, and so does the space that drains need.
func (g Group) Capacity(p v1alpha1.Pool) placement.Pool {
	l := shape(*p.Spec.LVM)
	capacity := placement.Pool{Name: p.Name, Kind: placement.LVM, LVM: g.layout(l), Wiping: len(g.PendingZero())}
	if err := g.Frozen(); err != nil {
		capacity.Problem = err.Error()
		return capacity
	}
	free := g.spare()
	switch {
	case len(free) == 0:
		capacity.Problem = "none of its disks takes new volumes"
	case len(free) < l.Stripes:
		capacity.Problem = fmt.Sprintf("it stripes over %d disks, and has %d", l.Stripes, len(free))
	case l.Thin:
		g.thin().thinCapacity(&capacity, l, *p.Spec.LVM.Thin, free)
	default:
		capacity.Disks = free
		for _, d := range free {
			capacity.CapacityBytes += g.physical(d.ID).SizeBytes
		}
	}
	return capacity
}

// free returns the extents that are neither allocated nor promised, on the disks that take volumes.
func (g Group) free() (disks []placement.Disk) {
	for _, d := range g.Members {
		if pv, _ := g.Disk(d.Member.UUID); d.Member.Standing == ledger.Joined && d.Member.DataAt == 0 && pv.Allocatable && !pv.Missing && !g.Failing(d.ID) {
			disks = append(disks, placement.Disk{ID: string(d.ID), Bytes: pv.FreeBytes})
		}
	}
	for _, v := range g.pending() {
		if !v.LVM.Thin {
			disks = placement.Take(disks, v.LVM.Promise.Parts(), "")
		}
	}
	records := g.records()
	for _, name := range slices.Sorted(maps.Keys(records)) {
		if v := records[name]; v.Spread != "" {
			disks = placement.Take(disks, g.seats(v), v.Spread)
		}
	}
	return disks
}

// seats returns an empty part for each disk that a volume is on, or is promised.
func (g Group) seats(v ledger.Volume) (parts []placement.Part) {
	for _, id := range g.DisksOf(v.LVM.Name) {
		parts = append(parts, placement.Part{Disk: string(id)})
	}
	if v.Phase == ledger.Reserved || v.GrowBytes != 0 {
		for _, part := range v.LVM.Promise.Parts() {
			parts = append(parts, placement.Part{Disk: part.Disk})
		}
	}
	return parts
}

// spare is free, less what drains need.
func (g Group) spare() []placement.Disk {
	_, left, err := g.drains().planDrains()
	if err != nil {
		return g.free()
	}
	return left
}

// Beside returns the Demand.On of a copy. A thin one shares its source's blocks.
func (g Group) Beside(source ledger.Volume) string {
	if !source.LVM.Thin || source.LVM.Group != g.Name {
		return ""
	}
	return g.thin().binOf(g.Volumes[g.Volumes[source.LVM.Name].ThinPool])
}

// CapacityBeside is Capacity, for what must share a volume's thin pool.
func (g Group) CapacityBeside(v ledger.Volume, p v1alpha1.Pool) placement.Pool {
	g.focus = g.Volumes[v.LVM.Name].ThinPool
	return g.Capacity(p)
}

// Growth returns the demand for what a volume lacks of the wanted size, on the disks of space where lvm can add it.
func (g Group) Growth(v ledger.Volume, capacity placement.Pool, want placement.Demand) placement.Demand {
	more := placement.Demand{Name: v.Name, ClaimName: "growing it", Pool: capacity.Name, Bytes: want.Size() - v.SizeBytes, On: g.Beside(v)}
	if want.LimitBytes > 0 {
		more.LimitBytes = want.LimitBytes - v.SizeBytes
	}
	if !v.LVM.Thin {
		var on []string
		for _, id := range g.DisksOf(v.LVM.Name) {
			on = append(on, string(id))
		}
		for _, d := range g.alike(capacity.Disks, g.sectorBytes(g.DisksOf(v.LVM.Name))) {
			if v.LVM.Span && !slices.Contains(strings.Fields(d.Spread), v.Spread) {
				on = append(on, d.ID)
			}
		}
		more.On = strings.Join(on, " ")
	}
	return more
}

// Foresee adds a blank disk to its group, in the reports and in state, as it would be once it had joined.
func (r *Reports) Foresee(state ledger.State, record ledger.Disk, sectorBytes int64) {
	record.Member = ledger.Member{Standing: ledger.Joined, UUID: string(record.ID)}
	state.PutDisk(record)
	r.edit(record.Owner.Group, func(r *Report) {
		if len(state.Members(record.Owner.Group)) == 1 {
			r.Group = lvm2.Group{UUID: record.Owner.Group, ExtentBytes: lvm2.ExtentBytes}
		}
		size := max(0, record.SizeBytes-lvm2.HeaderBytes) / lvm2.ExtentBytes * lvm2.ExtentBytes
		r.Disks = append(slices.Clip(r.Disks), lvm2.Disk{UUID: record.Member.UUID, Allocatable: true, SizeBytes: size, FreeBytes: size, SectorBytes: sectorBytes})
	})
}

// spaceOf turns parts into lvm's terms. With exact, it names each extent, for
// which the Report must be fresh.
func (g Group) spaceOf(parts []placement.Part, stripes int, exact bool) (space lvm2.Space, _ error) {
	space.Stripes = stripes
	for _, part := range parts {
		pv, need := g.physical(part.Disk), part.Bytes/g.ExtentBytes
		if space.Bytes += part.Bytes; pv.Path == "" || pv.FreeBytes < part.Bytes {
			return space, fmt.Errorf("disk %s has gone, or something else has taken its space", part.Disk)
		}
		if !exact {
			space.From = append(space.From, lvm2.Range{Path: pv.Path})
			continue
		}
		for _, free := range pv.Free {
			if free.Count = min(free.Count, need); free.Count > 0 {
				space.From, need = append(space.From, free), need-free.Count
			}
		}
	}
	return space, nil
}

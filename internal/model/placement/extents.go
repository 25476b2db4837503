package placement

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
)

// Layout is how an lvm pool divides its disks.
type Layout = v1alpha1.LVMLayout

// searchSteps bounds the search for an arrangement of one request's claims.
const searchSteps = 2000

// Part is the bytes that a volume takes of one disk of an lvm pool.
type Part struct {
	Disk  string
	Bytes int64
}

func roundUp(bytes, unit int64) int64 {
	unit = max(1, unit)
	return (bytes + unit - 1) / unit * unit
}

// allot places claims in an lvm pool, the largest first. Each goes to the
// emptiest disks, so that load and risk are shared, unless a later one then fails.
func (plan *Plan) allot(pool *Pool, claims []Demand) *Misfit {
	s := search{layout: pool.LVM, steps: searchSteps + len(claims)}
	var need int64
	for _, d := range claims {
		v := Volume{Demand: d, SizeBytes: roundUp(d.Size(), pool.LVM.UnitBytes)}
		if !d.Accepts(v.SizeBytes) {
			return &Misfit{reason: fmt.Sprintf("pool %q rounds %s up to %s, above its limit of %s",
				pool.Name, cmp.Or(d.ClaimName, d.Name), units.Exact(v.SizeBytes), units.Exact(d.LimitBytes))}
		}
		s.volumes, need = append(s.volumes, v), min(need+v.SizeBytes, 1<<62)
	}
	slices.SortStableFunc(s.volumes, func(a, b Volume) int { return cmp.Compare(b.SizeBytes, a.SizeBytes) })
	if free := pool.FreeBytes(); need > free {
		return &Misfit{MissingBytes: need - free, Wiping: pool.Wiping, reason: fmt.Sprintf("needs %s of pool %q (%s), which has %s free: %s missing%s",
			units.Bytes(need), pool.Name, describe(claims), units.Bytes(free), units.Exact(need-free), pool.remarks())}
	}
	left, found := s.arrange(0, pool.Disks)
	if !found {
		return s.misfit(*pool)
	}
	pool.Disks, plan.Volumes = left, append(plan.Volumes, s.volumes...)
	return nil
}

// search tries arrangements of volumes on disks.
type search struct {
	layout  Layout
	volumes []Volume
	steps   int
	// stuck is the first volume that found no place, and largest the space that it did find.
	stuck   *Volume
	largest int64
}

// arrange gives Parts to the volumes from i on, and returns the space that is left.
func (s *search) arrange(i int, disks []Disk) (left []Disk, found bool) {
	if i == len(s.volumes) {
		return disks, true
	}
	v := &s.volumes[i]
	open := Emptiest(slices.DeleteFunc(slices.Clone(disks), func(d Disk) bool {
		return v.On != "" && !listed(v.On, d.ID) || listed(d.Spread, v.Spread)
	}))
	for skipped := range open {
		if v.Parts = Divide(s.layout, open[skipped:], v.SizeBytes); v.Parts == nil || s.steps == 0 {
			break
		}
		s.steps--
		if left, found = s.arrange(i+1, Take(disks, v.Parts, v.Spread)); found {
			return left, true
		}
	}
	if s.stuck == nil {
		s.stuck, s.largest = v, largest(s.layout, open)
	}
	return nil, false
}

func (s *search) misfit(pool Pool) *Misfit {
	v, where := s.stuck, "on one disk"
	switch {
	case v.On != "":
		where = "beside its data"
	case s.layout.Stripes > 1:
		where = fmt.Sprintf("striped over %d disks", s.layout.Stripes)
	case s.layout.Span:
		where = "on disks"
	}
	if v.Spread != "" {
		where += " apart from the claims that share its " + v1alpha1.SpreadAnnotation
	}
	missing := max(s.layout.UnitBytes, v.SizeBytes-s.largest)
	return &Misfit{MissingBytes: missing, Wiping: pool.Wiping, reason: fmt.Sprintf("%s needs %s of pool %q %s, where %s is free: %s missing%s",
		cmp.Or(v.ClaimName, v.Name), units.Bytes(v.SizeBytes), pool.Name, where, units.Bytes(s.largest), units.Exact(missing), pool.remarks())}
}

// remarks says why an lvm pool has less space than its disks suggest.
func (p Pool) remarks() (text string) {
	if p.Wiping > 0 {
		text = fmt.Sprintf("; space returns as deleted volumes are zeroed (%d to go)", p.Wiping)
	}
	if p.Warning != "" {
		text += "; " + p.Warning
	}
	return text
}

// listed says whether a list, separated by spaces, has the word.
func listed(list, word string) bool {
	return word != "" && slices.Contains(strings.Fields(list), word)
}

// Emptiest sorts disks by their space, the most first, and returns them.
func Emptiest(disks []Disk) []Disk {
	slices.SortFunc(disks, func(a, b Disk) int { return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), cmp.Compare(a.ID, b.ID)) })
	return disks
}

// Divide lays a volume on the first of the Emptiest disks, or returns nil if it does not fit.
func Divide(layout Layout, disks []Disk, bytes int64) (parts []Part) {
	if bytes > largest(layout, disks) {
		return nil
	}
	each := bytes / int64(max(1, layout.Stripes))
	for i := 0; bytes > 0; i++ {
		if part := min(each, bytes, disks[i].Bytes); part > 0 {
			parts, bytes = append(parts, Part{disks[i].ID, part}), bytes-part
		}
	}
	return parts
}

// largest is the size of the largest volume that fits the Emptiest disks.
func largest(layout Layout, disks []Disk) (bytes int64) {
	stripes := max(1, layout.Stripes)
	switch {
	case layout.Span:
		for _, d := range disks {
			bytes += d.Bytes
		}
	case len(disks) >= stripes:
		bytes = disks[stripes-1].Bytes * int64(stripes)
	}
	return bytes - bytes%max(1, layout.UnitBytes)
}

// Take returns the disks' space once parts are gone from it, for a volume with that Spread.
func Take(disks []Disk, parts []Part, spread string) []Disk {
	disks = slices.Clone(disks)
	for _, part := range parts {
		if i := slices.IndexFunc(disks, func(d Disk) bool { return d.ID == part.Disk }); i >= 0 {
			disks[i].Bytes = max(0, disks[i].Bytes-part.Bytes)
			if spread != "" && !listed(disks[i].Spread, spread) {
				disks[i].Spread = strings.TrimSpace(disks[i].Spread + " " + spread)
			}
		}
	}
	return disks
}

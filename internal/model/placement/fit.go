package placement

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
)

// Request is all the storage that one pod still needs.
type Request struct {
	// Claims are its unbound claims. A bound claim needs no space.
	Claims []Demand
	// Disks counts the whole disks that it asks for by limit, by Pool.
	Disks map[string]int
	// Apart are its claims, bound or not, that must not share a disk.
	Apart []Apart
}

// Plan is how a request fits a node.
type Plan struct {
	Volumes []Volume
	// Score is the percentage of the pools that the request uses which stays
	// free. Prefer a high one to spread, and a low one to pack.
	Score int
	// Left is the node's capacity afterwards.
	Left Node
}

// Volume is a demand with its place.
type Volume struct {
	Demand
	// SizeBytes is the size that it will have.
	SizeBytes int64
	// Disk is its disk's identity, in a whole pool.
	Disk string
	// Parts is where it lies, in an lvm pool.
	Parts []Part
}

// Misfit says why a request does not fit a node.
type Misfit struct {
	Pool string
	// Unknown means that the node has no such pool, or none behind that door.
	Unknown bool
	// MissingBytes and MissingDisks are how much more space would make it fit.
	MissingBytes int64
	MissingDisks int
	// Wiping counts the pool's disks that will be free without anyone's help.
	Wiping int
	reason string
}

func (m *Misfit) Error() string { return m.reason }

// Fit places all of a request on a node, or returns a *Misfit. It does not
// change its arguments.
func Fit(node Node, request Request) (Plan, error) {
	query := request.Query()
	return query.fit(node)
}

// byPool has an entry for each pool that the request uses, with each claim once.
func (r Request) byPool() map[string][]Demand {
	claims := map[string][]Demand{}
	for pool, n := range r.Disks {
		if n > 0 {
			claims[pool] = nil
		}
	}
	for i, d := range r.Spread() {
		if !slices.ContainsFunc(r.Claims[:i], func(earlier Demand) bool { return earlier.Name == d.Name }) {
			claims[d.Pool] = append(claims[d.Pool], d)
		}
	}
	return claims
}

func (p Pool) freeShare() float64 {
	free := p.LargestBytes()
	if p.Kind != File {
		free = 0
		for _, d := range p.Disks {
			free += d.Bytes
		}
	}
	return fraction(free, p.CapacityBytes)
}

func fraction(free, capacity int64) float64 { return min(1, float64(free)/float64(max(1, capacity))) }

func (plan *Plan) fill(s share) *Misfit {
	name, claims, disks := s.pool, s.claims, s.disks
	i := plan.Left.index(name)
	if i < 0 {
		return &Misfit{Unknown: true, reason: fmt.Sprintf("there is no pool %q%s", name, plan.Left.poolNames())}
	}
	pool := &plan.Left.Pools[i]
	if misfit := checkCopies(plan.Left.ID, *pool, claims); misfit != nil {
		return misfit
	}
	switch {
	case pool.Problem != "":
		return &Misfit{reason: fmt.Sprintf("pool %q is unavailable: %s", name, pool.Problem)}
	case disks > 0 && !slices.Contains(pool.Via, v1alpha1.DoorDevicePlugin):
		return &Misfit{Unknown: true, reason: fmt.Sprintf("pool %q gives no disks by resource limit: that needs DevicePlugin in whole.via", name)}
	case pool.Kind == File:
		return plan.allocate(pool, s)
	case pool.Kind == LVM:
		return plan.allot(pool, claims)
	case len(claims) > 0 && !slices.Contains(pool.Via, v1alpha1.DoorCSI):
		return &Misfit{Unknown: true, reason: fmt.Sprintf("pool %q serves no claims: that needs CSI in whole.via", name)}
	}
	return plan.pack(pool, claims, disks)
}

func (n Node) poolNames() string {
	if len(n.Pools) == 0 {
		return ""
	}
	var names []string
	for _, p := range n.Pools {
		names = append(names, p.Name)
	}
	return " (the pools are: " + strings.Join(names, ", ") + ")"
}

func (plan *Plan) allocate(pool *Pool, s share) *Misfit {
	claims, need, overhead := s.claims, s.bytes, s.overhead()
	for _, d := range claims {
		size := d.Size()
		if d.Snapshot {
			size = d.exactSize()
		}
		plan.Volumes = append(plan.Volumes, Volume{Demand: d, SizeBytes: size})
	}
	if free := carvable(pool.QuotaBytes, pool.FilesystemBytes, overhead); need > free {
		where := ""
		if free < pool.QuotaBytes {
			where = " on its filesystem"
		}
		return &Misfit{MissingBytes: need - free, reason: fmt.Sprintf("needs %s of pool %q (%s), which has %s free%s: %s missing",
			units.Bytes(need), pool.Name, describe(claims), units.Bytes(max(0, free)), where, units.Exact(need-free))}
	}
	pool.QuotaBytes -= need
	for i := range plan.Left.Pools {
		if other := &plan.Left.Pools[i]; other == pool || pool.Filesystem != "" && other.Filesystem == pool.Filesystem {
			other.FilesystemBytes -= need + overhead
		}
	}
	return nil
}

// pack gives each claim the smallest disk that will do. Serving the tightest
// limit first finds a disk for every claim whenever any assignment does.
func (plan *Plan) pack(pool *Pool, claims []Demand, byLimit int) *Misfit {
	free, claims := slices.Clone(pool.Disks), slices.Clone(claims)
	slices.SortFunc(free, func(a, b Disk) int {
		return cmp.Or(cmp.Compare(a.Bytes, b.Bytes), cmp.Compare(a.ID, b.ID))
	})
	slices.SortStableFunc(claims, func(a, b Demand) int {
		return cmp.Or(cmp.Compare(cmp.Or(a.LimitBytes, 1<<62), cmp.Or(b.LimitBytes, 1<<62)), cmp.Compare(b.Size(), a.Size()))
	})
	var unplaced []Demand
	for _, d := range claims {
		least := d.Size()
		if d.IsCopy() {
			least = d.exactSize()
		}
		i := slices.IndexFunc(free, func(disk Disk) bool {
			return !disk.Kept && disk.Bytes >= least && d.Accepts(disk.Bytes) && (d.On == "" || listed(d.On, disk.ID))
		})
		if i < 0 {
			unplaced = append(unplaced, d)
			continue
		}
		plan.Volumes = append(plan.Volumes, Volume{Demand: d, SizeBytes: free[i].Bytes, Disk: free[i].ID})
		free = slices.Delete(free, i, i+1)
	}
	if missing := len(unplaced) + max(0, byLimit-len(free)); missing > 0 {
		return shortOfDisks(*pool, len(claims)+byLimit, missing, unplaced)
	}
	// The kubelet chooses which disks go by limit, so assume the largest.
	pool.Disks = free[:len(free)-byLimit]
	return nil
}

func shortOfDisks(pool Pool, need, missing int, unplaced []Demand) *Misfit {
	m := &Misfit{MissingDisks: missing, Wiping: pool.Wiping}
	m.reason = fmt.Sprintf("needs %s of pool %q, which has %d free: %s missing", units.Count(need, "disk"), pool.Name, len(pool.Disks), units.Count(missing, "disk"))
	for _, d := range unplaced {
		m.MissingBytes += d.Size()
	}
	if len(unplaced) > 0 {
		m.reason += fmt.Sprintf(", of %s in all (%s)", units.Exact(m.MissingBytes), describe(unplaced))
		if largest := pool.LargestBytes(); largest > 0 {
			m.reason += "; the largest free disk has " + units.Exact(largest)
		}
	}
	if pool.Wiping > 0 {
		m.reason += "; " + units.Count(pool.Wiping, "disk") + " being wiped"
	}
	return m
}

func describe(claims []Demand) string {
	var parts []string
	for _, d := range claims {
		parts = append(parts, cmp.Or(d.ClaimName, d.Name)+" "+units.Bytes(d.Size()))
	}
	return strings.Join(parts, ", ")
}

package scheduler

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"unique"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/model/nodecapacity"
	"berth.io/berth/internal/model/placement"
)

// view is one node's capacity after all that is promised. It never changes.
type view struct {
	capacity placement.Node
	// silence says why the node takes nothing new.
	silence string
	// These say which doors have been promised whole disks that the agent has not
	// reported as taken.
	claimsUnsettled, limitsUnsettled, devicesUnsettled bool
	// sharesDisks says that a pool has the DRA door and another.
	sharesDisks bool
	// withdrawn names, as DRA does, the disks that another door holds there.
	withdrawn []string
	// firstPool backs capacity.Pools on a node with one pool. Filter's cost is its cache misses.
	firstPool [1]placement.Pool
	// returning counts, by pool, the disks that are not free but that the kubelet
	// would give by limit: their last pod has ended, or they are being wiped.
	returning map[string]int
	// promised is, by pool, the bytes that were taken from the published capacity.
	promised map[string]int64
}

// unreported is the view of a node that the book knows nothing of.
var unreported = &view{silence: nodecapacity.Silence(nil)}

func viewOf(name string, n *node, s *site, all map[string]*v1alpha1.Volume) *view {
	if s == nil || s.storage == nil {
		return unreported
	}
	v := &view{silence: nodecapacity.Silence(s.storage)}
	if owner := s.storage.Status.NodeName; owner != "" && owner != name {
		v.silence = fmt.Sprintf("the storage of node ID %q is on node %q", n.id, owner)
	}
	outstanding, reserved := n.uncounted(s, all)
	v.capacity = nodecapacity.Subtract(nodecapacity.Capacity(s.storage, outstanding), reserved)
	for _, volume := range outstanding {
		v.promise(model.DemandOf(volume))
	}
	for _, d := range reserved {
		v.promise(d)
	}
	v.capacity.Pools = append(v.firstPool[:0], v.capacity.Pools...)
	for i := range v.capacity.Pools {
		pool := &v.capacity.Pools[i]
		// One copy of each, for all nodes, stays in the cache.
		pool.Name, pool.Kind = unique.Make(pool.Name).Value(), unique.Make(pool.Kind).Value()
		if pool.Kind == placement.Whole {
			v.chargeTenants(pool, s.storage.Status.Disks, n.tenants)
		}
	}
	return v
}

// uncounted returns what the published capacity does not allow for yet: Volumes, and
// the claims that no Volume stands for.
func (n *node) uncounted(s *site, all map[string]*v1alpha1.Volume) (outstanding []*v1alpha1.Volume, reserved []placement.Demand) {
	for _, volume := range s.volumes {
		if nodecapacity.Outstanding(s.storage, volume) {
			outstanding = append(outstanding, volume)
		}
	}
	for _, c := range n.claims {
		// An unbound claim whose Volume has failed is tried again, so it keeps its space.
		volume := all[c.demand.Name]
		if (volume == nil || !c.bound() && !nodecapacity.Holds(volume)) && !nodecapacity.Counted(s.storage, c.demand.Name) {
			reserved = append(reserved, c.demand)
		}
	}
	slices.SortFunc(outstanding, func(a, b *v1alpha1.Volume) int { return cmp.Compare(a.Name, b.Name) })
	slices.SortFunc(reserved, func(a, b placement.Demand) int { return cmp.Compare(a.Name, b.Name) })
	return outstanding, reserved
}

func (v *view) promise(d placement.Demand) {
	if pool, _ := v.capacity.Pool(d.Pool); pool.Kind == placement.Whole {
		v.claimsUnsettled = true
	}
	if v.promised == nil {
		v.promised = map[string]int64{}
	}
	v.promised[d.Pool] = min(v.promised[d.Pool]+d.Size(), 1<<62)
}

// within says that nothing can fit v which did not fit old. It may miss that.
func (v *view) within(old *view) bool {
	return v.silence == old.silence && maps.Equal(v.returning, old.returning) &&
		(v.claimsUnsettled || !old.claimsUnsettled) && (v.limitsUnsettled || !old.limitsUnsettled) &&
		(v.devicesUnsettled || !old.devicesUnsettled) && v.sharesDisks == old.sharesDisks &&
		slices.EqualFunc(v.capacity.Pools, old.capacity.Pools, poolWithin)
}

func poolWithin(p, old placement.Pool) bool {
	return p.Name == old.Name && p.Kind == old.Kind && p.LVM == old.LVM && p.Problem == old.Problem && p.Filesystem == old.Filesystem && p.Beneath == old.Beneath &&
		p.QuotaBytes <= old.QuotaBytes && p.FilesystemBytes <= old.FilesystemBytes && slices.Equal(p.Via, old.Via) &&
		!slices.ContainsFunc(p.Disks, func(d placement.Disk) bool {
			return !slices.ContainsFunc(old.Disks, func(was placement.Disk) bool {
				if p.Kind == placement.LVM {
					was.Bytes = min(was.Bytes, d.Bytes)
				}
				return was == d
			})
		})
}

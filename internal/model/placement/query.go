package placement

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"berth.io/berth/api/v1alpha1"
)

// Apart is a claim that needs another disk than the rest of its group.
type Apart struct {
	// Group is equal in the claims of one pod that share a berth.io/spread annotation.
	Group           string
	ClaimName, Pool string
	// Settled means that its volume is not this request's to place. Two such claims are never refused.
	Settled bool
}

// Spread returns the claims, each with its group from Apart.
func (r Request) Spread() []Demand {
	claims := slices.Clone(r.Claims)
	for _, a := range r.Apart {
		if i := slices.IndexFunc(claims, func(d Demand) bool { return d.ClaimName == a.ClaimName }); i >= 0 {
			claims[i].Spread = a.Group
		}
	}
	return claims
}

// Query is a Request that is sorted once, to be put to many nodes at a time.
type Query struct {
	shares []share
	apart  []Apart
}

// share is what a request wants of one pool.
type share struct {
	pool   string
	claims []Demand
	disks  int
	// bytes is what the claims take of a file pool.
	bytes int64
	// copies means that a claim is a copy.
	copies bool
}

func (s *share) overhead() int64 { return int64(len(s.claims)) * FileOverhead }

// Query prepares the request.
func (r Request) Query() Query {
	query, claims := Query{apart: r.Apart}, r.byPool()
	for _, pool := range slices.Sorted(maps.Keys(claims)) {
		s := share{pool: pool, claims: claims[pool], disks: r.Disks[pool]}
		for _, d := range s.claims {
			s.bytes, s.copies = min(s.bytes+d.FileBytes(), 1<<62), s.copies || d.SourceNode != ""
		}
		query.shares = append(query.shares, s)
	}
	return query
}

// Near returns the percentage of the bytes to be copied whose sources are on a node, and whether any are to be copied.
func (q *Query) Near(node string) (percent int, copies bool) {
	var near, all float64
	for i := range q.shares {
		for j := 0; q.shares[i].copies && j < len(q.shares[i].claims); j++ {
			if d := &q.shares[i].claims[j]; d.SourceNode == node {
				near, all = near+float64(d.Size()), all+float64(d.Size())
			} else if d.SourceNode != "" {
				all += float64(d.Size())
			}
		}
	}
	return int(100 * near / max(1, all)), all > 0
}

// Score is the Score of the Plan that Fit would return. In the usual case, of
// claims that fit one file pool, it copies and allocates nothing.
func (q *Query) Score(node Node) (int, error) {
	if len(q.shares) == 1 && len(q.apart) == 0 {
		s := &q.shares[0]
		if i := node.index(s.pool); i >= 0 && s.disks == 0 && !s.copies {
			pool, overhead := &node.Pools[i], s.overhead()
			if pool.Kind == File && pool.Problem == "" && s.bytes <= carvable(pool.QuotaBytes, pool.FilesystemBytes, overhead) {
				left := largestFile(pool.QuotaBytes-s.bytes, pool.FilesystemBytes-s.bytes-overhead)
				return int(100 * fraction(left, pool.CapacityBytes)), nil
			}
		}
	}
	plan, err := q.fit(node)
	return plan.Score, err
}

func (q *Query) fit(node Node) (Plan, error) {
	plan := Plan{Score: 100, Left: Node{ID: node.ID, Pools: slices.Clone(node.Pools)}}
	if misfit := q.separate(node); misfit != nil {
		return Plan{}, misfit
	}
	if len(q.shares) == 0 {
		return plan, nil
	}
	for _, s := range q.shares {
		if misfit := plan.fill(s); misfit != nil {
			misfit.Pool = s.pool
			return Plan{}, misfit
		}
	}
	var free float64
	for _, s := range q.shares {
		free += plan.Left.Pools[plan.Left.index(s.pool)].freeShare()
	}
	plan.Score = int(100 * free / float64(len(q.shares)))
	return plan, nil
}

// separate refuses two claims of a group on one filesystem or disk. In a whole pool
// each claim has its own disk anyway, and an lvm pool goes by Spread.
func (q *Query) separate(node Node) *Misfit {
	for i, a := range q.apart {
		for _, b := range q.apart[:i] {
			if shared := node.shared(a.Pool, b.Pool); a.Group == b.Group && shared != "" && (!a.Settled || !b.Settled) {
				return &Misfit{Pool: a.Pool, reason: fmt.Sprintf("%s asks for different disks, but %s (pool %q) and %s (pool %q) would be on %s",
					v1alpha1.SpreadAnnotation, b.ClaimName, b.Pool, a.ClaimName, a.Pool, shared)}
			}
		}
	}
	return nil
}

// shared says what two file pools have in common, or "".
func (n Node) shared(first, second string) string {
	a, _ := n.Pool(first)
	b, _ := n.Pool(second)
	switch {
	case a.Kind != File || b.Kind != File:
	case first == second || a.Filesystem != "" && a.Filesystem == b.Filesystem:
		return "one filesystem"
	case slices.ContainsFunc(strings.Fields(a.Beneath), func(id string) bool { return listed(b.Beneath, id) }):
		return "one disk"
	}
	return ""
}

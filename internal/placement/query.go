package placement

import (
	"fmt"
	"maps"
	"slices"

	"berth.io/berth/api/v1alpha1"
)

// Apart is a claim that needs another disk than the rest of its group.
type Apart struct {
	// Group is the value of the claim's berth.io/spread annotation.
	Group           string
	ClaimName, Pool string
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
}

// Query prepares the request.
func (r Request) Query() Query {
	query, claims := Query{apart: r.Apart}, r.byPool()
	for _, pool := range slices.Sorted(maps.Keys(claims)) {
		query.shares = append(query.shares, share{pool, claims[pool], r.Disks[pool]})
	}
	return query
}

// Fit is the function Fit, but writes over a plan and reuses its memory. The
// plan means nothing after an error.
func (q Query) Fit(node Node, plan *Plan) error {
	plan.Volumes, plan.Score = plan.Volumes[:0], 100
	plan.Left = Node{ID: node.ID, Pools: append(plan.Left.Pools[:0], node.Pools...)}
	if len(q.shares) == 0 {
		return nil
	}
	if misfit := q.separate(node); misfit != nil {
		return misfit
	}
	for _, s := range q.shares {
		if misfit := plan.fill(s.pool, s.claims, s.disks); misfit != nil {
			misfit.Pool = s.pool
			return misfit
		}
	}
	var free float64
	for _, s := range q.shares {
		free += plan.Left.Pools[plan.Left.index(s.pool)].freeShare()
	}
	plan.Score = int(100 * free / float64(len(q.shares)))
	return nil
}

// separate refuses two claims of a group on one filesystem. In a whole pool
// each claim has its own disk anyway.
func (q Query) separate(node Node) *Misfit {
	for i, a := range q.apart {
		for _, b := range q.apart[:i] {
			if a.Group == b.Group && node.oneFilesystem(a.Pool, b.Pool) {
				return &Misfit{Pool: a.Pool, reason: fmt.Sprintf("%s asks for different disks, but %s (pool %q) and %s (pool %q) would be on one filesystem",
					v1alpha1.SpreadAnnotation, b.ClaimName, b.Pool, a.ClaimName, a.Pool)}
			}
		}
	}
	return nil
}

func (n Node) oneFilesystem(first, second string) bool {
	a, _ := n.Pool(first)
	b, _ := n.Pool(second)
	return a.Kind == File && b.Kind == File && (first == second || a.Filesystem != "" && a.Filesystem == b.Filesystem)
}

package deviceplugin

import (
	"cmp"
	"maps"
	"slices"

	"berth.io/berth/internal/host/kubeletdir/checkpoint"
)

// candidate is a disk that a container could get.
type candidate struct {
	id   string
	node int64
	busy bool
}

func (p diskPool) prefer(available, mustInclude []string, size int) []string {
	byPool, busy := p.ledger.Offers()
	nodes := map[string]int64{}
	for _, d := range byPool[p.name] {
		nodes[d.ID] = checkpoint.NoNUMANode
		for _, node := range d.Topology.GetNodes() {
			nodes[d.ID] = node.ID
		}
	}
	var chosen, free []candidate
	for _, id := range mustInclude {
		chosen = append(chosen, candidate{id: id, node: nodes[id]})
	}
	for _, id := range slices.Sorted(slices.Values(available)) {
		// A disk that has just been withdrawn would fail the pod's admission.
		if node, offered := nodes[id]; offered && !slices.Contains(mustInclude, id) {
			free = append(free, candidate{id, node, busy.Has(id)})
		}
	}
	// An earlier pod may keep a busy disk for good, so readiness outranks nearness.
	for _, tier := range []bool{false, true} {
		chosen = pack(chosen, slices.DeleteFunc(slices.Clone(free), func(c candidate) bool { return c.busy != tier }), size)
	}
	ids := make([]string, len(chosen))
	for i, c := range chosen {
		ids[i] = c.id
	}
	return ids
}

// pack tops chosen up to size from as few NUMA nodes as it can: first those in
// use, then the tightest that fits, or else the largest.
func pack(chosen, free []candidate, size int) []candidate {
	groups := map[int64][]candidate{}
	for _, c := range free {
		groups[c.node] = append(groups[c.node], c)
	}
	for len(chosen) < size && len(groups) > 0 {
		need := size - len(chosen)
		rank := func(node int64) int {
			switch spare := len(groups[node]) - need; {
			case slices.ContainsFunc(chosen, func(c candidate) bool { return c.node == node }):
				return -1
			case spare >= 0:
				return spare
			default:
				return len(free) - spare
			}
		}
		node := slices.MinFunc(slices.Sorted(maps.Keys(groups)), func(a, b int64) int { return cmp.Compare(rank(a), rank(b)) })
		chosen = append(chosen, groups[node][:min(need, len(groups[node]))]...)
		delete(groups, node)
	}
	return chosen
}

package deviceplugin

import (
	"slices"

	"berth.io/berth/internal/host/kubeletdir/checkpoint"
	"berth.io/berth/internal/model/placement"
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
		chosen = placement.PackNUMA(chosen, slices.DeleteFunc(slices.Clone(free), func(c candidate) bool { return c.busy != tier }), size, func(c candidate) int64 { return c.node })
	}
	ids := make([]string, len(chosen))
	for i, c := range chosen {
		ids[i] = c.id
	}
	return ids
}

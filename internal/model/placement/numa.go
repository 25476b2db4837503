package placement

import (
	"cmp"
	"maps"
	"math"
	"slices"
)

// PackNUMA tops chosen up to count from free, as far as that goes, taking from as few NUMA
// nodes as it can: first those in use, then the tightest that fits, or else the largest.
func PackNUMA[Device any](chosen, free []Device, count int, nodeOf func(Device) int64) []Device {
	groups := map[int64][]Device{}
	for _, d := range free {
		groups[nodeOf(d)] = append(groups[nodeOf(d)], d)
	}
	for len(chosen) < count && len(groups) > 0 {
		need := count - len(chosen)
		rank := func(node int64) int {
			switch has := len(groups[node]); {
			case slices.ContainsFunc(chosen, func(d Device) bool { return nodeOf(d) == node }):
				return -1
			case has >= need:
				return has - need
			default:
				return math.MaxInt - has
			}
		}
		node := slices.MinFunc(slices.Sorted(maps.Keys(groups)), func(a, b int64) int { return cmp.Compare(rank(a), rank(b)) })
		chosen = append(chosen, groups[node][:min(need, len(groups[node]))]...)
		delete(groups, node)
	}
	return chosen
}

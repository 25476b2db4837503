package usage

import (
	"slices"
	"strings"

	"berth.io/berth/internal/model"
)

// Stake is a claim or a pod, or a claim with a pod that uses it, whose data is at risk.
type Stake struct {
	Namespace string
	// Claim names a PersistentVolumeClaim.
	Claim, Pod string
}

// Stakes returns who a risk threatens, each once, in the order of the holdings.
func Stakes(risk model.Risk, holdings []Holding) (stakes []Stake) {
	volumes := map[string]bool{}
	for _, name := range risk.Volumes {
		volumes[name] = true
	}
	isDisk := func(id string) bool { return strings.HasSuffix(id, "/"+risk.Disk.Short()) }
	seen := map[Stake]bool{}
	for _, h := range holdings {
		stake := Stake{Namespace: h.Namespace, Pod: h.Pod}
		switch {
		case h.Kind == Claim && volumes[h.IDs[0]]:
			stake.Claim = h.Resource
		case risk.Disk == "" || h.Kind == Claim:
			continue
		case h.Disk != risk.Disk && (h.Kind != ResourceClaim || !slices.ContainsFunc(h.IDs, isDisk)):
			continue
		}
		if stake.Claim+stake.Pod != "" && !seen[stake] {
			seen[stake], stakes = true, append(stakes, stake)
		}
	}
	return stakes
}

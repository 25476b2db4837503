package placement_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
)

func TestScoreAgreesWithFit(t *testing.T) {
	random, fits := rand.New(rand.NewPCG(1, 2)), 0
	size := func(most int64) int64 {
		return random.Int64N(most*units.Mi/placement.FileOverhead) * placement.FileOverhead
	}
	for range 20000 {
		node := placement.Node{Pools: []placement.Pool{{
			Name: "fast", Kind: placement.File, CapacityBytes: size(12), QuotaBytes: size(10), FilesystemBytes: size(10),
			Problem: []string{"", "", "", "read-only"}[random.IntN(4)],
		}}}
		request := placement.Request{Disks: map[string]int{"fast": random.IntN(8) / 7}}
		for i := range random.IntN(4) {
			source := []string{"", "", "", "", "elsewhere"}[random.IntN(5)]
			request.Claims = append(request.Claims, placement.Demand{Name: fmt.Sprint(i), Pool: "fast", Bytes: size(3), Source: source, SourceNode: source})
		}
		query := request.Query()
		score, err := query.Score(node)
		plan, want := placement.Fit(node, request)
		if score != plan.Score || fmt.Sprint(err) != fmt.Sprint(want) {
			t.Fatalf("%+v on %+v: Score gives %d, %v; Fit gives %d, %v", request, node, score, err, plan.Score, want)
		}
		if err == nil && len(request.Claims) > 0 {
			fits++
		}
	}
	if fits == 0 {
		t.Fatal("no request fitted")
	}
}

package placement_test

import (
	"fmt"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
)

const extent = 4 * units.Mi

func lvmNode(layout placement.Layout, extents ...int64) placement.Node {
	pool := placement.Pool{Name: "p", Kind: placement.LVM, LVM: layout}
	pool.LVM.UnitBytes = extent * int64(max(1, layout.Stripes))
	for i, n := range extents {
		pool.Disks = append(pool.Disks, placement.Disk{ID: fmt.Sprint("d", i), Bytes: n * extent})
	}
	return placement.Node{Pools: []placement.Pool{pool}}
}

func TestClaimsThatFitOnlyOneWayFindIt(t *testing.T) {
	var request placement.Request
	for i, n := range []int64{5, 3, 3} {
		request.Claims = append(request.Claims, placement.Demand{Name: fmt.Sprint(i), Pool: "p", Bytes: n * extent})
	}
	if plan, err := placement.Fit(lvmNode(placement.Layout{}, 6, 5), request); err != nil || plan.Left.Pools[0].FreeBytes() != 0 {
		t.Errorf("got %+v, %v", plan, err)
	}
}

func TestAnLVMPlanKeepsItsLayoutAndItsClaimsApart(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		layout := rapid.SampledFrom([]placement.Layout{{}, {Span: true}, {Stripes: 2}}).Draw(t, "layout")
		node := lvmNode(layout, rapid.SliceOfN(rapid.Int64Range(0, 20), 0, 5).Draw(t, "disks")...)
		before := slices.Clone(node.Pools[0].Disks)
		var request placement.Request
		for i, bytes := range rapid.SliceOfN(rapid.Int64Range(1, 12*extent), 1, 4).Draw(t, "claims") {
			request.Claims = append(request.Claims, placement.Demand{Name: fmt.Sprint(i), ClaimName: fmt.Sprint(i), Pool: "p", Bytes: bytes})
			if rapid.Bool().Draw(t, "apart") {
				request.Apart = append(request.Apart, placement.Apart{Group: "g", ClaimName: fmt.Sprint(i), Pool: "p"})
			}
		}
		plan, err := placement.Fit(node, request)
		if one := request.Claims[0]; len(request.Claims) == 1 && (err == nil) != (one.Bytes <= node.Pools[0].LargestBytes()) || !slices.Equal(before, node.Pools[0].Disks) {
			t.Fatalf("got %v from the space %v", err, node)
		}
		used, apart := map[string]int64{}, map[string]string{}
		for _, v := range plan.Volumes {
			var total int64
			for _, part := range v.Parts {
				if total, used[part.Disk] = total+part.Bytes, used[part.Disk]+part.Bytes; v.Spread == "" {
					continue
				} else if apart[part.Disk] != "" {
					t.Fatalf("%s shares %s with %s", v.Name, part.Disk, apart[part.Disk])
				}
				apart[part.Disk] = v.Name
			}
			if total != v.SizeBytes || total < v.Bytes || !layout.Span && len(v.Parts) != max(1, layout.Stripes) {
				t.Fatalf("%+v is laid out wrongly", v)
			}
		}
		for i, d := range before {
			if err == nil && plan.Left.Pools[0].Disks[i].Bytes != d.Bytes-used[d.ID] {
				t.Fatalf("%v less %v is not %v", before, used, plan.Left.Pools[0].Disks)
			}
		}
	})
}

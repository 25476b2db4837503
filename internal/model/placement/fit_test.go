package placement_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
)

const gi = units.Gi

func node() placement.Node {
	both := []v1alpha1.Door{v1alpha1.DoorCSI, v1alpha1.DoorDevicePlugin}
	return placement.Node{Pools: []placement.Pool{
		{Name: "a", Kind: placement.File, CapacityBytes: 10 * gi, QuotaBytes: 10 * gi, Filesystem: "x", FilesystemBytes: 15 * gi},
		{Name: "b", Kind: placement.File, CapacityBytes: 10 * gi, QuotaBytes: 10 * gi, Filesystem: "x", FilesystemBytes: 15 * gi},
		{Name: "broken", Kind: placement.File, QuotaBytes: gi, FilesystemBytes: gi, Problem: "it is unwell"},
		{Name: "disks", Kind: placement.Whole, Via: both, CapacityBytes: 16 * gi, Wiping: 1, Disks: []placement.Disk{
			{ID: "large", Bytes: 8 * gi}, {ID: "small", Bytes: 2 * gi}, {ID: "kept", Bytes: 6 * gi, Kept: true},
		}},
		{Name: "limits", Kind: placement.Whole, Via: both[1:], Disks: []placement.Disk{{ID: "d", Bytes: gi}}},
	}}
}

func claim(name, pool string, bytes int64) placement.Demand {
	return placement.Demand{Name: name, Pool: pool, Bytes: bytes}
}

func claims(demands ...placement.Demand) placement.Request { return placement.Request{Claims: demands} }

func TestRequestsThatFit(t *testing.T) {
	for name, c := range map[string]struct {
		request placement.Request
		places  string
		score   int
	}{
		"nothing":              {claims(), "", 100},
		"exactly full":         {claims(claim("v", "a", 6*gi), claim("w", "a", 4*gi)), "v: w:", 0},
		"a shared claim, once": {claims(claim("v", "a", 6*gi), claim("v", "a", 6*gi)), "v:", 40},
		"the smallest disk":    {claims(claim("v", "disks", gi)), "v:small", 87},
		"the largest first":    {claims(claim("v", "disks", 1), claim("w", "disks", 2*gi+1)), "w:large v:small", 37},
		"a kept disk by limit": {placement.Request{Disks: map[string]int{"disks": 3}}, "", 0},
	} {
		capacity := node()
		plan, err := placement.Fit(capacity, c.request)
		var places []string
		for _, v := range plan.Volumes {
			places = append(places, v.Name+":"+v.Disk)
		}
		if err != nil || strings.Join(places, " ") != c.places || plan.Score != c.score {
			t.Errorf("%s: got %v, score %d, %v; want %q, score %d", name, places, plan.Score, err, c.places, c.score)
		}
		if !reflect.DeepEqual(capacity, node()) {
			t.Errorf("%s: Fit changed its argument", name)
		}
	}
}

func TestAMisfitSaysWhatIsMissing(t *testing.T) {
	for says, c := range map[string]struct {
		request placement.Request
		bytes   int64
		disks   int
		unknown bool
	}{
		"1Mi (1048576 bytes) missing":     {request: claims(claim("v", "a", 10*gi+1)), bytes: units.Mi},
		"(v 6Gi, w 6Gi)":                  {request: claims(claim("v", "a", 6*gi), claim("w", "a", 6*gi)), bytes: 2 * gi},
		"on its filesystem":               {request: claims(claim("v", "a", 8*gi), claim("w", "b", 7*gi)), bytes: 2 * placement.FileOverhead},
		"the largest free disk has 8Gi":   {request: claims(claim("v", "disks", 3*gi), claim("w", "disks", 3*gi)), bytes: 3 * gi, disks: 1},
		"1 disk being wiped":              {request: placement.Request{Disks: map[string]int{"disks": 5}}, disks: 2},
		"it is unwell":                    {request: claims(claim("v", "broken", 1))},
		"the pools are: a, b":             {request: claims(claim("v", "c", 1)), unknown: true},
		"needs CSI in whole.via":          {request: claims(claim("v", "limits", 1)), unknown: true},
		"needs DevicePlugin in whole.via": {request: placement.Request{Disks: map[string]int{"a": 1}}, unknown: true},
	} {
		_, err := placement.Fit(node(), c.request)
		m, ok := errors.AsType[*placement.Misfit](err)
		if !ok || !strings.Contains(m.Error(), says) || m.MissingBytes != c.bytes || m.MissingDisks != c.disks || m.Unknown != c.unknown {
			t.Errorf("%s: got %#v", says, err)
		}
	}
}

// assignable tries every way to give each demand a disk of its own.
func assignable(demands []placement.Demand, disks []placement.Disk) bool {
	if len(demands) == 0 {
		return true
	}
	for i, disk := range disks {
		if demands[0].Accepts(disk.Bytes) && assignable(demands[1:], slices.Delete(slices.Clone(disks), i, i+1)) {
			return true
		}
	}
	return false
}

func TestDisksArePackedWheneverAnyAssignmentExists(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 5000 {
		pool := placement.Pool{Name: "p", Kind: placement.Whole, Via: []v1alpha1.Door{v1alpha1.DoorCSI}}
		for i := range random.IntN(6) {
			pool.Disks = append(pool.Disks, placement.Disk{ID: fmt.Sprint(i), Bytes: (1 + random.Int64N(6)) * gi})
		}
		var demands []placement.Demand
		for i := range random.IntN(5) {
			d := claim(fmt.Sprint(i), "p", (1+random.Int64N(5))*gi)
			d.LimitBytes = random.Int64N(2) * (d.Bytes + random.Int64N(3)*gi)
			demands = append(demands, d)
		}
		_, err := placement.Fit(placement.Node{Pools: []placement.Pool{pool}}, claims(demands...))
		if (err == nil) != assignable(demands, pool.Disks) {
			t.Fatalf("%+v on %+v gives %v", demands, pool.Disks, err)
		}
	}
}

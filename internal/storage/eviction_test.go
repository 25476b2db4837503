//go:build root

package storage_test

import (
	"testing"

	"k8s.io/apimachinery/pkg/api/resource"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/host/filesystem"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/storage"
	"berth.io/berth/internal/storage/report"
)

func TestAPoolLeavesTheKubeletsThresholdFree(t *testing.T) {
	m := newMountable(t, "ext4")
	usage, _, err := filesystem.Usage(m.point)
	check(t, err)
	watched := []string{m.point + "/kubelet"}
	for name, test := range map[string]struct {
		eviction model.Eviction
		reserve  *resource.Quantity
		want     int64
	}{
		"a share":            {model.Eviction{Paths: watched, Percent: 25}, nil, usage.Total / 4},
		"the lesser of two":  {model.Eviction{Paths: watched, Percent: 25, Bytes: 10 * units.Mi}, nil, 10 * units.Mi},
		"another filesystem": {model.Eviction{Paths: []string{t.TempDir()}, Percent: 25}, nil, 0},
		"the Pool's own":     {model.Eviction{Paths: watched, Percent: 25}, new(resource.MustParse("100Mi")), 100 * units.Mi},
		"none":               {model.Eviction{Paths: watched, Percent: 25}, new(resource.MustParse("0")), 0},
	} {
		t.Run(name, func(t *testing.T) {
			n, p := at(t), filePool("p", m.point+"/"+name, "")
			n.config.Eviction, p.Spec.File.Reserve = &test.eviction, test.reserve
			n.open()
			n.setPools(p)
			// A command learns the threshold from the root.
			looked := must(storage.Look(t.Context(), storage.Config{Root: n.config.Root}))
			for _, view := range []*report.View{n.View(), looked} {
				left := usage.Available - view.Capacity().Pools[0].FreeBytes() - 32*units.Mi
				if left < test.want || left > test.want+2*units.Mi {
					t.Errorf("the pool leaves %d bytes, want %d", left, test.want)
				}
			}
		})
	}
}

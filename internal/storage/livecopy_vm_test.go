//go:build vm

package storage_test

import (
	"fmt"
	"path/filepath"
	"testing"

	"berth.io/berth/internal/base/units"
	"berth.io/berth/internal/model/placement"
)

func TestAnLVMVolumeIsCopiedAsOfOneMomentWhileItIsWritten(t *testing.T) {
	for _, spec := range []string{"", "stripes: 2"} {
		t.Run(spec, func(t *testing.T) {
			n := newNode(t, lvmPool(spec, lvmDisks(t, 200, 200)...))
			n.snapshotsWhileWritten(placement.Demand{Name: "v", Pool: "p", FSType: placement.Ext4, Bytes: 32 * units.Mi})
		})
	}
}

func TestAThinLVMVolumeIsClonedIntoAThickPoolWhileItIsWritten(t *testing.T) {
	thick := lvmPool("", lvmDisks(t, 200)...)
	thick.Name = "thick"
	n := newNode(t, lvmPool("thin: {}", lvmDisks(t, 100)...), thick)
	n.untilTracked(placement.Demand{Name: "v", Pool: "p", FSType: placement.Ext4, Bytes: 32 * units.Mi}, func(try int, least uint64) {
		clone := placement.Demand{Name: fmt.Sprint("clone", try), Pool: thick.Name, FSType: placement.Ext4, Bytes: 32 * units.Mi}
		must(n.Volumes.Create(t.Context(), must(clone.From(must(n.Volumes.Get("v")).Origin()))))
		n.whileMounted(clone.Name, func(dir string) { wantOneMoment(t, filepath.Join(dir, "data"), least) })
	})
}

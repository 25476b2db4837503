//go:build vm

package storage_test

import (
	"cmp"
	"fmt"
	"testing"

	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model/placement"
)

func TestLVMVolumesAreRolledBack(t *testing.T) {
	for layout, fsType := range map[string]string{"": placement.Ext4, "thin: {}": ""} {
		t.Run(cmp.Or(layout, "thick"), func(t *testing.T) {
			newHistory(t, lvmPool(layout, lvmDisks(t, 200)...), placement.Demand{Bytes: diskBytes, FSType: fsType}).goesBackAndForth("", true)
		})
	}
}

func TestLVMTagsKeepAHalfWrittenVolumeFromPods(t *testing.T) {
	for _, point := range []failpoint.Point{failpoint.RollbackAdvanced, failpoint.RollbackUnlabelled} {
		t.Run(fmt.Sprint(point), func(t *testing.T) {
			newHistory(t, poolOfKind(t, "thin", "p"), placement.Demand{Bytes: diskBytes}).survivesCrash(point, true)
		})
	}
}

func TestLVMAndEncryptedVolumesAreExportedAndImported(t *testing.T) {
	for kind, encrypted := range map[string]bool{"thick": false, "thin": true} {
		t.Run(kind, func(t *testing.T) {
			h := newHistory(t, poolOfKind(t, kind, "p"), placement.Demand{FSType: placement.Ext4, Encrypted: encrypted})
			h.write(1)
			check(t, h.importAs("copy", "p", must(h.export("v", false))))
			h.want("copy", 1)
		})
	}
}

func TestAnEncryptedVolumeIsRolledBack(t *testing.T) {
	newHistory(t, poolOfKind(t, "file", "p"), placement.Demand{FSType: placement.Ext4, Encrypted: true}).goesBackAndForth("", true)
}

//go:build root

package storage_test

import (
	"os"
	"testing"

	"berth.io/berth/api/v1alpha1"
	"berth.io/berth/internal/base/failpoint"
	"berth.io/berth/internal/model"
	"berth.io/berth/internal/testbed"
)

var secondClaim = model.Binding{Namespace: "second", Name: "theirs", Class: "other"}

func TestARebuiltLedgerNamesTheClaimThatAVolumeWasReboundTo(t *testing.T) {
	pools := map[string]func(*testing.T) v1alpha1.Pool{
		"file": func(t *testing.T) v1alpha1.Pool { return filePool("p", t.TempDir(), "1Gi") },
		"whole": func(t *testing.T) v1alpha1.Pool {
			return wholePool("p", v1alpha1.AfterUseWipe, testbed.NewDisk(t, diskBytes))
		},
		"lvm": func(t *testing.T) v1alpha1.Pool { return lvmPool("", lvmDisks(t, 64)...) },
	}
	for kind, pool := range pools {
		for _, point := range []failpoint.Point{"", failpoint.RebindRecorded, failpoint.RebindLabelled} {
			t.Run(kind+"-"+string(point), func(t *testing.T) {
				n := newNode(t, pool(t))
				n.allocate("v", 16)
				if point == "" {
					check(t, n.Volumes.Rebind(t.Context(), "v", secondClaim))
				} else {
					n.crash(point, "rebind")
					if len(n.findings()) == 0 {
						t.Error("check finds nothing unfinished")
					}
					n.open()
				}
				n.close()
				n.wantSound()
				check(t, os.Remove(n.ledgerPath()))
				n.open()
				if got := must(n.Volumes.Get("v")).Binding(); got != secondClaim {
					t.Errorf("the volume is for %+v", got)
				}
				wantError(t, n.Volumes.Rebind(t.Context(), "absent", secondClaim), model.ErrNotFound)
			})
		}
	}
}
